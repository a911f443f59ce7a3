"""Loading a batch so that its randomness depends on nothing that came before it."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from determined_lite.data import _workers
from determined_lite.data._order import Batch, Order, Position, derive_seed, seed_words


@dataclasses.dataclass
class _Sampler:
    order: Order
    start: Position

    def __iter__(self) -> Iterator[Batch]:
        return self.order.batches(self.start)


@dataclasses.dataclass
class SeededBatches(torch.utils.data.Dataset[Any]):
    """The user's dataset, indexed by whole batches."""

    dataset: Any
    seed: int
    collate_fn: Callable[[list[Any]], Any]
    worker_init_fn: Callable[[int], None] | None

    def __getitem__(self, batch: Batch) -> Any:
        samples = []
        for index in batch.indices:
            _seed_generators(derive_seed("sample", self.seed, batch.epoch, index))
            samples.append(self.dataset[index])
        _seed_generators(derive_seed("collate", self.seed, batch.epoch, batch.indices[0]))
        return self.collate_fn(samples)


def start(batches: SeededBatches, order: Order, position: Position, options: dict[str, Any]) -> Iterator[Any]:
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        sampler=_Sampler(order, position),
        collate_fn=_unchanged,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Without this, the DataLoader draws from the global generator.
        **options,
    )
    if not loader.num_workers:
        return iter(loader)
    context = loader.multiprocessing_context or torch.multiprocessing
    with _workers.stop_signals_blocked(context.get_start_method()):
        return iter(loader)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    python, array, tensor = random.getstate(), numpy.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        numpy.random.set_state(array)
        torch.set_rng_state(tensor)


def _seed_generators(seed: int) -> None:
    # Python and NumPy share an algorithm, and would draw the same numbers from the same seed.
    random.seed(seed + 1)
    numpy.random.seed(seed_words(seed))
    torch.default_generator.manual_seed(seed >> 64)  # torch.manual_seed would reseed the GPUs too


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker_id: int) -> None:
    _workers.worker_init_fn(worker_id)
    info = torch.utils.data.get_worker_info()
    assert info is not None and isinstance(info.dataset, SeededBatches)
    batches = info.dataset
    # Users' code expects to find its own dataset there.
    object.__setattr__(info, "dataset", batches.dataset)
    if batches.worker_init_fn is not None:
        batches.worker_init_fn(worker_id)
