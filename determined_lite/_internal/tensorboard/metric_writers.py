"""The writer interface, and the mapping from reports to its calls."""

import abc
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

from determined_lite import constants
from determined_lite._internal.tensorboard import tags


class MetricWriter(abc.ABC):
    """Writes scalars where TensorBoard can read them."""

    @abc.abstractmethod
    def add_scalar(self, name: str, value: SupportsFloat, step: int) -> None:
        """Add a point to the curve called `name`."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Finish the current file. The next point begins another."""

    def flush(self) -> None:
        """Put the points so far on disk. Writers older than this method do that in `reset()`."""
        self.reset()


class BatchMetricWriter:
    """Writes the scalars among training and validation metrics under Determined's tags."""

    def __init__(self, writer: MetricWriter, batches_per_step: int | None = None) -> None:
        """`batches_per_step` serves older callers, who count steps of that many batches from 1."""
        if batches_per_step is not None and batches_per_step < 1:
            raise ValueError(f"batches_per_step must be at least 1, not {batches_per_step}")
        self.writer = writer
        self.batches_per_step = batches_per_step
        self._step_size = batches_per_step or 1

    def on_train_step_end(
        self,
        steps_completed: int,
        metrics: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Write each batch's metrics, then those of `metrics` that no batch has.

        Older callers pass a step number, and the list of batches as `metrics`.
        """
        if isinstance(metrics, Mapping):
            self._step_size = 1
        else:
            if self.batches_per_step is not None:
                self._step_size = self.batches_per_step
                steps_completed = (steps_completed - 1) * self._step_size + len(metrics)
            batch_metrics = metrics
            metrics = {}
        for step, values in tags.by_step(steps_completed, metrics, batch_metrics):
            self._write(constants.TRAINING, step, values)
        self.writer.flush()

    def on_validation_step_end(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Write validation metrics. Steps are counted as in the last call for training."""
        self._write(constants.VALIDATION, steps_completed * self._step_size, metrics)
        self.writer.flush()

    def _write(self, group: str, step: int, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if getattr(value, "shape", None) == ():  # NumPy's numbers, and tensors without dimensions.
                value = (value if hasattr(value, "item") else value.numpy()).item()
            if isinstance(value, numbers.Real):
                self.writer.add_scalar(tags.tag(group, name), value, step)
