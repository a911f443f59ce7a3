"""Notices when the reported losses have turned NaN or infinite."""

import functools
import gc
import math
import re
import sys
from typing import Any

from determined_lite._internal.record.history import MetricRow
from determined_lite.constants import TRAINING, VALIDATION

# A gradient scaler skips a step whose loss has overflowed. This many in a row mean that it cannot go on.
MOST_SKIPPED_STEPS = 20

_LOSS = re.compile(r"(?<![a-z])loss(?![a-z])|Loss")
_NO_LOSS = re.compile(r"best|min|max|lowest|scal|weight|prev|last", re.IGNORECASE)
_TOTAL = re.compile(r"((train|training|total|val|valid|validation|eval)[_/ .-])?loss(_step)?", re.IGNORECASE)


@functools.lru_cache(maxsize=64)
def _losses_among(names: tuple[str, ...]) -> list[str]:
    """A term of the loss may be NaN in a healthy run, as for an empty class. So the total is preferred."""
    losses = [name for name in names if _LOSS.search(name) and not _NO_LOSS.search(name)]
    return [name for name in losses if _TOTAL.fullmatch(name)] or losses


def number(value: Any) -> float | None:
    """A reported value as a number, if it is one. A tensor of one element is reported as a list."""
    while type(value) is list and len(value) == 1:
        value = value[0]
    return float(value) if type(value) is float or (type(value) is int and abs(value) < 2**63) else None


def has_scaler() -> bool:
    """Whether the script or its trainer uses a `GradScaler`. This takes a moment, so ask only after a NaN."""
    classes = [kind] if (kind := getattr(sys.modules.get("torch.amp"), "GradScaler", None)) else []
    for each in classes:
        classes += each.__subclasses__()
    found = gc.get_referrers(*classes) if classes else []
    return any(type(each) in classes and vars(each).get("_enabled") for each in found)


def is_about_a_loss(problem: str) -> bool:
    return problem.startswith((f"the {TRAINING} metric", f"the {VALIDATION} metric"))


class LossWatch:
    """Counts how many reports in a row have had a loss that is not finite."""

    def __init__(self) -> None:
        self.problem: str | None = None  # describes the first of them
        self._count = 0
        self._group = TRAINING
        self._has_scaler = False

    @property
    def may_be_skipped_steps(self) -> bool:
        return self._has_scaler and self._group == TRAINING and self._count < MOST_SKIPPED_STEPS

    def note(self, row: MetricRow) -> bool:
        """Return whether the row shows that all is well."""
        if row.group not in (TRAINING, VALIDATION) or not (names := _losses_among(tuple(row.metrics))):
            return False
        for name in names:
            if (value := number(row.metrics[name])) is not None and not math.isfinite(value):
                self._note_non_finite(row, name, value)
                return False
        if self.problem and row.group in (TRAINING, self._group):
            self.problem, self._count = None, 0
        return self.problem is None

    def _note_non_finite(self, row: MetricRow, name: str, value: float) -> None:
        if self.problem is None:
            self.problem = f"the {row.group} metric {name!r} was {value} at step {row.steps_completed}"
            self._group, self._has_scaler = row.group, self._has_scaler or has_scaler()
        self._count += 1
