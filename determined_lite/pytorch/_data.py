"""A trial's `DataLoader`, and helpers for batches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch

from determined_lite.pytorch import samplers

TorchData = dict[str, torch.Tensor] | Sequence[torch.Tensor] | torch.Tensor


class DataLoader:
    """Describes a torch `DataLoader`, so that the trainer can repeat it, divide it and keep its position.

    It takes the same arguments as torch's. `batch_size` is that of one rank, and the dataset must be one
    with indices.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or batch_size is batch_sampler is None:
            raise ValueError(
                "pytorch.DataLoader needs a dataset with indices, and a batch_size or batch_sampler. For "
                "other data, return one of torch's loaders, and call "
                "context.experimental.disable_dataset_reproducibility_checks()."
            )
        self.dataset, self.generator, self.pin_memory = dataset, generator, pin_memory
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.multiprocessing_context = multiprocessing_context
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.collate_fn = collate_fn
        # torch checks the arguments, and builds the samplers.
        built = self._build(
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            drop_last=drop_last,
        )
        self.batch_size, self.drop_last, self.collate_fn = built.batch_size, built.drop_last, built.collate_fn
        self.sampler: Any = built.sampler
        self.batch_sampler: Any = built.batch_sampler

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> torch.utils.data.DataLoader[Any]:
        """A torch loader, with the batches that `adapt_batch_sampler()` gives for these arguments."""
        return self._build(
            batch_sampler=adapt_batch_sampler(self.batch_sampler, repeat, skip, num_replicas, rank)
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.get_data_loader())

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def _build(self, **sampling: Any) -> torch.utils.data.DataLoader[Any]:
        return torch.utils.data.DataLoader(
            self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            generator=self.generator,
            **loading_options(self),
            **sampling,
        )


def loading_options(loader: Any) -> dict[str, Any]:
    """The arguments of a loader that say how batches are loaded, and not which."""
    names = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context")
    return {name: getattr(loader, name) for name in (*names, "pin_memory", "timeout")}


def adapt_batch_sampler(
    batch_sampler: Any, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
) -> Any:
    """Repeat the batches for ever, then take the share of `rank`, and then skip some of those."""
    adapted = samplers.RepeatBatchSampler(batch_sampler) if repeat else batch_sampler
    if num_replicas > 1:
        adapted = samplers.DistributedBatchSampler(adapted, num_replicas, rank)
    return samplers.SkipBatchSampler(adapted, skip) if skip > 0 else adapted


def data_length(data: Any) -> int:
    """The number of records in a batch: the length of an array, or of the first in a list or dict."""
    if isinstance(data, numpy.ndarray | torch.Tensor):
        return len(data)
    if not isinstance(data, dict | list | tuple):
        raise TypeError(f"A batch must be an array, or a list or dict of them, not a {type(data).__name__}.")
    if not data:
        raise ValueError(f"The batch is an empty {type(data).__name__}, so it has no length.")
    return len(next(iter(data.values() if isinstance(data, dict) else data)))


def to_device(data: Any, device: torch.device | str, warned_types: object = None) -> Any:
    """Move the tensors, numeric arrays and objects with a `to()` method, at any depth of lists and dicts.

    Other values stay as they are. `warned_types` is accepted for Determined's scripts, and ignored.
    """
    return map_leaves(data, functools.partial(_moved, device))


def _moved(device: torch.device | str, value: Any) -> Any:
    if callable(move := getattr(value, "to", None)):
        return move(device)
    is_numeric = isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc"
    return torch.from_numpy(value).to(device) if is_numeric else value


def map_leaves(data: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(data, dict):
        return {key: map_leaves(item, change) for key, item in data.items()}
    if not isinstance(data, (list, tuple)):
        return change(data)
    items = [map_leaves(item, change) for item in data]
    return items if isinstance(data, list) else getattr(data, "_make", tuple)(items)
