"""Verifying a resume: the steps that an attempt redoes should repeat the metrics that are already stored."""

import collections
import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import drift, history
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.log.run_state import AttemptEntry, Point
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.runs.hparams import differences
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.values import is_number
from determined_lite.constants import TRAINING

logger = logging.getLogger(__name__)

# Forgotten state shows soon, and these limits keep the check quick however much was redone.
_MOST_ROWS = 10_000
_MOST_VALUES = 100_000
_SPARE_ROWS = 100
_LONGEST_LIST = 16
_ROWS_AT_FIRST_CHECK = 100
_PROVENANCE_SECONDS = 2.0  # how long an attempt that has found a difference waits at its end

# The values by step, metric, and how often that metric had been reported at the step.
_Values = dict[tuple[int, str, int], float]


class MetricDifference(NamedTuple):
    """A metric whose value changed when its step was redone.

    Attributes:
        step: The step.
        metric: Its name. Outside the group "training", the group comes first: "validation/loss".
        earlier: The value before the interruption.
        later: The value after the resume.
    """

    step: int
    metric: str
    earlier: float
    later: float

    def __str__(self) -> str:
        return f"{self.metric} at step {self.step} is {self.later:.6g}, and was {self.earlier:.6g}"


class ResumeCheck(NamedTuple):
    """How the steps that an attempt redid compare with their first results.

    Attributes:
        matched: How many steps gave the same metrics, before any difference. It is 0 if none was redone.
        first_difference: The first metric that differs by more than rounding, or None.
    """

    matched: int = 0
    first_difference: MetricDifference | None = None


def check_resume(store: ObjectStore, run: str, attempts: Sequence[AttemptEntry], number: int) -> ResumeCheck:
    """Compare attempt `number` with the first attempt that reported anything after its checkpoint."""
    base = attempts[number - 1].base
    if base is None:  # A fresh start may draw other random numbers.
        return ResumeCheck()
    if base.attempt == number:  # A fork begins at its own copy, and redoes nothing.
        return ResumeCheck()
    repeats = (entry.number for entry in attempts[base.attempt : number - 1] if entry.base == base)
    for reference in (base.attempt, *repeats):
        if earlier := _values(_rows_after(store, run, reference, base)):
            later = _values(_as_far_as(earlier, _rows_after(store, run, number, base)))
            check = _compare(earlier, later, base.step or 0)
            # After a rewind the run may skip batches that it had trained on.
            was_rewound = any(entry.rewound_to for entry in attempts[reference - 1 : number - 1])
            if check.first_difference and (was_rewound or _settings_differ(store, run, reference, number)):
                return ResumeCheck(check.matched)
            return check
    return ResumeCheck()


def _rows_after(store: ObjectStore, run: str, attempt: int, base: Point) -> Iterator[MetricRow]:
    start = base.position if attempt == base.attempt else 0
    for row in itertools.islice(history.rows_from(store, run, attempt, start), _MOST_ROWS):
        if (base.step is None or row.steps_completed > base.step) and not history.is_profiler_row(row):
            yield row


def _as_far_as(earlier: _Values, rows: Iterable[MetricRow]) -> Iterator[MetricRow]:
    """Stop beyond the steps that were redone, with room for reports that arrive late."""
    last_step = max(step for step, _, _ in earlier)
    for count, row in enumerate(rows):
        if row.steps_completed > last_step and count > 2 * len(earlier) + _SPARE_ROWS:
            return
        yield row


def _values(rows: Iterable[MetricRow]) -> _Values:
    values: _Values = {}
    seen: collections.Counter[tuple[int, str]] = collections.Counter()
    for row in rows:
        for name, value in _numbers(row.metrics, "" if row.group == TRAINING else f"{row.group}/"):
            key = row.steps_completed, name
            values[(*key, seen[key])] = value
            seen[key] += 1
        if len(values) > _MOST_VALUES:
            break
    return values


def _numbers(metrics: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    """Text is left out, because it often holds a path, an id or a date."""
    for name, value in metrics.items():
        if isinstance(value, list) and len(value) <= _LONGEST_LIST:
            yield from _numbers({str(index): item for index, item in enumerate(value)}, f"{prefix}{name}.")
        elif isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}.")
        elif is_number(value) and (isinstance(value, float) or abs(value) < 2**63):
            yield prefix + name, value


def _compare(earlier: _Values, later: _Values, resumed_at: int) -> ResumeCheck:
    series = collections.defaultdict(list)
    for key, value in later.items():
        if key in earlier:
            series[key[1]].append(drift.Pair(key[0], earlier[key], value))
    repeatable = {name: pairs for name, pairs in series.items() if drift.is_repeatable(name)}
    steps = {pair.step for pairs in repeatable.values() for pair in pairs}
    if (found := drift.first_difference(repeatable, resumed_at)) is None:
        return ResumeCheck(len(steps))
    name, pair = found
    difference = MetricDifference(pair.step, name, pair.earlier, pair.later)
    return ResumeCheck(sum(step < pair.step for step in steps), difference)


def _settings_differ(store: ObjectStore, run: str, earlier: int, later: int) -> bool:
    """With other hparams or another number of ranks, other results are expected."""
    before, after = read_provenance(store, run, earlier), read_provenance(store, run, later)
    if before is None or after is None:
        return False
    ranks = {before.get("ranks"), after.get("ranks")} - {None}
    return len(ranks) > 1 or bool(differences(before.get("hparams", {}), after.get("hparams", {})))


class ResumeWatch:
    """Warns once if the live attempt's redone steps differ. The thread that stores metrics calls it."""

    def __init__(self, store: ObjectStore, run: str) -> None:
        self._store = store
        self._run = run
        self._is_done = False
        self._next_position = _ROWS_AT_FIRST_CHECK
        self._last_redone: int | None = None

    def poll(self, attempts: Sequence[AttemptEntry], position: int, step: int | None, *, ended: bool) -> None:
        """The last of `attempts` is the live one, which has stored `position` rows and reached `step`."""
        if self._is_done or step is None or attempts[-1].base is None:
            return
        with contextlib.suppress(errors.Error):  # Training must not depend on earlier metrics.
            if self._last_redone is None:
                rows = history.last_rows(self._store, self._run, len(attempts) - 1)
                self._last_redone = max((row.steps_completed for row in rows), default=0)
            if self._last_redone <= (attempts[-1].base.step or 0):
                self._is_done = True
                return
            is_last = ended or step > self._last_redone
            is_due = is_last or position >= self._next_position
            if is_due and (ended or self._has_provenance(len(attempts), patience=0)):
                self._is_done, self._next_position = is_last or position >= _MOST_ROWS, 10 * position
                self._warn_of_difference(attempts)

    def _has_provenance(self, attempt: int, patience: float) -> bool:
        """It says whether the settings have changed. Another thread stores it, after waiting for git."""
        deadline = time.monotonic() + patience
        while read_provenance(self._store, self._run, attempt) is None:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def _warn_of_difference(self, attempts: Sequence[AttemptEntry]) -> None:
        def find() -> MetricDifference | None:
            return check_resume(self._store, self._run, attempts, len(attempts)).first_difference

        if find() and self._has_provenance(len(attempts), _PROVENANCE_SECONDS) and (difference := find()):
            self._is_done = True
            logger.warning(
                "Run %r does not repeat the steps that it is redoing: %s. Unless you changed the code or "
                "the data, the script has state that it does not save. `det-lite check-resume` helps to "
                "find it.",
                self._run,
                difference,
            )
