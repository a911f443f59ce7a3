"""Which samples a rank gets at each step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash


class Position(NamedTuple):
    epoch: int
    samples: int  # of this epoch, consumed by all ranks together


class Batch(NamedTuple):
    epoch: int
    indices: list[int]


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_128_intdigest(" ".join(map(str, parts)).encode())


def seed_words(seed: int) -> list[int]:
    """A 128-bit seed in the form that NumPy's legacy generator takes."""
    return [seed >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)]


@dataclasses.dataclass(frozen=True)
class Order:
    """Each step takes the next `batch_size * world_size` samples of the epoch and deals them out."""

    length: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool
    rank: int
    world_size: int

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def batches_per_epoch(self) -> int:
        whole, rest = divmod(self.length, self.step_size)
        return whole + bool(rest and not self.drop_last)

    def settled(self, position: Position) -> Position:
        """`position`, or the next epoch's start if no batch is left there."""
        needed = self.step_size if self.drop_last else 1
        return position if self.length - position.samples >= needed else Position(position.epoch + 1, 0)

    def after(self, position: Position) -> Position:
        return self.settled(Position(position.epoch, position.samples + self.step_size))

    def batches(self, position: Position) -> Iterator[Batch]:
        while True:
            epoch, order = position.epoch, self._of_epoch(position.epoch)
            while position.epoch == epoch:
                count = min(self.step_size, self.length - position.samples)
                # Ranks must take equal steps, so the last one is filled up from the epoch's start.
                count += -count % self.world_size
                places = range(position.samples + self.rank, position.samples + count, self.world_size)
                yield Batch(epoch, [int(order[place % self.length]) for place in places])
                position = self.after(position)

    def _of_epoch(self, epoch: int) -> Sequence[int]:
        if not self.shuffle:
            return range(self.length)
        import numpy

        # NumPy keeps RandomState's stream the same in every release, unlike Generator's.
        generator = numpy.random.RandomState(seed_words(derive_seed("order", self.seed, epoch)))
        return generator.permutation(self.length).data
