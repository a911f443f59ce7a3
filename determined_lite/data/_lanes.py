"""Reading an epoch's shards in lanes, which are independent of each other and of the number of workers.

A lane reads its shards one after another, and shuffles their samples in blocks. In each round, every lane
gives one batch to every rank. The few samples that a lane has left at its end are its tail.
"""

import collections
import dataclasses
import itertools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data._utils import worker as torch_worker

from determined_lite import errors
from determined_lite._internal.state.loading.randomness import Generators
from determined_lite._internal.state.loading.seeds import derive_seed
from determined_lite.data._stream_position import Place, not_taken

_T = TypeVar("_T")

# The generators are seeded once for this many samples. Saved positions depend on the number.
_SAMPLES_PER_SEED = 64


class Share(NamedTuple):
    """A lane's batch for this rank, and the lane's place after the round."""

    lane: int
    batch: Any
    after: Place


class Tail(NamedTuple):
    lane: int
    samples: Any  # A list. Workers pickle it, because torch would open a file for each tensor in it.


@dataclasses.dataclass
class Source:
    """What is the same in every epoch. `rank` and `world_size` are among the ranks that read these shards."""

    read: Callable[[Any], Iterable[Any]]
    collate_fn: Callable[[list[Any]], Any]
    seed: int
    block_size: int
    batch_size: int
    rank: int
    world_size: int


def shuffled(items: Iterable[_T], *seed: object) -> list[_T]:
    # Python keeps the stream of random() the same in every release, unlike that of shuffle().
    draw = random.Random(derive_seed(*seed)).random
    return sorted(items, key=lambda _: draw())


@dataclasses.dataclass
class Rounds(torch.utils.data.IterableDataset[list[Share | Tail]]):
    """The rest of an epoch. Each worker yields what its own lanes give in each round."""

    source: Source
    epoch: int
    shards: Sequence[tuple[int, Any]]  # in this epoch's order, each with its number
    places: Sequence[Place]
    only_tails: bool

    def __iter__(self) -> Iterator[list[Share | Tail]]:
        worker = torch.utils.data.get_worker_info()
        count, source = len(self.places), self.source
        generators = Generators(source.read, source.collate_fn)
        lanes = {
            number: _Lane(source, generators, self.epoch, self.shards[number::count], self.places[number])
            for number in (range(worker.id, count, worker.num_workers) if worker else range(count))
        }
        while lanes:
            parts: list[Share | Tail] = []
            for number, lane in list(lanes.items()):
                if not self.only_tails and (samples := lane.take_round()):
                    own = samples[source.rank * source.batch_size : (source.rank + 1) * source.batch_size]
                    if source.collate_fn is not torch.utils.data.default_collate:  # That one draws nothing.
                        generators.seed(
                            "collate", source.seed, self.epoch, lane.key, *lane.place[:3], source.rank
                        )
                    parts.append(Share(number, source.collate_fn(own), lane.place))
                else:
                    tail = lanes.pop(number).take_tail()
                    parts.append(Tail(number, pickle.dumps(tail) if worker else tail))
            yield parts


class _Block(NamedTuple):
    shard: int
    offset: int
    length: int


class _Lane:
    def __init__(
        self,
        source: Source,
        generators: Generators,
        epoch: int,
        shards: Sequence[tuple[int, Any]],
        place: Place,
    ) -> None:
        self.place, self.key = place, shards[0][0]
        self._source, self._generators, self._epoch = source, generators, epoch
        self._reads = self._read(shards, place.shard, place.offset)
        self._unshuffled: list[Any] = []
        self._origins: collections.deque[_Block] = collections.deque()  # of `_unshuffled`
        self._shuffled: list[Any] = []  # from `place` on
        self._blocks: collections.deque[_Block] = collections.deque()  # of `_shuffled`
        self._fill(place.used + place.taken.bit_length())
        if len(self._shuffled) < place.used + place.taken.bit_length():
            raise _too_short(shards[place.shard][1])
        del self._shuffled[: place.used]

    def take_round(self) -> list[Any] | None:
        """The samples of all ranks, or None if only the tail is left."""
        count, (_, _, used, taken) = self._source.batch_size * self._source.world_size, self.place
        # One more round stays in the tail, so that the epoch's last step can have a sample for every rank.
        if not self._fill(2 * count + taken.bit_count()):
            return None
        if taken:
            indices = not_taken(taken, count)
            samples, span = [self._shuffled[index] for index in indices], indices[-1] + 1
        else:
            samples, span = self._shuffled[:count], count
        del self._shuffled[:span]
        used += span
        while used >= self._blocks[0].length:
            used -= self._blocks.popleft().length
        self.place = Place(self._blocks[0].shard, self._blocks[0].offset, used, taken >> span)
        # Read as much as was taken, so that the loop never waits for a whole block.
        self._read_until(self._source.block_size + 2 * count - len(self._shuffled))
        return samples

    def take_tail(self) -> list[Any]:
        while self._fill(len(self._shuffled) + 1):
            pass
        return [sample for index, sample in enumerate(self._shuffled) if not self.place.taken >> index & 1]

    def _fill(self, count: int) -> bool:
        size = self._source.block_size
        while len(self._shuffled) < count:
            self._read_until(size)
            if not self._unshuffled:
                return False
            block = self._unshuffled[:size]
            del self._unshuffled[:size]
            shard, offset = self._pop_origin(len(block))
            self._blocks.append(_Block(shard, offset, len(block)))
            if len(block) > 1:
                block = shuffled(block, "block", self._source.seed, self._epoch, self.key, shard, offset)
            self._shuffled += block
        return True

    def _pop_origin(self, count: int) -> tuple[int, int]:
        """Where the first `count` unshuffled samples begin."""
        first = self._origins[0]
        while count:
            shard, offset, length = self._origins.popleft()
            if length > count:
                self._origins.appendleft(_Block(shard, offset + count, length - count))
                break
            count -= length
        return first.shard, first.offset

    def _read_until(self, count: int) -> None:
        while len(self._unshuffled) < count and (read := next(self._reads, None)):
            shard, offset, samples = read
            self._origins.append(_Block(shard, offset, len(samples)))
            self._unshuffled += samples

    def _read(
        self, shards: Sequence[tuple[int, Any]], first: int, skip: int
    ) -> Iterator[tuple[int, int, list[Any]]]:
        """Yield a few samples at a time, with their shard and their offset in it."""
        for index in range(first, len(shards)):
            number, shard = shards[index]
            samples, offset = _opened(self._source.read, shard), 0
            while True:
                self._generators.seed("read", self._source.seed, self._epoch, number, offset)
                some = _next_samples(samples)
                if some and not offset and torch.utils.data.get_worker_info():
                    pickle.dumps(some[0])  # Fail now, and not when the tail is sent.
                if wanted := some[max(skip - offset, 0) :]:
                    yield index, max(skip, offset), wanted
                offset += len(some)
                if len(some) < _SAMPLES_PER_SEED:
                    break
            if skip and offset <= skip:
                raise _too_short(shard)
            skip = 0


def _opened(read: Callable[[Any], Iterable[Any]], shard: Any) -> Iterator[Any]:
    yield from read(shard)


def _next_samples(samples: Iterator[Any]) -> list[Any]:
    # The readers of `datasets` and `webdataset` yield only a part of a shard if they find a worker.
    worker, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        return list(itertools.islice(samples, _SAMPLES_PER_SEED))
    finally:
        torch_worker._worker_info = worker


def _too_short(shard: Any) -> errors.StateMismatch:
    name = str(shard).partition("?")[0]  # The query of a URL may hold a secret.
    return errors.StateMismatch(
        f"The stream's position lies beyond the samples that read() gives from {name} on. "
        "Restore the shards and the reader that the position was saved with."
    )
