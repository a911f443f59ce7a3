"""Pairing validation metrics with the checkpoints of their step, in whichever order the two arrive."""

import collections
import itertools

from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.util import values

# How far a validation may be from the checkpoint of its step, counted in validations or checkpoints.
_PAIRING_WINDOW = 256


class Scores:
    def __init__(self, attempt: AttemptLog) -> None:
        self._attempt = attempt
        self._validations: dict[int, dict[str, float]] = {}
        self._unlogged: collections.deque[int] = collections.deque(maxlen=_PAIRING_WINDOW)

    def add(self, row: MetricRow) -> None:
        """Remember a validation without waiting for storage."""
        step = row.steps_completed
        numbers = {name: value for name, value in row.metrics.items() if values.is_number(value)}
        self._validations[step] = {**self._validations.get(step, {}), **numbers}
        if len(self._validations) > _PAIRING_WINDOW:
            del self._validations[next(iter(self._validations))]
        self._unlogged.append(step)

    def at(self, step: int | None) -> dict[str, float]:
        return {} if step is None else self._validations.get(step, {})

    def names(self) -> list[str]:
        return sorted({name for numbers in list(self._validations.values()) for name in numbers})

    def log_late_ones(self) -> None:
        """Log the scores of checkpoints that were committed before their validation."""
        with self._attempt.log.lock:
            while self._unlogged:
                step = self._unlogged.popleft()
                try:
                    for uuid in self._checkpoints_at(step):
                        self._attempt.score(uuid, self.at(step))
                except BaseException:
                    self._unlogged.append(step)
                    raise

    def _checkpoints_at(self, step: int) -> list[str]:
        # An attempt that was rolled back can have a checkpoint of this step too, with other weights.
        base = self._attempt.entry.base
        attempts = {self._attempt.number, *([base.attempt] if base and base.step == step else [])}
        recent = itertools.islice(reversed(self._attempt.log.state.checkpoints.values()), _PAIRING_WINDOW)
        return [commit.uuid for commit in recent if commit.step == step and commit.attempt in attempts]
