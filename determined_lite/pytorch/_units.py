"""Lengths and periods of training."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class TrainUnit:
    """The base of `Batch` and `Epoch`.

    Attributes:
        value: A length or a period. As a period, it may also be a container of the counts that are due.
    """

    value: int | Container[int]

    def should_stop(self, step_num: int) -> bool:
        """Whether this period is due after `step_num` of its units. One below 1 is always due."""
        if not isinstance(self.value, int):
            return step_num in self.value
        return self.value < 1 or (step_num > 0 and step_num % self.value == 0)

    @staticmethod
    def _configured(length: Any, key: str, global_batch_size: int | None) -> "TrainUnit | None":
        """Read a length such as `{"epochs": 2}` from an experiment config. None stands for never."""
        given = length if isinstance(length, Mapping) else {"batches": length}
        counts = {unit: count for unit, count in given.items() if count}
        if not counts:
            return None
        unit, count = counts.popitem()
        if counts or unit not in ("batches", "epochs", "records") or not isinstance(count, int) or count < 0:
            raise ValueError(f"{key} must be one count of batches, epochs or records, not {length!r}.")
        if unit != "records":
            return Epoch(count) if unit == "epochs" else Batch(count)
        if not global_batch_size:
            raise ValueError(f"{key} counts records, which needs the hyperparameter global_batch_size.")
        return Batch(max(count // global_batch_size, 1))


class Batch(TrainUnit):
    """A number of batches, as in `Batch(500)`. With several ranks, each of them trains that many."""


class Epoch(TrainUnit):
    """A number of passes over the training data, as in `Epoch(2)`."""


def is_due(period: TrainUnit | None, batches: int, epoch_length: int) -> bool:
    if isinstance(period, Epoch):
        return batches % epoch_length == 0 and period.should_stop(batches // epoch_length)
    return period is not None and period.should_stop(batches)
