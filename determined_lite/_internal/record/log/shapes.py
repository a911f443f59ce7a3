"""What each field of a run's record may hold."""

import math
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.record.log.checks import (
    YEAR_9999,
    Shape,
    all_optional,
    check,
    dict_of,
    exactly,
    having,
    is_count,
    is_flag,
    is_mapping,
    is_number,
    is_text,
    is_time,
    list_of,
    of,
    one_of,
    optional,
    or_none,
    row_of,
)

_kind = one_of("files", "state")
_range = row_of(is_count, is_count)

_identity = exactly(
    {
        "user": is_text,
        "script": is_text,
        "arguments": list_of(is_text),
        "array_task": or_none(is_text),
        "files": dict_of(is_text),
        **all_optional(folder=or_none(is_text), call=is_count),
    }
)
_sweep = having({"id": is_text, **all_optional(job=or_none(is_count), jobs=or_none(is_count))})
_keep = exactly(
    {
        "latest": or_none(is_count),
        "best": is_count,
        "metric": or_none(is_text),
        "smaller_is_better": is_flag,
        "every": or_none(is_count),
    }
)
_fork = having(
    {
        **dict.fromkeys(["name", "storage", "run", "uuid"], is_text),
        "step": or_none(is_count),
        "hparams": is_mapping,
        "attempt": is_count,
        "copies": or_none(dict_of(is_text)),
        "rows": is_count,
    }
)
_continued = having(
    {
        "max_length": or_none(row_of(or_none(is_text), is_count)),
        "stop_at": or_none(row_of(is_text, is_count)),
        "experiment": or_none(is_text),
    }
)
is_holder = having(
    {
        "host": is_text,
        "pid_space": is_text,
        "pid": lambda pid: is_count(pid) and 0 < pid < 2**31,
        "process_start": is_text,
        "job": or_none(is_text),
        "job_start": is_text,
    }
)
HOLD: Shape = {"holder": is_holder, "lease": lambda lease: is_number(lease) and 0 < lease < math.inf}
_about = having(
    all_optional(
        hparams=is_mapping,
        seed=of(int),
        identity=or_none(_identity),
        launch=or_none(_identity),
        sweep=_sweep,
        experiment=or_none(is_text),
        trial=or_none(is_count),
        imported=is_mapping,
        hooks=having(all_optional(epochs=is_number)),
        links=dict_of(having({"url": or_none(is_text), "id": or_none(is_text)})),
        trackers=dict_of(is_mapping),
        trainer=dict_of(is_mapping),
        skips=dict_of(list_of(_range)),
        lost=list_of(is_text),
        unstored_metrics=or_none(dict_of(dict_of(is_text))),
        unstored_events=or_none(dict_of(is_count)),
        score_lag=dict_of(is_count),
        keep=or_none(_keep),
        fork=_fork,
        continued=_continued,
        objective=or_none(row_of(is_text, is_flag)),
        tags=list_of(is_text),
        note=or_none(is_text),
        display_name=or_none(is_text),
        evaluators=dict_of(having({**HOLD, "name": is_text, "reading": or_none(is_text)})),
        last_keep=having({"attempt": is_count, "keep": _keep}),
    )
)

_SUMMARY = all_optional(
    steps_completed=is_count,
    training=is_mapping,
    validation=is_mapping,
    progress=lambda share: is_number(share) and not (share < 0 or share > 1),  # NaN can be reported
    status=is_text,
    save_seconds=is_time,
    stopped_early=is_flag,
    reads=list_of(is_text),
    search=having({"names": list_of(or_none(is_text)), "checks": dict_of(or_none(is_text))}),
    time=is_time,
)
HEARTBEAT = {**_SUMMARY, "time": is_time}
_end = having(
    {
        **_SUMMARY,
        "outcome": one_of("completed", "preempted", "cancelled", "failed"),
        "reason": or_none(is_text),
        "trained": optional(is_flag),
    }
)

POINT: Shape = {"uuid": is_text, "attempt": is_count, "position": is_count, "step": or_none(is_count)}
_COMMIT: Shape = {
    **POINT,
    "steps_completed": or_none(is_count),
    "kind": _kind,
    "size": is_count,
    "validation": dict_of(is_number),
    **all_optional(unhealthy=or_none(is_text), suspect=is_flag, good_step=or_none(is_count)),
}
_REWIND: Shape = {
    "uuid": or_none(is_text),
    "reason": or_none(is_text),
    "divergence": optional(
        or_none(
            having({"reached": is_count, "tries": is_count, "gave_up": is_flag, "skips": dict_of(_range)})
        )
    ),
}
_EVALUATION: Shape = {"evaluator": is_text, "metrics": dict_of(is_number)}
_IDS: Shape = {"uuids": list_of(is_text)}

EVERY_ENTRY: Shape = {"type": is_text, "time": is_time}
_ENTRIES: Mapping[str, Shape] = {
    "attempt": {**HOLD, "base": or_none(is_text), "about": _about},
    "about": {"about": _about},
    "base": {"attempt": is_count, "base": or_none(is_text)},
    "stop": {"attempt": is_count},
    "end": {"attempt": is_count, "end": _end},
    "metadata": {"metadata": is_mapping},
    "intent": {"attempt": is_count, "uuid": is_text},
    "commit": _COMMIT,
    "abandon": _IDS,
    "score": {"uuid": is_text, "validation": _COMMIT["validation"], **all_optional(**_EVALUATION)},
    "damaged": {"uuid": is_text},
    "trim": {"uuid": is_text, "size": is_count},
    "pins": {"uuid": is_text, "pins": list_of(is_text)},
    "delete": _IDS,
    "purged": _IDS,
    "rewind": _REWIND,
    "remove": {"about": _about},
    "clearing": {"by": or_none(having(HOLD))},
    "removed": {},
}

_ABOUT_A_RUN: Shape = {"hparams": is_mapping, "seed": of(int)}

SNAPSHOT: Shape = {
    "about": _about,
    "metadata": is_mapping,
    "attempts": list_of(of(list)),
    "checkpoints": list_of(of(list)),
    "intents": dict_of(is_count),
    "abandoned": list_of(is_text),
    "deleting": list_of(is_text),
    "removals": is_count,
    "removing": or_none(_about),
    "clearing": or_none(having(HOLD)),
    "rewinds": optional(list_of(of(list))),
    "evaluations": optional(list_of(of(list))),
}
EVALUATION_IN_SNAPSHOT: Shape = {**POINT, "time": is_time, **_EVALUATION}
REWIND_IN_SNAPSHOT: Shape = {
    "time": is_time,
    "after_attempt": is_count,
    "step": or_none(is_count),
    **_REWIND,
}
ATTEMPT_IN_SNAPSHOT: Shape = {
    **HOLD,
    "number": is_count,
    "started": is_time,
    "base": or_none(of(list)),
    "ended": or_none(is_time),
    "end": or_none(_end),
    "stop_requested": is_flag,
    "rewound_to": optional(or_none(of(list))),
}
COMMIT_IN_SNAPSHOT: Shape = {
    **_COMMIT,
    "time": is_time,
    "pins": list_of(is_text),
    "damaged": is_flag,
    "partial": is_flag,
    "set_aside": optional(is_flag),
}

RUN_SUMMARY: Shape = {
    "name": is_text,
    "length": is_count,
    "started": is_time,
    "holder": or_none(is_holder),
    "completed": is_flag,
    "may_resume": is_flag,
    "sweep": or_none(_sweep),
    "files": or_none(dict_of(is_text)),
    "hparams": or_none(is_mapping),
}

MANIFEST: Shape = {
    "run": or_none(is_text),
    "kind": _kind,
    "metadata": is_mapping,
    "stage": one_of("writing", "written", "deleted"),
    "partial": is_flag,
    "files": list_of(
        lambda row: type(row) is list and is_text(row[0]) and is_count(row[1]) and or_none(is_text)(row[2])
    ),
}

PROVENANCE: Shape = {
    **dict.fromkeys(["directory", "python", "determined_lite", "host", "system"], is_text),
    "command": list_of(is_text),
    **all_optional(
        hparams=is_mapping, executable=is_text, start_directory=is_text, ranks=is_count, spawned=is_flag
    ),
    "packages": dict_of(is_text),
    "job": dict_of(is_text),
    "git": or_none(
        having({"commit": or_none(is_text), "branch": or_none(is_text), "dirty": or_none(is_flag)})
    ),
}

_batches = list_of(is_mapping)


def check_entry(entry: dict[str, Any]) -> None:
    check(entry, EVERY_ENTRY)
    if entry["type"] not in _ENTRIES:
        raise ValueError(f"its type is {entry['type']!r}")
    check(entry, _ENTRIES[entry["type"]])


def check_begun_run(about: dict[str, Any]) -> None:
    """Check the fields that a run's first attempt must record."""
    check(about, _ABOUT_A_RUN)


def is_metric_row(row: Any) -> bool:
    """Check a row inline for speed, because a history can have millions of rows."""
    group, step, time, metrics, batches = row
    return (
        type(group) is str
        and type(step) is int
        and 0 <= step < 2**63
        and type(time) in (float, int)
        and 0 <= time < YEAR_9999
        and type(metrics) is dict
        and (batches is None or _batches(batches))
    )
