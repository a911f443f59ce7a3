"""An endless loader whose whole state is a position."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.schedulers.rank_layout import detect_layout
from determined_lite._internal.util.extras import missing_extra
from determined_lite.data._order import Order, Position


class ResumableLoader:
    """An endless iterator of batches from a map-style dataset, which resumes exactly.

    The order depends only on `(seed, epoch)`, and the random numbers that a sample draws from the
    global Python, NumPy and torch generators only on `(seed, epoch, index)`. The training process's
    own generators never advance. Put the loader in the `state` given to `save` and `resume`.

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
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        multiprocessing_context: Any = None,
    ) -> None:
        try:
            import torch
        except ImportError as error:
            raise missing_extra("ResumableLoader", "torch") from error
        from determined_lite.data import _fetch

        if isinstance(dataset, torch.utils.data.IterableDataset) or not (
            hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        ):
            raise TypeError(
                f"ResumableLoader needs a map-style dataset, with __len__ and __getitem__, and "
                f"{type(dataset).__name__} is not one. For a stream, see torchdata's StatefulDataLoader."
            )
        self.dataset = dataset
        self._order = Order(
            _whole_number("len(dataset)", len(dataset), least=1),
            _whole_number("batch_size", batch_size, least=1),
            _whole_number("seed", seed),
            bool(shuffle),
            bool(drop_last),
            *_shard(rank, world_size),
        )
        if not self._order.batches_per_epoch:
            raise ValueError(
                f"drop_last=True leaves no batch: the dataset has {len(dataset)} samples and a step takes "
                f"{self._order.step_size}. Use a smaller batch_size, or drop_last=False."
            )
        collate_fn = collate_fn or torch.utils.data.default_collate
        self._source = _fetch.SeededBatches(dataset, self._order.seed, collate_fn, worker_init_fn)
        self._options = {
            "num_workers": _whole_number("num_workers", num_workers, least=0),
            "pin_memory": pin_memory,
            "prefetch_factor": prefetch_factor,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
        }
        self._around_fetch = contextlib.nullcontext if num_workers else _fetch.generators_kept
        self._start = _fetch.start
        self._position = Position(0, 0)
        self._consumed = 0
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
        try:
            if self._batches is None:
                self._batches = self._start(self._source, self._order, self._position, self._options)
            with self._around_fetch():
                batch = next(self._batches)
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
        # Dropping the iterator is not enough while a traceback refers to it.
        if shut_down := getattr(batches, "_shutdown_workers", None):
            shut_down()

    def state_dict(self) -> dict[str, Any]:
        """The position, which is the same on every rank."""
        return {**self._settings(), **self._position._asdict(), "batches_consumed": self._consumed}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise `StateMismatch` if `state` is a position in some other order of samples."""
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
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
        self._position = self._order.settled(Position(state["epoch"], state["samples"]))
        self._consumed = state["batches_consumed"]

    def _settings(self) -> dict[str, Any]:
        return {
            "dataset_length": self._order.length,
            "seed": self._order.seed,
            "shuffle": self._order.shuffle,
        }


def _whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def _shard(rank: int | None, world_size: int | None) -> tuple[int, int]:
    import torch.distributed

    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        layout = detect_layout(os.environ)
        return layout.rank, layout.size
    if rank is None or world_size is None:
        raise ValueError("Give both rank and world_size, or neither.")
    rank, world_size = _whole_number("rank", rank, least=0), _whole_number("world_size", world_size, least=1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")
    return rank, world_size
