"""What each field of the record may hold.

A checksum shows only that a document is as somebody wrote it. These tests run where it is read, so that
a wrong value is reported as damage to that file, and not met later as some other error.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

Test = Callable[[Any], bool]
Shape = Mapping[str, Test]

Row = TypeVar("Row", bound=NamedTuple)

_ABSENT = object()
_YEAR_9999 = 253_370_000_000


def check(document: Any, shape: Shape) -> None:
    """Raise `ValueError` unless each field that `shape` names passes its test."""
    for name, test in shape.items():
        value = document.get(name, _ABSENT)
        if not test(value):
            raise ValueError(f"it lacks {name!r}" if value is _ABSENT else f"its {name} is {value!r:.200}")


def row(kind: type[Row], fields: Any, shape: Shape) -> Row:
    """The named tuple that a JSON list stands for."""
    check(dict(zip(kind._fields, fields, strict=True)), shape)
    return kind._make(fields)


def _of(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def _one_of(*choices: str) -> Test:
    return lambda value: value in choices


def _or_none(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _optional(test: Test) -> Test:
    return lambda value: value is _ABSENT or test(value)


def _all_optional(**shape: Test) -> Shape:
    return {name: _optional(test) for name, test in shape.items()}


def _list_of(test: Test) -> Test:
    return lambda value: type(value) in (list, tuple) and all(map(test, value))


def _dict_of(test: Test) -> Test:
    return lambda value: type(value) is dict and all(map(test, value.values()))


def _having(shape: Shape) -> Test:
    fields = shape.items()
    return lambda value: type(value) is dict and all(test(value.get(name, _ABSENT)) for name, test in fields)


def _exactly(shape: Shape) -> Test:
    has_fields = _having(shape)
    return lambda value: has_fields(value) and value.keys() <= shape.keys()


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_time(value: Any) -> bool:
    """A moment, or a duration, in seconds."""
    return type(value) in (float, int) and 0 <= value < _YEAR_9999


def _number(value: Any) -> bool:
    return type(value) in (float, int)


def _text(value: Any) -> bool:
    return isinstance(value, str)


_flag, _mapping = _of(bool), _of(dict)
_kind = _one_of("files", "state")

_identity = _exactly(
    {
        "user": _text,
        "script": _text,
        "arguments": _list_of(_text),
        "array_task": _or_none(_text),
        "files": _dict_of(_text),
        **_all_optional(folder=_or_none(_text), call=is_count),
    }
)
_about = _having(
    _all_optional(
        hparams=_mapping,
        seed=_of(int),
        identity=_or_none(_identity),
        launch=_or_none(_identity),
        experiment=_or_none(_text),
        trial=_or_none(is_count),
        imported=_mapping,
        hooks=_having(_all_optional(epochs=_number)),
        links=_dict_of(_having({"url": _or_none(_text), "id": _or_none(_text)})),
        trackers=_dict_of(_mapping),
    )
)
_holder = _having(
    {
        "host": _text,
        "pid_space": _text,
        "pid": lambda pid: is_count(pid) and 0 < pid < 2**31,
        "process_start": _text,
        "job": _or_none(_text),
        "job_start": _text,
    }
)

_SUMMARY = _all_optional(
    steps_completed=is_count,
    training=_mapping,
    validation=_mapping,
    progress=lambda share: _number(share) and not (share < 0 or share > 1),  # NaN can be reported
    status=_text,
    save_seconds=_is_time,
    time=_is_time,
)
HEARTBEAT = {**_SUMMARY, "time": _is_time}
_end = _having(
    {
        **_SUMMARY,
        "outcome": _one_of("completed", "preempted", "cancelled", "failed"),
        "reason": _or_none(_text),
        "trained": _optional(_flag),
    }
)

_START: Shape = {"holder": _holder, "lease": lambda lease: _number(lease) and 0 < lease < math.inf}
POINT: Shape = {"uuid": _text, "attempt": is_count, "position": is_count, "step": _or_none(is_count)}
_COMMIT: Shape = {
    **POINT,
    "steps_completed": _or_none(is_count),
    "kind": _kind,
    "size": is_count,
    "validation": _dict_of(_number),
}
_IDS: Shape = {"uuids": _list_of(_text)}

_EVERY_ENTRY: Shape = {"type": _text, "time": _is_time}
_ENTRIES: Mapping[str, Shape] = {
    "attempt": {**_START, "base": _or_none(_text), "about": _about},
    "about": {"about": _about},
    "base": {"attempt": is_count, "base": _or_none(_text)},
    "stop": {"attempt": is_count},
    "end": {"attempt": is_count, "end": _end},
    "metadata": {"metadata": _mapping},
    "intent": {"attempt": is_count, "uuid": _text},
    "commit": _COMMIT,
    "abandon": _IDS,
    "score": {"uuid": _text, "validation": _COMMIT["validation"]},
    "damaged": {"uuid": _text},
    "trim": {"uuid": _text, "size": is_count},
    "pins": {"uuid": _text, "pins": _list_of(_text)},
    "delete": _IDS,
    "purged": _IDS,
    "remove": {"about": _about},
    "clearing": {"by": _or_none(_having(_START))},
}

_ABOUT_A_RUN: Shape = {"hparams": _mapping, "seed": _of(int)}

SNAPSHOT: Shape = {
    "about": _about,
    "metadata": _mapping,
    "attempts": _list_of(_of(list)),
    "checkpoints": _list_of(_of(list)),
    "intents": _dict_of(is_count),
    "abandoned": _list_of(_text),
    "deleting": _list_of(_text),
    "removals": is_count,
    "removing": _or_none(_about),
    "clearing": _or_none(_having(_START)),
}
ATTEMPT_IN_SNAPSHOT: Shape = {
    **_START,
    "number": is_count,
    "started": _is_time,
    "base": _or_none(_of(list)),
    "ended": _or_none(_is_time),
    "end": _or_none(_end),
    "stop_requested": _flag,
}
COMMIT_IN_SNAPSHOT: Shape = {
    **_COMMIT,
    "time": _is_time,
    "pins": _list_of(_text),
    "damaged": _flag,
    "partial": _flag,
}

MANIFEST: Shape = {
    "run": _or_none(_text),
    "kind": _kind,
    "metadata": _mapping,
    "stage": _one_of("writing", "written", "deleted"),
    "partial": _flag,
    "files": _list_of(
        lambda row: type(row) is list and _text(row[0]) and is_count(row[1]) and _or_none(_text)(row[2])
    ),
}

PROVENANCE: Shape = {
    **dict.fromkeys(["directory", "python", "determined_lite", "host", "system"], _text),
    "command": _list_of(_text),
    "packages": _dict_of(_text),
    "job": _dict_of(_text),
    "git": _or_none(
        _having({"commit": _or_none(_text), "branch": _or_none(_text), "dirty": _or_none(_flag)})
    ),
}

_batches = _list_of(_mapping)


def check_entry(entry: dict[str, Any]) -> None:
    check(entry, _EVERY_ENTRY)
    check(entry, _ENTRIES.get(entry["type"], {}))


def check_begun_run(about: dict[str, Any]) -> None:
    """What the first attempt must have said."""
    check(about, _ABOUT_A_RUN)


def is_metric_row(row: Any) -> bool:
    """Spelt out, because a history can have millions."""
    group, step, time, metrics, batches = row
    return (
        type(group) is str
        and type(step) is int
        and step >= 0
        and type(time) in (float, int)
        and 0 <= time < _YEAR_9999
        and type(metrics) is dict
        and (batches is None or _batches(batches))
    )
