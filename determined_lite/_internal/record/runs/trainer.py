"""The settings of a framework's trainer. They are only for comparing runs, and never decide anything."""

from typing import Any

from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util import secrets

# It maps the number of each attempt that changed the settings to all of them.
_FIELD = "trainer"


def record(log: RunLog, attempt: int, settings: dict[str, Any]) -> None:
    masked = secrets.mask(settings)
    if masked != recorded(log.state, attempt):
        log.update_about(lambda about: {_FIELD: {**about.get(_FIELD, {}), str(attempt): masked}})


def recorded(state: RunState, attempt: int) -> dict[str, Any]:
    """The settings that were in effect in this attempt, by dotted name."""
    changes = state.about.get(_FIELD, {})
    numbers = [int(number) for number in changes if number.isdecimal() and int(number) <= attempt]
    return dict(changes.get(str(max(numbers, default=0)), {}))
