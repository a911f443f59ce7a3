"""Checks that a trial's script fits its search: it reads the hparams, and reports what the searcher names.

The results go into the attempt's summary, so they are stored together with its outcome.
"""

import contextlib
import pathlib
from typing import Any

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.search import trial_runs
from determined_lite._internal.search.plan import Plan
from determined_lite._internal.search.space import Space
from determined_lite._internal.search.state import Checks
from determined_lite._internal.search.trial import TrialSpec
from determined_lite._internal.util import values
from determined_lite.constants import VALIDATION

_HOW_TO_READ = "Take the values from ctx.hparams or info.trial.hparams."
_NAMES_SHOWN = 20


class HparamsReads:
    """Notes reads in a file, because any rank may be the reader, and so may a script that starts another."""

    _has_noted = False

    @classmethod
    def note(cls) -> None:
        if not cls._has_noted and (marker := cls._marker()):
            cls._has_noted = True
            with contextlib.suppress(OSError):
                marker.touch()

    @classmethod
    def any(cls) -> bool:
        return cls._has_noted or bool((marker := cls._marker()) and marker.exists())

    @staticmethod
    def _marker() -> pathlib.Path | None:
        config = LaunchConfig.received()
        return pathlib.Path(config.folder, "hparams-read") if config else None


class TrialChecks:
    def __init__(self, spec: TrialSpec, plan: Plan, summary: dict[str, Any]) -> None:
        self._plan = plan
        self._summary = summary
        self._has_hparams = bool(spec.hparams)
        self._varies = spec.config["searcher"]["name"] != "single" and any(
            dimension.low < dimension.high for dimension in Space(spec.config["hyperparameters"]).dimensions
        )
        self._checks: Checks = {}
        self._names: set[str] = set()
        self._has_reported = False
        self._record({})

    def note_passed(self, kind: str) -> None:
        if kind not in self._checks:
            self._record({kind: None})

    def note_report(self, row: MetricRow | None) -> str | None:
        """Note a report or a completed operation. At the first, return a warning if hparams are unread."""
        if row and row.group == VALIDATION:
            self._names.update(
                [name for name, it in row.metrics.items() if values.is_number(it)] or row.metrics
            )
        is_first, self._has_reported = not self._has_reported, True
        if not is_first or not self._has_hparams or self._check_hparams():
            return None
        effect = "The search fails if it never does" if self._varies else "They may have no effect"
        return f"The script reports metrics without having read its hparams. {effect}. {_HOW_TO_READ}"

    def finish(self, *, completed: bool, resumed: bool) -> None:
        """Fail the checks that a completed attempt has not passed."""
        if not self._check_hparams() and completed and self._varies:
            cause = "The script never read its hparams, so the search would change nothing."
            self._record({"hparams": f"{cause} {_HOW_TO_READ}"})
        if not completed or (resumed and not self._has_reported):
            return
        halves = self._plan.time_metric is not None
        # A grid of jobs that report nothing needs no score.
        needs_score = self._names or halves or self._plan.observes or (self._varies and self._has_reported)
        for kind, is_needed in (("metric", needs_score), ("time_metric", halves)):
            if is_needed and kind not in self._checks:
                self._record({kind: self.describe_missing(kind, "no validation report had such a number.")})

    def describe_missing(self, kind: str, problem: str) -> str:
        reported = ", ".join(map(repr, sorted(self._names)[:_NAMES_SHOWN])) or "no validation metric"
        name = getattr(self._plan, kind)
        return f"searcher.{kind} is {name!r}, but {problem} The script has reported {reported}."

    def _check_hparams(self) -> bool:
        if were_read := HparamsReads.any():
            self.note_passed("hparams")
        return were_read

    def _record(self, results: Checks) -> None:
        # The heartbeat's thread reads the summary, so its values are replaced and never changed.
        self._checks = {**self._checks, **results}
        names = trial_runs.checked_names(self._plan)
        self._summary[trial_runs.SUMMARY_FIELD] = {"names": names, "checks": self._checks}
