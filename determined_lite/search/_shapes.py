"""What each field of an experiment's log may hold, so that a wrong value is reported as damage."""

from collections.abc import Mapping
from typing import Any

from determined_lite.record._shapes import (
    _EVERY_ENTRY,
    _START,
    Shape,
    Test,
    _dict_of,
    _exactly,
    _flag,
    _having,
    _holder,
    _list_of,
    _mapping,
    _one_of,
    _or_none,
    _text,
    check,
    is_count,
)

# How a trial can end. The search ends a `stopped` one, and a user a `cancelled` one.
OUTCOMES = ("completed", "stopped", "cancelled", "invalid", "failed")


def _number(value: Any) -> bool:
    """A writer checks its entries too, and scripts report subclasses of float."""
    return isinstance(value, int | float)


def _row_of(*tests: Test) -> Test:
    return lambda row: (
        isinstance(row, list | tuple)
        and len(row) == len(tests)
        and all(test(value) for test, value in zip(tests, row, strict=True))
    )


def _is_positive(value: Any) -> bool:
    return is_count(value) and value > 0


_maybe_number, _maybe_text, _point = _or_none(_number), _or_none(_text), _list_of(_number)
_outcome = _one_of(*OUTCOMES)
_worker = _having({"id": lambda text: _text(text) and text.isascii() and text.isalnum(), **_START})
_bracket = _row_of(_list_of(_is_positive), _is_positive, _is_positive)
_plan = _exactly(
    {
        "metric": _text,
        "smaller_is_better": _flag,
        "brackets": lambda brackets: _list_of(_bracket)(brackets) and bool(brackets),
        "divisor": lambda divisor: _number(divisor) and divisor > 1,
        "time_metric": _maybe_text,
        "unit": _maybe_text,
        "length": _or_none(is_count),
        "replacements": is_count,
        "observes": _flag,
    }
)
_about = _having({"name": _text, "seed": is_count, "warm_start": _maybe_text, "config": _mapping})
_result = _row_of(is_count, _point, _outcome, _maybe_number)
_leader = _row_of(is_count, _point, _outcome, _number)
_open_trial = _row_of(
    is_count, _point, is_count, _or_none(_worker), is_count, _maybe_number, _point, _maybe_number
)

_ENTRIES: Mapping[str, Shape] = {
    "plan": {"plan": _plan, "about": _about},
    "create": {"trial": is_count, "bracket": is_count, "point": _point, "worker": _worker},
    "claim": {"trial": is_count, "worker": _worker},
    "release": {"trial": is_count},
    "best": {"trial": is_count, "best": _maybe_number},
    "rung": {"trial": is_count, "value": _maybe_number, "best": _maybe_number, "stopped_at": _maybe_number},
    "warning": {"kind": _text, "text": _text},
    "end": {"trial": is_count, "outcome": _outcome},
    "finish": {"finish": _mapping},
    "stop": {"holders": _list_of(_holder)},
}

SNAPSHOT: Shape = {
    "plan": _plan,
    "about": lambda about: about == {} or _about(about),
    "created": is_count,
    "counted": _list_of(is_count),
    "ended": _exactly(dict.fromkeys(OUTCOMES, is_count)),
    "open": _list_of(_open_trial),
    "rungs": _list_of(_list_of(_text)),
    "best": _maybe_number,
    "leaders": _list_of(_leader),
    "recent": _list_of(_result),
    "warnings": _dict_of(_text),
    "finish": _or_none(_mapping),
    "stops": is_count,
    "stopped": _list_of(_holder),
}


def check_entry(entry: dict[str, Any]) -> None:
    check(entry, _EVERY_ENTRY)
    check(entry, _ENTRIES.get(entry["type"], {}))
