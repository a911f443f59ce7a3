"""A trial's training batches, with a position that a checkpoint can hold.

An unbroken run draws the same random numbers, at the same moments, as one torch loader over a sampler that
repeats. That is what Determined uses.
"""

import abc
import collections
import itertools
import logging
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import torch

from determined_lite import errors
from determined_lite._internal.state import kinds
from determined_lite._internal.stopping.permanent import permanent
from determined_lite.pytorch import samplers
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._data import DataLoader, loading_options
from determined_lite.pytorch._generators import set_state, state_of
from determined_lite.pytorch._order import Order
from determined_lite.pytorch._workers import WorkerBatches, load_batch, unchanged

logger = logging.getLogger(__name__)

_UNCHECKED = "call context.experimental.disable_dataset_reproducibility_checks() in the trial's constructor"


def torch_loader(built: Any, context: PyTorchTrialContext, purpose: str, **arguments: Any) -> Any:
    if isinstance(built, DataLoader):
        return built.get_data_loader(**arguments)
    if context.experimental._checks_data:
        raise permanent(
            TypeError(
                f"build_{purpose}_data_loader() returned a {type(built).__module__}.{type(built).__name__}, "
                f"which the trainer cannot divide among ranks. Return a pytorch.DataLoader, or {_UNCHECKED}."
            )
        )
    return built


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def open_batches(built: Any, context: PyTorchTrialContext) -> "Batches":
    ranks = context.distributed
    loader = torch_loader(built, context, "training", repeat=True, num_replicas=ranks.size, rank=ranks.rank)
    if length_of(loader) == 0 and ranks.rank == 0:
        raise ValueError("The training loader has no batches.")
    is_plain = type(loader) is torch.utils.data.DataLoader and loader.batch_sampler is not None
    is_indexed = is_plain and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
    # A trial that asks where training continues moves its own loader there.
    is_positioned = context._gave_initial_batch and not isinstance(built, DataLoader)
    sampler = loader.batch_sampler if is_indexed else None
    if type(sampler) is samplers.SkipBatchSampler and (
        is_positioned or sampler.skip == context._initial_batch
    ):
        return IndexedBatches(loader, context, sampler.sampler)  # The saved position is the more exact one.
    if is_indexed and not is_positioned:
        return IndexedBatches(loader, context, sampler)
    return OpaqueBatches(loader, context, is_positioned)


class Batches(abc.ABC):
    """It never ends. Call either `start()` or `resume()` first."""

    def __init__(self, loader: Any, context: PyTorchTrialContext) -> None:
        self.loader, self._context = loader, context
        self.stateful_loader = loader if kinds.is_stateful(loader) else None
        self.epoch_length = length_of(loader) or sys.maxsize
        self._iterator: Iterator[Any] = iter(())
        self._shape = {"number of ranks": context.distributed.size, "epoch's length": length_of(loader)}

    @abc.abstractmethod
    def __next__(self) -> Any: ...

    @abc.abstractmethod
    def start(self, skip: int) -> None:
        """Begin without a saved position, after `skip` batches."""

    @abc.abstractmethod
    def _position(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _go_to(self, position: dict[str, Any]) -> None: ...

    def state(self) -> dict[str, Any]:
        return {"shape": self._shape, "kind": type(self).__name__, "position": self._position()}

    def resume(self, saved: dict[str, Any], batches: int) -> None:
        """This changes the random generators."""
        changes = [
            f"the {name} has changed from {saved['shape'][name]} to {now}"
            for name, now in self._shape.items()
            if saved["shape"][name] != now
        ]
        if changes or saved["kind"] != type(self).__name__:
            self._accept_difference(" and ".join(changes) or "the loader is of another kind")
            self.start(batches)
        else:
            self._go_to(saved["position"])

    def close(self) -> None:
        """Dropping the iterator is not enough while a traceback refers to it."""
        if end_workers := getattr(self._iterator, "_shutdown_workers", None):
            end_workers()

    def _accept_difference(self, cause: str) -> None:
        problem = f"The training data cannot continue exactly from the checkpoint, because {cause}."
        if self._context.experimental._checks_data:
            raise errors.StateMismatch(
                f"{problem} Go back to the earlier settings, or start a new run with warm_start. To continue "
                f"although samples may be repeated or left out, {_UNCHECKED}."
            )
        logger.warning("%s", problem)


class IndexedBatches(Batches):
    """Draws the indices itself, and has a new torch loader fetch them."""

    def __init__(self, loader: Any, context: PyTorchTrialContext, batch_sampler: Any) -> None:
        super().__init__(loader, context)
        self._before_own, self._between = 0, 0  # the batches of other ranks
        is_dealt = type(batch_sampler) is samplers.DistributedBatchSampler
        if is_dealt and type(batch_sampler.sampler) is samplers.RepeatBatchSampler:
            self._before_own, self._between = batch_sampler.rank, batch_sampler.num_workers - 1
            batch_sampler = batch_sampler.sampler
        if type(batch_sampler) is samplers.RepeatBatchSampler:
            batch_sampler = batch_sampler.sampler
        self._order = Order(batch_sampler, has_indices=True)
        # Workers are sent indices ahead of training. A resume sends those again.
        self._sent: collections.deque[list[Any]] = collections.deque()
        self._unsent: collections.deque[list[Any]] = collections.deque()
        self._workers: list[bytes | None] = [None] * loader.num_workers  # each after its last batch
        self._turn = 0  # the worker that has the next batch
        self._seed_state = b""  # of the generator that the workers' seeds came from

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._sent.popleft()
        if self._workers:
            batch, self._workers[self._turn] = batch
            self._turn = (self._turn + 1) % len(self._workers)
        return batch

    def start(self, skip: int) -> None:
        for _ in range(skip):
            self._draw()
        self._seed_state = state_of(self.loader.generator or torch.default_generator)
        self._open(self.loader.generator)

    def _position(self) -> dict[str, Any]:
        return {
            "order": self._order.state(),
            "before_own": self._before_own,
            "ahead": [*self._sent, *self._unsent],
            "seed_state": self._seed_state,
            "workers": [each and pickle.loads(each) for each in self._workers],
            "turn": self._turn,
        }

    def _go_to(self, position: dict[str, Any]) -> None:
        if not self._order.catch_up(position["order"]):
            self._accept_difference("the sampler now gives other indices for the batches that were trained")
        self._before_own, self._seed_state = position["before_own"], position["seed_state"]
        self._unsent.extend(position["ahead"])
        generator = torch.Generator()
        if len(position["workers"]) == len(self._workers):
            self._workers = [each and pickle.dumps(each) for each in position["workers"]]
            self._turn = position["turn"]
            set_state(generator, self._seed_state)
        else:
            logger.warning(
                "The training loader has %d workers in place of %d. It goes on with the same samples, and "
                "with other random numbers.",
                len(self._workers),
                len(position["workers"]),
            )
            generator.manual_seed(int(torch.randint(2**62, ())))
            self._seed_state = state_of(generator)
        self._open(generator)

    def _open(self, generator: torch.Generator | None) -> None:
        loader, options = self.loader, loading_options(self.loader)
        if self._workers:
            dataset = WorkerBatches(loader, list(self._workers))
            # torch begins with the first worker, so those before `_turn` get nothing to load.
            indices = itertools.chain([None] * self._turn, self._indices())
            options.update(
                sampler=indices, batch_size=None, collate_fn=unchanged, worker_init_fn=dataset.start_worker
            )
        else:
            dataset = loader.dataset
            options.update(batch_sampler=self._indices(), collate_fn=loader.collate_fn)
        self._iterator = iter(torch.utils.data.DataLoader(dataset, generator=generator, **options))
        for _ in range(self._turn):
            next(self._iterator)
        if not self._workers and not loader.pin_memory:
            # torch's iterator has drawn its seed. From here on it would only add time to each batch.
            self._iterator = (load_batch(dataset, loader.collate_fn, each) for each in self._indices())

    def _indices(self) -> Iterator[list[Any]]:
        while True:
            self._sent.append(self._unsent.popleft() if self._unsent else self._draw())
            yield self._sent[-1]

    def _draw(self) -> list[Any]:
        for _ in range(self._before_own):
            next(self._order)
        self._before_own = self._between
        return list(next(self._order))


class OpaqueBatches(Batches):
    """Any other loader. Unless it finds its own position, a resume loads all earlier batches again."""

    def __init__(self, loader: Any, context: PyTorchTrialContext, is_positioned: bool) -> None:
        super().__init__(loader, context)
        self._is_positioned = is_positioned
        self._batches = self._passes()
        is_repeated = not is_positioned and self.stateful_loader is None
        self._order = Order(self._batches, has_indices=False) if is_repeated else None

    def __next__(self) -> Any:
        return next(self._batches if self._order is None else self._order)

    def start(self, skip: int) -> None:
        for _ in range(1 if self._is_positioned else 1 + skip):
            next(self)

    def _position(self) -> dict[str, Any]:
        return {} if self._order is None else self._order.state()

    def _go_to(self, position: dict[str, Any]) -> None:
        if self._order is None or not position:
            next(self)
            return
        logger.warning("The training loader has no state_dict(), so it loads its earlier batches again.")
        self._order.catch_up(position)

    def _passes(self) -> Iterator[Any]:
        self._iterator = iter(self.loader)
        yield None  # The loader has started, and has loaded nothing yet.
        yield from self._iterator
        while True:
            self._iterator = iter(self.loader)
            try:
                yield next(self._iterator)
            except StopIteration:
                raise ValueError("The training loader has no batches, or cannot start again.") from None
            yield from self._iterator
