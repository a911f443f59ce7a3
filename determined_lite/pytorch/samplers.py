"""Samplers that repeat, divide, skip and shuffle other samplers.

Each has a twin for batch samplers, which does the same with whole batches.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy
import torch


class _Wrapper(torch.utils.data.Sampler[Any]):
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)


class RepeatSampler(_Wrapper):
    """Goes through `sampler` again and again. Its length is that of one pass."""

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.sampler


class DistributedSampler(_Wrapper):
    """Deals the items of `sampler` to `num_workers` ranks in turn, and yields those of `rank`."""

    def __init__(self, sampler: Any, num_workers: int, rank: int) -> None:
        if not 0 <= rank < num_workers:
            raise ValueError(f"rank must be 0 or more and below num_workers ({num_workers}), not {rank}")
        super().__init__(sampler)
        self.num_workers, self.rank = num_workers, rank

    def __len__(self) -> int:
        return len(range(self.rank, len(self.sampler), self.num_workers))

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.sampler, self.rank, None, self.num_workers)


class SkipSampler(_Wrapper):
    """Leaves out the first `skip` items. Its length stays that of `sampler`, so that epochs keep theirs."""

    def __init__(self, sampler: Any, skip: int) -> None:
        super().__init__(sampler)
        self.skip = skip

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.sampler, self.skip, None)


class ReproducibleShuffleSampler(_Wrapper):
    """Shuffles each pass anew, in orders that depend only on `seed`. Apply it before the others."""

    def __init__(self, sampler: Any, seed: int) -> None:
        super().__init__(sampler)
        self._generator = numpy.random.RandomState(seed)

    def __iter__(self) -> Iterator[Any]:
        items = list(self.sampler)
        self._generator.shuffle(items)
        return iter(items)


class RepeatBatchSampler(RepeatSampler):
    """`RepeatSampler` for batches."""

    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler)


class DistributedBatchSampler(DistributedSampler):
    """`DistributedSampler` for batches."""

    def __init__(self, batch_sampler: Any, num_workers: int, rank: int) -> None:
        super().__init__(batch_sampler, num_workers, rank)


class SkipBatchSampler(SkipSampler):
    """`SkipSampler` for batches."""

    def __init__(self, batch_sampler: Any, skip: int) -> None:
        super().__init__(batch_sampler, skip)


class ReproducibleShuffleBatchSampler(ReproducibleShuffleSampler):
    """`ReproducibleShuffleSampler` for batches."""

    def __init__(self, batch_sampler: Any, seed: int) -> None:
        super().__init__(batch_sampler, seed)
