"""Loading a batch so that its randomness depends on nothing that came before it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from determined_lite._internal.stopping import loader_workers
from determined_lite.data._attributes import Watch
from determined_lite.data._order import Batch, Order, Position
from determined_lite.data._randomness import Generators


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

    @functools.cached_property
    def generators(self) -> Generators:
        return Generators(self.dataset, self.collate_fn)

    def __getitem__(self, batch: Batch) -> Any:
        samples = []
        for index in batch.indices:
            self.generators.seed("sample", self.seed, batch.epoch, index)
            samples.append(self.dataset[index])
        self.generators.seed("collate", self.seed, batch.epoch, batch.indices[0])
        return self.collate_fn(samples)


class Fetcher:
    """One `DataLoader`, which serves the rest of an epoch unless it is `endless`."""

    def __init__(
        self, source: SeededBatches, order: Order, position: Position, options: dict[str, Any], endless: bool
    ) -> None:
        self._source = dataclasses.replace(source)  # The copy looks for the dataset's generators anew.
        self._has_workers = bool(options["num_workers"])
        self.watch = Watch(source.dataset, source.collate_fn)
        sampler = _Sampler(order, position, endless)
        self._batches = start(self._source, sampler=sampler, **options)

    def fetch(self) -> Any:
        if self._has_workers:
            return next(self._batches)
        with self._source.generators.kept():
            batch = next(self._batches)
        self.watch.accept()  # The dataset may have changed itself, as by filling a cache.
        return batch

    def close(self) -> None:
        shut_down(self._batches)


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
    context = loader.multiprocessing_context or torch.multiprocessing
    with loader_workers.stop_signals_blocked(context.get_start_method()):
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
