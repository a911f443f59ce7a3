"""A run's checkpoints, lineage and provenance, as plain data."""

import logging
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import names, resume_point
from determined_lite._internal.media import files, items
from determined_lite._internal.query import annotations
from determined_lite._internal.query.lineage import fork_point, is_fork_of
from determined_lite._internal.query.media import of_run
from determined_lite._internal.query.overview import bytes_stored
from determined_lite._internal.query.watching.watcher import Watched
from determined_lite._internal.record.log.run_state import MODEL_PIN, Commit, RunState
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_MOST_CHECKPOINT_MARKS = 300


class Mark(NamedTuple):
    """An event, at its place on a run's curves."""

    kind: str
    step: int
    time: float  # in seconds since the run began
    label: str


def details(log: RunLog, others: Sequence[Watched]) -> dict[str, Any]:
    """The run's parent and its forks are looked for among `others`."""
    state, parent = log.state, fork_point(log.state)
    forks = [
        {"run": other.log.name, "step": point.steps_completed}
        for other in others
        if is_fork_of(other.log.state, log) and (point := fork_point(other.log.state))
    ]
    return {
        "url": names.url(log.store, log.name),
        "stop_requested": state.attempts[-1].stop_requested,
        "marks": _marks(state, {other.log.name: other for other in others}, forks),
        "parent": parent
        and {
            "run": parent.run,
            "step": parent.steps_completed,
            "is_here": any(is_fork_of(state, other.log) for other in others),
        },
        "forks": forks,
        "metadata": secrets.mask_report(state.metadata),
        "links": {title: link["url"] or link["id"] for title, link in state.about.get("links", {}).items()},
        "seed": state.about["seed"],
        "provenance": _provenance(log),
    }


def _marks(state: RunState, runs: dict[str, Watched], forks: list[dict[str, Any]]) -> list[Mark]:
    began, marks = state.attempts[0].started, []

    def add(kind: str, step: int | None, time: float, label: str) -> None:
        marks.append(Mark(kind, step or 0, time - began, label.replace("STEP", f"step {step or 0:,}", 1)))

    commits = state.current_checkpoints
    for commit in commits[:: -1 - len(commits) // _MOST_CHECKPOINT_MARKS]:
        add("checkpoint", commit.step, commit.time, "Checkpoint at STEP")
    for before, attempt in zip(state.attempts, state.attempts[1:], strict=False):
        label = f"Resumed at STEP after attempt {before.number} ({before.outcome or 'lost'})"
        add("restart", attempt.base.step if attempt.base else 0, attempt.started, label)
    for rewind in state.rewinds:
        add(
            "rewind", rewind.step, rewind.time, "Rewound to STEP" + f": {rewind.reason}" * bool(rewind.reason)
        )
    if parent := fork_point(state):
        add("fork", parent.steps_completed, began, f"Forked at STEP from {parent.run}")
    for fork in forks:
        times = (commit.time for commit in commits if commit.step == fork["step"])
        time = next(times, runs[fork["run"]].overview.started)
        add("fork", fork["step"], time, f"Forked at STEP to {fork['run']}")
    return marks


def _provenance(log: RunLog) -> dict[str, Any] | None:
    try:
        found = read_provenance(log.store, log.name, len(log.state.attempts))
    except errors.RecordCorrupt as error:
        logger.warning("%s", error)
        return None
    if found is None:
        return None
    found.pop("hparams", None)
    return {**found, "command": shlex.join(secrets.mask_arguments(found["command"]))}


def checkpoints(log: RunLog) -> dict[str, Any]:
    """The `items` are oldest first, with those that a rewind has set aside."""
    resumed = resume_point.expected_id(log.state)

    def describe(commit: Commit) -> dict[str, Any]:
        url = names.url(log.store, commit.uuid)
        commands = {"download": shlex.join(["det-lite", "checkpoints", "download", url, "checkpoint"])}
        if commit.kind == "state":
            commands = {"load": f'determined_lite.load("{url}", {{"model": model}})', **commands}
        faults = {"damaged": commit.damaged, "partly deleted": commit.partial, "unhealthy": commit.unhealthy}
        return {
            **{name: getattr(commit, name) for name in ("uuid", "step", "attempt", "time", "size")},
            "scores": commit.validation,
            "pins": [pin for pin in commit.pins if not pin.startswith(MODEL_PIN)],
            "model_versions": commit.model_versions,
            "is_pinned_by_hand": any(map(annotations.is_by_hand, commit.pins)),
            "is_resume_point": commit.uuid == resumed,
            "set_aside": commit.set_aside,
            "fault": next((name for name, applies in faults.items() if applies), None),
            "commands": commands,
        }

    return {
        "items": [*map(describe, log.state.checkpoints.values())],
        "size": bytes_stored(log.store, log.state),
    }


def media(log: RunLog) -> list[dict[str, Any]]:
    """In the order of steps and names, each with the `file` that `media_file()` takes."""
    return [
        {"name": it.name, "step": it.steps_completed, "kind": it.kind, "file": it._source[2]}
        for it in of_run(log, None)
    ]


def media_file(log: RunLog, file: str) -> bytes | dict[str, Any]:
    """The bytes of a PNG file, or the document of a text, a table or a histogram."""
    if (kind := items.kind_of(file)) is None:
        raise ValueError(f"{file!r} is not the name of a media file.")
    data = files.read(log.store, log.name, file)
    return data if kind == items.IMAGE else items.document(data)
