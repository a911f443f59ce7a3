"""The random numbers of a stock `DataLoader` that the global generators do not decide."""

import contextlib
import functools
import multiprocessing
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from determined_lite._internal.state import generators
from determined_lite._internal.state.loading.randomness import Generators, seed_generator
from determined_lite._internal.state.loading.seeds import derive_seed
from determined_lite.integrations._wrapping import wrapped


class HeldGenerators:
    """The generators that a dataset or a collator holds, as augmentation libraries do."""

    def __init__(self, *owners: object) -> None:
        self._adapters: dict[str, Any] = {
            path: generators.adapt(each) for path, each in Generators(*owners).owned.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {path: adapter.state_dict() for path, adapter in self._adapters.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self._adapters.keys():
            self._adapters[path].load_state_dict(states[path])


def held_by(loader: Any) -> HeldGenerators:
    return HeldGenerators(getattr(loader, "dataset", None), getattr(loader, "collate_fn", None))


def without_arrays(value: Any) -> Any:
    """Replace NumPy's arrays, which `torch.load` refuses."""
    if isinstance(value, dict):
        return {key: without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value


class PersistentWorkers:
    """Makes workers that a resumed process starts draw what those of the first process would have drawn.

    Starting workers takes a seed from the training process's generator, so only a run's first start of each
    loader may do that. Later passes are seeded from that seed and their number.

    Attributes:
        starts: For each loader's name, the generators at its first start. A checkpoint holds this.
    """

    def __init__(self) -> None:
        self.starts: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        self._followed: dict[str, contextlib.ExitStack] = {}

    def prepare(self, name: str, loader: Any, number: int) -> None:
        """Call this before each pass over `loader`. `number` is its epoch or step."""
        if (stock := _with_persistent_workers(loader)) is None:
            return
        if name not in self._numbers:
            self._numbers[name], self._followed[name] = multiprocessing.RawValue("q"), contextlib.ExitStack()
        self._numbers[name].value = number
        self._followed[name].close()  # An earlier loader of this name must be free to end its workers.
        if "_get_iterator" not in vars(stock):
            start = functools.partial(self._start, name, stock)
            self._followed[name].enter_context(wrapped(stock, "_get_iterator", start))

    def begin_again(self, name: str, loader: Any) -> None:
        """Make the next pass the run's first, so that it can be repeated from the same generators."""
        self.starts.pop(name, None)
        if (stock := _with_persistent_workers(loader)) is not None and stock._iterator is not None:
            stock._iterator._shutdown_workers()
            stock._iterator = None

    def close(self) -> None:
        for stack in self._followed.values():
            stack.close()

    def _start(self, name: str, loader: Any, original: Callable[[], Any]) -> Any:
        held = held_by(loader)
        now = loader.generator, loader.worker_init_fn, held.state_dict()
        if name not in self.starts:
            source = loader.generator or torch.default_generator
            self.starts[name] = {"seed": source.get_state(), "held": without_arrays(now[2])}
            torch.empty((), dtype=torch.int64).random_(generator=source)  # as the loader would have
        loader.generator = torch.Generator().set_state(self.starts[name]["seed"])
        loader.worker_init_fn = functools.partial(_begin_worker, loader.worker_init_fn, self._numbers[name])
        held.load_state_dict(self.starts[name]["held"])
        try:
            return original()
        finally:
            loader.generator, loader.worker_init_fn = now[:2]
            held.load_state_dict(now[2])


def _with_persistent_workers(loader: Any) -> Any:
    stock = getattr(loader, "base_dataloader", loader)  # Accelerate wraps it.
    is_stock = isinstance(stock, torch.utils.data.DataLoader) and not hasattr(stock, "state_dict")
    return stock if is_stock and stock.persistent_workers else None


def _begin_worker(own_init: Callable[[int], None] | None, number: Any, worker_id: int) -> None:
    """A worker makes a fetcher for each pass, and torch has no other hook there."""
    if own_init is not None:
        own_init(worker_id)
    kinds: Any = torch.utils.data.dataloader._DatasetKind
    create_fetcher = kinds.create_fetcher
    roots: list[tuple[Any, int]] = []

    def begin_pass(kind: Any, dataset: Any, is_batched: bool, collate: Any, *rest: Any) -> Any:
        if not roots:
            # Each follows its own first state, since a dataset may rely on equal draws in all workers.
            found = [random._inst, numpy.random.mtrand._rand, torch.default_generator]
            roots.extend(
                (each, _digest(each)) for each in [*found, *Generators(dataset, collate).owned.values()]
            )
        for generator, root in roots if number.value else ():
            seed_generator(generator, derive_seed(root, number.value))
        return create_fetcher(kind, dataset, is_batched, collate, *rest)

    kinds.create_fetcher = staticmethod(begin_pass)


def _digest(generator: Any) -> int:
    adapter: Any = generators.adapt(generator)
    return derive_seed(generators.plain(adapter.state_dict()))
