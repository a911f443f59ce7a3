"""Writers of scalars, and the tags and steps under which reported metrics appear."""

import abc
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

from determined_lite import constants
from determined_lite._internal.tensorboard import paths
from determined_lite._internal.util.extras import missing_extra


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


class TorchWriter(MetricWriter):
    """Writes through torch's `SummaryWriter`.

    Attributes:
        writer: The `SummaryWriter`, for images, text and the rest.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        """`log_dir` defaults to the folder that a manager without `base_path` syncs."""
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise missing_extra("TorchWriter", "torch") from error
        make_writer: Any = SummaryWriter
        self.writer = make_writer(os.path.abspath(paths.get_base_path({}) if log_dir is None else log_dir))

    def add_scalar(self, name: str, value: SupportsFloat, step: int) -> None:
        self.writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self.writer.flush()

    def reset(self) -> None:
        self.writer.close()


def tag_for(group: str, name: str) -> str:
    if group == constants.TRAINING:
        return f"Determined/{name}"
    if group == constants.VALIDATION:
        return f"Determined/{name}" if str(name).startswith("val") else f"Determined/val_{name}"
    return f"Determined/{group}/{name}"


def by_step(
    steps_completed: int, metrics: Mapping[str, Any], batch_metrics: Sequence[Mapping[str, Any]] | None
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Each batch at the step that it began from, then the metrics that no batch has."""
    if batch_metrics:
        yield from enumerate(batch_metrics, steps_completed - len(batch_metrics))
        in_batches = set[str]().union(*batch_metrics)
        metrics = {name: value for name, value in metrics.items() if name not in in_batches}
    yield steps_completed, metrics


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
        for step, values in by_step(steps_completed, metrics, batch_metrics):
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
                self.writer.add_scalar(tag_for(group, name), value, step)
