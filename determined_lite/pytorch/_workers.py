"""Runs in a training loader's workers, and sends the state of their generators along with each batch."""

import pickle
from typing import Any

import torch

from determined_lite.pytorch._generators import Sources


class WorkerBatches(torch.utils.data.Dataset[Any]):
    """The user's dataset, indexed by whole batches."""

    def __init__(self, loader: Any, states: list[bytes | None]) -> None:
        self._dataset, self._collate_fn = loader.dataset, loader.collate_fn
        self._worker_init_fn = loader.worker_init_fn
        self._states = states
        self._generators: Sources | None = None

    def start_worker(self, worker_id: int) -> None:
        # Users' code expects to find its own dataset there.
        object.__setattr__(torch.utils.data.get_worker_info(), "dataset", self._dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)
        self._saved = self._states[worker_id]

    def __getitem__(self, indices: list[Any] | None) -> Any:
        if indices is None:
            return None
        if self._generators is None and self._saved is not None:
            saved = pickle.loads(self._saved)
            if saved.keys() - self._find().found.keys():  # The dataset makes a generator on first use.
                self._load(indices)
            self._find().write(saved)
        batch = self._load(indices)
        self._generators = self._generators or self._find()
        # As bytes, the states cost the training process nothing until it saves.
        return batch, pickle.dumps(self._generators.read())

    def _load(self, indices: list[Any]) -> Any:
        return load_batch(self._dataset, self._collate_fn, indices)

    def _find(self) -> Sources:
        found = Sources(with_global=True)
        found.add("dataset", self._dataset)
        found.add("collate_fn", self._collate_fn)
        return found


def load_batch(dataset: Any, collate_fn: Any, indices: list[Any]) -> Any:
    load_many = getattr(dataset, "__getitems__", None)
    return collate_fn(load_many(indices) if load_many else [dataset[index] for index in indices])


def unchanged(batch: Any) -> Any:
    return batch
