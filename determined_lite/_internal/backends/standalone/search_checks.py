"""Checks that a trial's script fits its search: it reads the hparams, and reports what the searcher names.

The results go into the attempt's summary, so they are stored together with its outcome.
"""

import re
import sys
from typing import Any

from determined_lite._internal.backends.reads import hparams_so_far
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.search import hparam_uses, trial_runs
from determined_lite._internal.search.log.entries import Checks
from determined_lite._internal.search.plan import Plan
from determined_lite._internal.search.searchers.space import Space
from determined_lite._internal.search.trial import TrialSpec
from determined_lite._internal.util import values
from determined_lite.constants import VALIDATION

_HOW_TO_READ = "Take the values from ctx.hparams or info.trial.hparams."
_NAMES_SHOWN = 20
# Such an hparam only asks for several trials with the same values, so a script need not read it.
_REPEATS = re.compile("repeat|repetition|replica|dummy", re.IGNORECASE)


class TrialChecks:
    def __init__(self, spec: TrialSpec, plan: Plan, summary: dict[str, Any]) -> None:
        self._plan = plan
        self._summary = summary
        self._has_hparams = bool(spec.hparams)
        dimensions = Space(spec.config["hyperparameters"]).dimensions
        is_single = spec.config["searcher"]["name"] == "single"
        self._varied = [it.path for it in dimensions if it.low < it.high and not is_single]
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
        if not is_first or not self._has_hparams or self._unread() is None or hparams_so_far():
            return None
        effect = "The search fails if it never does" if self._varied else "They may have no effect"
        return f"The script reports metrics without having read its hparams. {effect}. {_HOW_TO_READ}"

    def finish(self, *, completed: bool, resumed: bool) -> None:
        """Fail the checks that a completed attempt has not passed."""
        if (problem := self._unread()) and completed and self._varied:
            self._record({"hparams": problem})
        if not completed or (resumed and not self._has_reported):
            return
        halves = self._plan.time_metric is not None
        # A grid of jobs that report nothing needs no score.
        needs_score = self._names or halves or self._plan.observes or (self._varied and self._has_reported)
        for kind, is_needed in (("metric", needs_score), ("time_metric", halves)):
            if is_needed and kind not in self._checks:
                self._record({kind: self.describe_missing(kind, "no validation report had such a number.")})

    def describe_missing(self, kind: str, problem: str) -> str:
        reported = ", ".join(map(repr, sorted(self._names)[:_NAMES_SHOWN])) or "no validation metric"
        name = getattr(self._plan, kind)
        return f"searcher.{kind} is {name!r}, but {problem} The script has reported {reported}."

    def _unread(self) -> str | None:
        """Pass the check of the hparams, or say what the script has not read so far."""
        if not (reads := hparams_so_far()):
            return f"The script never read its hparams, so the search would change nothing. {_HOW_TO_READ}"
        for path in self._varied:
            if not (
                hparam_uses.is_read(path, reads)
                or _REPEATS.search(path[-1])
                or hparam_uses.is_named_beside(sys.argv[0], path[-1])
            ):
                read = ", ".join(repr(".".join(read)) for read in reads[:_NAMES_SHOWN])
                return (
                    f"The file varies {'.'.join(path)!r}, but the script reads only {read}. Mend the script, "
                    "or correct the file and choose another name, as with --config name=NEW."
                )
        self.note_passed("hparams")
        return None

    def _record(self, results: Checks) -> None:
        # The heartbeat's thread reads the summary, so its values are replaced and never changed.
        self._checks = {**self._checks, **results}
        names = trial_runs.checked_names(self._plan)
        self._summary[trial_runs.SUMMARY_FIELD] = {"names": names, "checks": self._checks}
