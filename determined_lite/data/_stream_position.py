"""How far a stream has come, in numbers that do not grow with the run."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple


class Place(NamedTuple):
    """Where a lane is. Its current block begins at sample `offset` of its `shard`th shard."""

    shard: int = 0
    offset: int = 0
    used: int = 0  # samples of the shuffled block
    taken: int = 0  # a bit for each later sample, set if it was used before the size of a step changed


class StreamPosition(NamedTuple):
    epoch: int
    places: tuple[Place, ...]  # at the start of the current round
    lanes: tuple[int, ...] = ()  # those that give a batch in the current round
    turn: int = 0  # steps made in the current round
    tail: int = 0  # samples used of the lanes' tails, which end the epoch

    @classmethod
    def start(cls, epoch: int, lanes: int) -> "StreamPosition":
        return cls(epoch, (Place(),) * lanes)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "StreamPosition":
        places = tuple(
            Place(shard, offset, used, int(taken, 16)) for shard, offset, used, taken in state["places"]
        )
        return cls(state["epoch"], places, tuple(state["lanes"]), state["turn"], state["tail"])

    def to_state(self) -> dict[str, Any]:
        places = [[*numbers, f"{taken:x}"] for *numbers, taken in self.places]
        return {**self._asdict(), "places": places, "lanes": list(self.lanes)}

    def lane_of(self, rank: int, turn: int) -> int:
        """Ranks begin a round at different lanes, so that a step mixes several shards."""
        return self.lanes[(rank + turn) % len(self.lanes)]

    def between_rounds(self, batch_size: int, world_size: int) -> "StreamPosition":
        """The same position, in a form that holds for steps of any size. The arguments are the old size."""
        places = list(self.places)
        for lane in self.lanes:
            taken = places[lane].taken
            indices = not_taken(taken, batch_size * world_size)
            for rank, turn in itertools.product(range(world_size), range(self.turn)):
                if self.lane_of(rank, turn) == lane:
                    taken |= sum(1 << index for index in indices[rank * batch_size : (rank + 1) * batch_size])
            places[lane] = places[lane]._replace(taken=taken)
        return self._replace(places=tuple(places), lanes=(), turn=0)


def not_taken(taken: int, count: int) -> list[int]:
    """The indices of the first `count` bits that are not set."""
    return list(itertools.islice((index for index in itertools.count() if not taken >> index & 1), count))
