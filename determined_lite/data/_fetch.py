"""Loading a batch so that its randomness depends on nothing that came before it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from determined_lite._internal.state.loading.randomness import Generators
from determined_lite._internal.stopping import loader_workers
from determined_lite.data._order import Batch, Order, Position


@dataclasses.dataclass
class _Sampler:
    order: Order
    start: Position
    endless: bool

    def __iter__(self) -> Iterator[Batch]:
        yield from self.order.rest_of_epoch(self.start)
        if self.endless:
            for epoch in itertools.count(self.start.epoch + 1):
                yield from self.order.rest_of_epoch(Position(epoch, 0))


@dataclasses.dataclass
class SeededBatches(torch.utils.data.Dataset[Any]):
    """The user's dataset, indexed by whole batches."""

    dataset: Any
    seed: int
    collate_fn: Callable[[list[Any]], Any]
    worker_init_fn: Callable[[int], None] | None

    def find_generators(self) -> None:
        self.generators, self._is_first = Generators(self.dataset, self.collate_fn), True

    def __getitem__(self, batch: Batch) -> Any:
        loaded = self._load(batch)
        if self._is_first:
            # The first sample may have made a generator, which was then not seeded.
            known = self.generators
            self.generators, self._is_first = Generators(self.dataset, self.collate_fn), False
            if self.generators.owned != known.owned:
                return self._load(batch)
        return loaded

    def _load(self, batch: Batch) -> Any:
        samples = []
        for index in batch.indices:
            self.generators.seed("sample", self.seed, batch.epoch, index)
            samples.append(self.dataset[index])
        self.generators.seed("collate", self.seed, batch.epoch, batch.indices[0])
        return self.collate_fn(samples)


def start_batches(
    source: SeededBatches, order: Order, position: Position, endless: bool, options: dict[str, Any]
) -> Iterator[Any]:
    """The batches from `position` on, to the end of its epoch unless they are `endless`."""
    return start(source, sampler=_Sampler(order, position, endless), **options)


def start(source: torch.utils.data.Dataset[Any], **options: Any) -> Iterator[Any]:
    """Iterate over `source`, whose items are whole batches."""
    loader = torch.utils.data.DataLoader(
        source,
        batch_size=None,
        collate_fn=_unchanged,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Without this, the DataLoader draws from the global generator.
        **options,
    )
    if not loader.num_workers:
        return iter(loader)
    with loader_workers.stop_signals_blocked(loader):
        return iter(loader)


def shut_down(batches: Iterator[Any]) -> None:
    """Dropping the iterator is not enough while a traceback refers to it."""
    if end_workers := getattr(batches, "_shutdown_workers", None):
        end_workers()


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker_id: int) -> None:
    loader_workers.worker_init_fn(worker_id)
    info = torch.utils.data.get_worker_info()
    assert info is not None
    if isinstance(batches := info.dataset, SeededBatches):
        # Users' code expects to find its own dataset there.
        object.__setattr__(info, "dataset", batches.dataset)
        if batches.worker_init_fn is not None:
            batches.worker_init_fn(worker_id)
        batches.find_generators()
