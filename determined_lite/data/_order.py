"""Which samples a rank gets at each step."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from determined_lite._internal.state.loading.seeds import derive_seed, seed_words

# A permutation takes 8 bytes a sample. The order of a longer dataset is computed index by index.
LONGEST_PERMUTATION = 1 << 22


class Position(NamedTuple):
    epoch: int
    samples: int  # of this epoch, consumed by all ranks together


class Batch(NamedTuple):
    epoch: int
    indices: list[int]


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
    computed: bool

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

    def rest_of_epoch(self, position: Position) -> Iterator[Batch]:
        epoch, order = position.epoch, self._of_epoch(position.epoch)
        while position.epoch == epoch:
            count = min(self.step_size, self.length - position.samples)
            # Ranks must take equal steps, so the last one is filled up from the epoch's start.
            count += -count % self.world_size
            places = range(position.samples + self.rank, position.samples + count, self.world_size)
            yield Batch(epoch, [order(place % self.length) for place in places])
            position = self.after(position)

    def _of_epoch(self, epoch: int) -> Callable[[int], int]:
        if not self.shuffle:
            return range(self.length).__getitem__
        if self.computed:
            return _feistel(self.length, derive_seed("order", self.seed, epoch))
        import numpy

        # NumPy keeps RandomState's stream the same in every release, unlike Generator's.
        generator = numpy.random.RandomState(seed_words(derive_seed("order", self.seed, epoch)))
        return generator.permutation(self.length).data.__getitem__


def _feistel(length: int, seed: int) -> Callable[[int], int]:
    """A permutation of `range(length)` in constant memory: a Feistel network with cycle walking."""
    side = math.isqrt(length - 1) + 1
    keys = [derive_seed(seed, number) >> 64 for number in range(6)]

    def permuted(index: int) -> int:
        while True:
            left, right = divmod(index, side)
            for key in keys:
                left, right = (
                    right,
                    (left + xxhash.xxh3_64_intdigest(right.to_bytes(8, "little"), key)) % side,
                )
            if (index := left * side + right) < length:
                return index

    return permuted
