"""What each field of an experiment's log may hold, so that a wrong value is reported as damage."""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.record.log.checks import (
    Shape,
    all_optional,
    check,
    dict_of,
    exactly,
    having,
    is_count,
    is_flag,
    is_mapping,
    is_text,
    list_of,
    one_of,
    or_none,
    row_of,
)
from determined_lite._internal.record.log.shapes import EVERY_ENTRY, HOLD, is_holder

# How a trial can end. The search ends a `stopped` one, and a user a `cancelled` one.
OUTCOMES = ("completed", "stopped", "cancelled", "invalid", "failed")


def _number(value: Any) -> bool:
    """Subclasses of float pass, because scripts report them and entries are checked before writing."""
    return isinstance(value, int | float)


def _is_positive(value: Any) -> bool:
    return is_count(value) and value > 0


_maybe_number, _maybe_text, _point = or_none(_number), or_none(is_text), list_of(_number)
_outcome = one_of(*OUTCOMES)
_worker = having({"id": lambda text: is_text(text) and text.isascii() and text.isalnum(), **HOLD})
_bracket = row_of(list_of(_is_positive), _is_positive, _is_positive)
_plan = exactly(
    {
        "metric": is_text,
        "smaller_is_better": is_flag,
        "brackets": lambda brackets: list_of(_bracket)(brackets) and bool(brackets),
        "divisor": lambda divisor: _number(divisor) and divisor > 1,
        "time_metric": _maybe_text,
        "unit": _maybe_text,
        "length": or_none(is_count),
        "replacements": is_count,
        "observes": is_flag,
    }
)
_about = having({"name": is_text, "seed": is_count, "warm_start": _maybe_text, "config": is_mapping})
_result = row_of(is_count, _point, _outcome, _maybe_number)
_leader = row_of(is_count, _point, _outcome, _number)
_open_trial = row_of(
    is_count, _point, is_count, or_none(_worker), is_count, _maybe_number, _point, _maybe_number
)
_checks = dict_of(_maybe_text)

_ENTRIES: Mapping[str, Shape] = {
    "plan": {"plan": _plan, "about": _about},
    "create": {"trial": is_count, "bracket": is_count, "point": _point, "worker": _worker},
    "claim": {"trial": is_count, "worker": _worker},
    "release": {"trial": is_count},
    "best": {"trial": is_count, "best": _maybe_number},
    "rung": {"trial": is_count, "value": _maybe_number, "best": _maybe_number, "stopped_at": _maybe_number},
    "warning": {"kind": is_text, "text": is_text},
    "end": {"trial": is_count, "outcome": _outcome, **all_optional(checks=_checks, error=_maybe_text)},
    "finish": {"finish": is_mapping},
    "stop": {"holders": list_of(is_holder)},
}

SNAPSHOT: Shape = {
    "plan": _plan,
    "about": lambda about: about == {} or _about(about),
    "created": is_count,
    "counted": list_of(is_count),
    "ended": exactly(dict.fromkeys(OUTCOMES, is_count)),
    "open": list_of(_open_trial),
    "rungs": list_of(list_of(is_text)),
    "best": _maybe_number,
    "leaders": list_of(_leader),
    "recent": list_of(_result),
    "warnings": dict_of(is_text),
    "finish": or_none(is_mapping),
    "stops": is_count,
    "stopped": list_of(is_holder),
    **all_optional(skipped=is_count, checks=_checks, errors=list_of(row_of(_open_trial, _outcome, is_text))),
}


def check_entry(entry: dict[str, Any]) -> None:
    check(entry, EVERY_ENTRY)
    check(entry, _ENTRIES.get(entry["type"], {}))
