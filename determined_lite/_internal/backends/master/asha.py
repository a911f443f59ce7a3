"""Fits validation reports to a master's ASHA searcher.

The master ends the whole experiment if one validation lacks a finite `metric` or `time_metric`. It also
refuses a second value for a step's metric, so each step can have only one validation.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.search.searchers.asha import STEP_NAMES
from determined_lite._internal.util.values import is_number

logger = logging.getLogger(__name__)

# The group for reports that the searcher cannot take.
PARTIAL_GROUP = "partial_validation"
# This stands for NaN and infinity. The master gives the best validation as a float32, which must hold it.
EXTREME_SCORE = 3e38


class AshaValidations:
    def __init__(self, searcher: Mapping[str, Any]) -> None:
        self._metric: str = searcher["metric"]
        self._time_metric: str = searcher["time_metric"]
        self._worst = EXTREME_SCORE if searcher.get("smaller_is_better", True) else -EXTREME_SCORE
        self._step = -1
        self._merged: dict[str, Any] = {}  # of that step
        self._scored_step: int | None = None
        self._has_warned = False

    def fit(self, row: MetricRow) -> MetricRow:
        """Return the step's validation if this report completes it, and otherwise a partial report."""
        if row.steps_completed != self._step:
            if self._step >= 0 and self._scored_step is None and not self._has_warned:
                self._has_warned = True
                logger.warning("%s", self._describe_missing())
            self._step = row.steps_completed
            self._merged = {self._time_metric: self._step} if self._time_metric in STEP_NAMES else {}
        self._merged |= row.metrics
        score, time = self._merged.get(self._metric), self._merged.get(self._time_metric)
        is_complete = is_number(score) and is_number(time) and math.isfinite(self._merged[self._time_metric])
        if self._scored_step == self._step or not is_complete:
            return row._replace(group=PARTIAL_GROUP)
        self._scored_step = self._step
        return row._replace(metrics={**self._merged, self._metric: self._finite(self._merged[self._metric])})

    def check_scored(self) -> None:
        """Raise if the trial validated and the searcher could use none of it, as after a misspelt name."""
        if self._step >= 0 and self._scored_step is None:
            raise errors.Error(self._describe_missing())

    def _finite(self, score: float) -> float:
        return self._worst if math.isnan(score) else max(-EXTREME_SCORE, min(score, EXTREME_SCORE))

    def _describe_missing(self) -> str:
        return (
            f"The searcher cannot rank this trial: it needs the numbers {self._metric!r} and "
            f"{self._time_metric!r}, and the validation of step {self._step} has {sorted(self._merged)}. "
            "Report both, or correct searcher.metric and searcher.time_metric."
        )
