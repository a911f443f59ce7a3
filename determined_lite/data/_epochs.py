"""Putting the batches of a stream's lanes in order, one epoch after another."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.state.loading.randomness import Generators
from determined_lite.data import _fetch
from determined_lite.data._lanes import Rounds, Share, Source, Tail, shuffled
from determined_lite.data._stream_position import StreamPosition

Step = tuple[Any, StreamPosition]  # a batch, and the position after it


@dataclasses.dataclass
class Epochs:
    """This rank reads one of `parts` parts of each epoch's shards."""

    source: Source
    shards: Sequence[Any]
    part: int
    parts: int
    options: dict[str, Any]

    def steps(self, position: StreamPosition) -> Generator[Step, None, None]:
        empty_epochs = 0
        while True:
            began = position
            with contextlib.closing(self._rest_of_epoch(position)) as steps:
                for batch, position in steps:
                    yield batch, position
            empty_epochs = empty_epochs + 1 if position is began else 0
            # A rank that reads a part of the shards may draw only empty ones now and then.
            if empty_epochs > 20 * (self.parts - 1):
                raise ValueError("read() gave no sample for any shard. It must yield or return them.")
            position = StreamPosition.start(began.epoch + 1, len(began.places))

    def _rest_of_epoch(self, position: StreamPosition) -> Generator[Step, None, None]:
        source, has_workers = self.source, bool(self.options["num_workers"])
        order = shuffled(enumerate(self.shards), "shards", source.seed, position.epoch)
        rounds = Rounds(
            source, position.epoch, order[self.part :: self.parts], position.places, position.tail > 0
        )
        generators = Generators(source.read, source.collate_fn)
        around_read: Callable[[], Any] = contextlib.nullcontext if has_workers else generators.kept
        tails: dict[int, list[Any]] = {}
        messages = _fetch.start(rounds, **self.options)
        try:
            while len(tails) < len(position.places):
                shares: dict[int, Share] = {}
                with around_read():
                    while len(shares) + len(tails) < len(position.places):
                        for part in next(messages):
                            if isinstance(part, Tail):
                                tails[part.lane] = pickle.loads(part.samples) if has_workers else part.samples
                            else:
                                shares[part.lane] = part
                position = yield from self._round(position, shares)
        finally:
            _fetch.shut_down(messages)
        rest = list(itertools.chain.from_iterable(tails[lane] for lane in sorted(tails)))
        yield from self._tail(position, shuffled(rest, "tail", source.seed, position.epoch), generators)

    def _round(
        self, position: StreamPosition, shares: dict[int, Share]
    ) -> Generator[Step, None, StreamPosition]:
        lanes = tuple(sorted(shares))
        if position.turn and position.lanes != lanes:
            raise _other_samples()
        places = (shares[lane].after if lane in shares else each for lane, each in enumerate(position.places))
        after = position._replace(places=tuple(places), lanes=(), turn=0)
        at = functools.partial(StreamPosition, position.epoch, position.places, lanes)
        for turn in range(position.turn, len(lanes)):
            share = shares.pop(at().lane_of(self.source.rank, turn))
            yield share.batch, at(turn + 1) if turn + 1 < len(lanes) else after
        return after

    def _tail(self, position: StreamPosition, samples: list[Any], generators: Generators) -> Iterator[Step]:
        source, used, ranks = self.source, position.tail, self.source.world_size
        if used and used >= len(samples):
            raise _other_samples()
        while left := len(samples) - used:
            count = min(source.batch_size * ranks, left)
            if 0 < left - count < ranks and left >= 2 * ranks:
                count = left - ranks  # Leave a sample for every rank's last batch.
            # If that was not possible, the ranks that would have no batch repeat a sample.
            own = samples[used + source.rank : used + count : ranks] or [samples[source.rank % len(samples)]]
            with generators.kept():
                generators.seed("tail", source.seed, position.epoch, self.part, used, source.rank)
                batch = source.collate_fn(own)
            used += count
            next_epoch = StreamPosition.start(position.epoch + 1, len(position.places))
            yield batch, position._replace(tail=used) if used < len(samples) else next_epoch


def _other_samples() -> errors.StateMismatch:
    return errors.StateMismatch(
        "read() gives another number of samples than when the stream's position was saved. "
        "Restore the shards and the reader that the position was saved with."
    )
