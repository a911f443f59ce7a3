"""The base class of users' trials."""

import abc
from typing import Any

import torch

from determined_lite.pytorch._callback import PyTorchCallback
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._data import data_length
from determined_lite.pytorch._reducers import Reducer


class PyTorchTrial(abc.ABC):
    """A model, its data, and how to train and evaluate one batch. A `Trainer` does the rest.

    Define the abstract methods, and either `evaluate_batch()` or `evaluate_full_dataset()`.

    Args:
        context: Pass it at least one model and one optimizer, through its `wrap_` methods.
    """

    @abc.abstractmethod
    def __init__(self, context: PyTorchTrialContext) -> None: ...

    @abc.abstractmethod
    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> torch.Tensor | dict[str, Any]:
        """Train one batch, with the context's `backward()` and `step_optimizer()`.

        `batch_idx` counts from 0, across epochs. Return the loss, or a dict of metrics.
        """

    @abc.abstractmethod
    def build_training_data_loader(self) -> Any:
        """Return a `pytorch.DataLoader` over all the training data. The trainer divides it among ranks."""

    @abc.abstractmethod
    def build_validation_data_loader(self) -> Any:
        """Return a `pytorch.DataLoader` over all the validation data."""

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Return the metrics of one validation batch. You may leave out the parameter `batch_idx`."""
        raise NotImplementedError

    def evaluate_full_dataset(self, data_loader: torch.utils.data.DataLoader[Any]) -> dict[str, Any]:
        """Return the metrics of the whole validation data. Only the chief calls this."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | dict[str, Reducer]:
        """How to combine the batches' validation metrics: one rule for all, or one for each."""
        return Reducer.AVG

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        """Return callbacks, by the names under which checkpoints keep their state."""
        return {}

    def get_batch_length(self, batch: Any) -> int:
        """The number of records in a batch. The trainer does not need it."""
        return data_length(batch)
