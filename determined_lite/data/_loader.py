"""An endless loader whose whole state is a position."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.state.loading import finding
from determined_lite._internal.util.extras import missing_extra
from determined_lite.data import _skips
from determined_lite.data._arguments import Ranks, whole_number
from determined_lite.data._order import LONGEST_PERMUTATION, Order, Position


class ResumableLoader:
    """An endless iterator of batches from a map-style dataset, which resumes exactly.

    The order depends only on `(seed, epoch)`, and the random numbers that a sample draws from
    Python's, NumPy's and torch's generators only on `(seed, epoch, index)`. The training process's
    own generators never advance. Put the loader in the `state` given to `save` and `resume`.

    Workers see the changes that the loop makes to the dataset, such as a call of its `set_epoch()`.

    `batch_size` is per rank, and every rank must give the same `seed`. `rank` and `world_size`
    default to torch's default process group, else to the launcher's. The remaining arguments are
    those of `torch.utils.data.DataLoader`.

    Attributes:
        dataset: The dataset that was given.

    Raises:
        ValueError: The dataset gives no batch, or an argument is out of range.

    Example:
        ```python
        batches = data.ResumableLoader(dataset, batch_size=32, seed=0)
        for step in range(ctx.checkpoint.resume({"model": model, "data": batches}) + 1, total + 1):
            train_step(next(batches))
        ```
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        persistent_workers: bool = False,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        multiprocessing_context: Any = None,
    ) -> None:
        try:
            import torch
        except ImportError as error:
            raise missing_extra("ResumableLoader", "torch") from error
        from determined_lite.data import _fetch, _watch

        if isinstance(dataset, torch.utils.data.IterableDataset) or not (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        ):
            raise TypeError(
                f"ResumableLoader needs a map-style dataset, with __len__ and __getitem__, and "
                f"{type(dataset).__name__} is not one. For shards, use data.ResumableStream."
            )
        self.dataset = dataset
        self._ranks = Ranks(rank, world_size)
        self._order = Order(
            whole_number("len(dataset)", len(dataset), least=1),
            whole_number("batch_size", batch_size, least=1),
            whole_number("seed", seed),
            bool(shuffle),
            bool(drop_last),
            self._ranks.rank,
            self._ranks.size,
            computed=bool(shuffle) and len(dataset) > LONGEST_PERMUTATION,
        )
        if not self._order.batches_per_epoch:
            raise ValueError(
                f"drop_last=True leaves no batch: the dataset has {len(dataset)} samples and a step takes "
                f"{self._order.step_size}. Use a smaller batch_size, or drop_last=False."
            )
        collate_fn = collate_fn or torch.utils.data.default_collate
        self._source = _fetch.SeededBatches(dataset, self._order.seed, collate_fn, worker_init_fn)
        self._options = {
            "num_workers": whole_number("num_workers", num_workers, least=0),
            "pin_memory": pin_memory,
            "prefetch_factor": prefetch_factor,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
        }
        self._has_workers = has_workers = bool(num_workers)
        self._persistent = has_workers and bool(persistent_workers)
        loads_ahead = has_workers and self.batches_per_epoch > 1
        self._watch = _watch.Watch(dataset, collate_fn, loads_ahead=loads_ahead)
        self._start, self._shut_down = _fetch.start_batches, _fetch.shut_down
        self._position = Position(0, 0)
        self._consumed, self._skips = 0, _skips.Skips()
        self._batches: Iterator[Any] | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._position.epoch

    @property
    def batches_consumed(self) -> int:
        """How many batches have been returned in all epochs. Prefetched ones do not count."""
        return self._consumed

    @property
    def batches_per_epoch(self) -> int:
        """How many batches each rank gets in one epoch."""
        return self._order.batches_per_epoch

    def __iter__(self) -> "ResumableLoader":
        return self

    def __next__(self) -> Any:
        while self._skips.is_due(self._consumed):
            self.close()
            self._position = self._order.after(self._position)
            self._skips.count += 1
        try:
            batches = self._current_batches()
            with contextlib.nullcontext() if self._has_workers else self._source.generators.kept():
                batch = next(batches)
            self._watch.after_batch(from_worker=self._has_workers)
        except BaseException as error:
            # The DataLoader has skipped the failed batch. Close it, so that the next call retries that batch.
            self.close()
            if isinstance(error, StopIteration):
                raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error
            raise
        self._position = self._order.after(self._position)
        self._consumed += 1
        return batch

    def close(self) -> None:
        """End the workers. The position is kept, and the next batch starts new ones."""
        batches, self._batches = self._batches, None
        if batches is not None:
            self._shut_down(batches)

    def state_dict(self) -> dict[str, Any]:
        """The position, which is the same on every rank."""
        finding.note_asked(self)
        state = {**self._settings(), **self._position._asdict(), "batches_consumed": self._consumed}
        return state | self._skips.to_state() | ({"computed_order": True} if self._order.computed else {})

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise `StateMismatch` if `state` is a position in some other order of samples."""
        optional = {"computed_order", _skips.KEY}
        if not isinstance(state, Mapping) or (state.keys() ^ self.state_dict().keys()) - optional:
            raise errors.StateMismatch("The saved value is not the state of a ResumableLoader.")
        for name, value in self._settings().items():
            if state[name] != value:
                raise errors.StateMismatch(
                    f"The loader's {name} is {value}, and its position was saved with {state[name]}. "
                    "Build the loader as before, or start a new run from these weights with warm_start."
                )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, without loading the samples before it."""
        self.check_state_dict(state)
        self.close()
        self._order = dataclasses.replace(self._order, computed=state.get("computed_order", False))
        self._position = self._order.settled(Position(state["epoch"], state["samples"]))
        self._consumed = state["batches_consumed"]
        self._skips.load_state(state)

    def _current_batches(self) -> Iterator[Any]:
        """Workers have a copy of the dataset, so new ones start whenever that may be out of date."""
        begins_epoch = not self._position.samples
        has_changed = self._batches is not None and self._watch.has_changed()
        if (has_changed and self._has_workers) or (begins_epoch and not self._persistent):
            self.close()
        if has_changed or begins_epoch or self._batches is None:
            self._check_length()
        if has_changed or self._batches is None:
            self._watch.begin()
            if not self._has_workers:
                self._source.find_generators()
        if self._batches is None:
            self._ranks.check()
            self._batches = self._start(
                self._source, self._order, self._position, self._persistent, self._options
            )
        return self._batches

    def _check_length(self) -> None:
        if len(self.dataset) != self._order.length:
            raise RuntimeError(
                f"The dataset had {self._order.length} samples when the loader was built, and now has "
                f"{len(self.dataset)}. Build a new loader for it."
            )

    def _division_among_ranks(self) -> dict[str, Any]:
        """What `resume()` compares among the ranks."""
        sizes = {"batch_size": self._order.batch_size, "world_size": self._order.world_size}
        return {**self._settings(), **sizes, "drop_last": self._order.drop_last}

    def _settings(self) -> dict[str, Any]:
        return {
            "dataset_length": self._order.length,
            "seed": self._order.seed,
            "shuffle": self._order.shuffle,
        }
