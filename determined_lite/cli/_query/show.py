"""`det-lite show`."""

import dataclasses
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Catalog, Located
from determined_lite._internal.checkpoint.names import find_run, is_label, locate, split_url, url
from determined_lite._internal.query.lineage import Rewind, ancestors
from determined_lite._internal.query.overview import (
    AttemptSummary,
    Overview,
    bytes_stored,
    overview,
    timeline,
)
from determined_lite._internal.query.runs import Run
from determined_lite._internal.ranks.waits import name_ranks
from determined_lite._internal.record import layout
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.evaluators import EvaluatorWatch
from determined_lite._internal.record.hangs import Hang, alike_stacks, read_hangs
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.manifest import is_uuid
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.redone import ResumeCheck, check_resume
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.record.runs.hparams import shortened
from determined_lite._internal.search import management
from determined_lite._internal.search.names import folder_name
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import secrets
from determined_lite.cli import _naming, _options, _text
from determined_lite.cli._query import runs
from determined_lite.cli._query.checkpoint import show_checkpoint
from determined_lite.cli._query.experiment import show_experiment

logger = logging.getLogger(__name__)

_NO_OUTCOME = "it recorded no outcome"
_LONGEST_VALUE = 400
_MOST_UNHEALTHY = 3
_START_OF_ID = re.compile(r"[0-9a-f-]{4,}")

Pairs = Sequence[tuple[str, object]]


def show(run: _naming.Run, storage: _options.Storage = None, as_json: _options.Json = False) -> None:
    """Describe a run with its hparams, provenance and attempts, a checkpoint, or a search with its winner."""
    store, typed = split_url(open_store(storage), run)
    if _is_experiment(store, typed):
        show_experiment(store, typed, as_json=as_json)
        return
    if not lookup.is_name(typed) and management.nearest(store, typed):
        raise management.unknown(store, typed)  # Only an experiment can have such a name.
    try:
        name, log = find_run(store, typed)
    except errors.RunNotFound:
        if checkpoint := _checkpoint(store, typed):
            show_checkpoint(checkpoint, as_json=as_json)
            return
        if management.nearest(store, typed) and "-trial-" not in typed:
            raise errors.RunNotFound(
                f"There is no run {typed!r}. {management.unknown(store, typed)}"
            ) from None
        raise
    store, rewinds, parents = log.store, Run(name, log).rewinds, ancestors(log)
    summary, attempts, state = overview(name, log), timeline(name, log), log.state
    provenances = lookup.for_each(store, lambda attempt: _provenance(store, name, attempt.number), attempts)
    checks = lookup.for_each(store, lambda attempt: _resume_check(store, name, state, attempt), attempts)
    hangs = lookup.for_each(store, lambda attempt: _hangs(store, name, attempt.number), attempts)
    hparams, evaluators = summary.hparams, EvaluatorWatch(log).live()
    if as_json:
        described = [
            {
                **attempt._asdict(),
                "started": _text.iso_time(attempt.started),
                "provenance": provenance,
                "hangs": [
                    {**dataclasses.asdict(hang), "time": _text.iso_time(hang.time.timestamp())}
                    for hang in found
                ],
                "resume_check": {
                    "matched": check.matched,
                    "first_difference": check.first_difference and check.first_difference._asdict(),
                },
            }
            for attempt, provenance, check, found in zip(attempts, provenances, checks, hangs, strict=True)
        ]
        _text.write_json(
            {
                **runs.described(summary),
                "storage": store.url,
                "url": url(store, name),
                "forked_from": [dataclasses.asdict(parent) for parent in parents],
                "rewinds": [
                    {**dataclasses.asdict(it), "time": _text.iso_time(it.time.timestamp())} for it in rewinds
                ],
                "hparams": hparams,
                "metadata": secrets.mask_report(state.metadata),
                "evaluators": [evaluator._asdict() for evaluator in evaluators],
                "links": state.about.get("links", {}),
                "unhealthy_checkpoints": [
                    {"uuid": commit.uuid, "steps_completed": commit.step, "cause": commit.unhealthy}
                    for commit in state.checkpoints.values()
                    if commit.unhealthy
                ],
                "skipped_batches": state.about.get("skips", {}),
                "steps_redone": sum(attempt.steps_redone for attempt in attempts),
                "save_seconds": sum(attempt.save_seconds or 0 for attempt in attempts),
                "attempts": described,
            }
        )
        return
    links = state.about.get("links", {})
    lines = _text.table((), _present(_headline(store, summary, state, attempts)))
    if summary.note:
        lines += ["", "Note", *(f"  {line}" for line in _text.plain_lines(summary.note).splitlines())]
    lines += _section(
        "Evaluators", [(it.name, it.reading and f"at checkpoint {it.reading}") for it in evaluators]
    )
    lines += _section("Forked from", [(f"{it.run}@{it.steps_completed}", it.url) for it in parents])
    lines += _section("Rewinds", [_rewind(rewind) for rewind in rewinds])
    lines += _section("Hparams", list(_flattened(hparams)))
    lines += _section("Trainer", list(_flattened(summary.trainer)))
    lines += _section("Metadata", list(_flattened(secrets.mask_report(state.metadata))))
    lines += _section("Links", [(title, link["url"] or link["id"]) for title, link in links.items()])
    if known := [
        (attempt.number, found) for attempt, found in zip(attempts, provenances, strict=True) if found
    ]:
        lines += _section(f"Provenance of attempt {known[-1][0]}", _present(_origin(known[-1][1])))
    lines += _section("Divergence", _divergence(state))
    verdicts = [(f"Attempt {number}", _verdict(check)) for number, check in enumerate(checks, 1)]
    lines += _section("Resume checks", _present(verdicts))
    lines += _describe_hangs([(number, hang) for number, found in enumerate(hangs, 1) for hang in found])
    _text.write([*lines, "", "Attempts", *(f"  {line}" for line in _attempts(attempts))])


def _checkpoint(store: ObjectStore, typed: str) -> Located | None:
    """None for what is more likely a misspelt run."""
    if not is_label(typed) and not _START_OF_ID.fullmatch(typed):
        return None
    try:
        return locate(Catalog(store), typed, prefer="state", whole=False)
    except errors.CheckpointNotFound:
        if is_label(typed) or is_uuid(typed):
            raise
        return None


def _is_experiment(store: ObjectStore, typed: str) -> bool:
    """A run with exactly this name comes first."""
    if folder_name(typed) not in store.list_names(layout.EXPERIMENTS):
        return False
    is_run = lookup.is_name(typed) and read_log(store, typed).state.attempts
    return not is_run and management.StoredExperiment(store, typed).exists


def _resume_check(store: ObjectStore, run: str, state: RunState, attempt: AttemptSummary) -> ResumeCheck:
    try:
        return check_resume(store, run, state.attempts, attempt.number)
    except errors.RecordCorrupt as error:
        logger.warning("%s", error)
        return ResumeCheck()


def _hangs(store: ObjectStore, run: str, attempt: int) -> list[Hang]:
    try:
        return read_hangs(store, run, attempt)
    except errors.RecordCorrupt as error:
        logger.warning("%s", error)
        return []


def _describe_hangs(hangs: Sequence[tuple[int, Hang]]) -> list[str]:
    """List them all, with the stacks of the last. Ranks with the same stacks share one entry."""
    if not hangs:
        return []
    rows = [
        (f"Attempt {number}", f"{_text.local_time(hang.time.timestamp())}: {hang.summary}")
        for number, hang in hangs
    ]
    lines, last = _section("Hangs", rows), hangs[-1][1]
    for ranks, _, stacks in alike_stacks(last):
        lines += ["", f"Stacks of {name_ranks(ranks)} in the last hang"]
        lines += [f"  {line}".rstrip() for line in _text.plain_lines(stacks).splitlines()]
    return lines


def _rewind(rewind: Rewind) -> tuple[str, str]:
    what = f"{_text.local_time(rewind.time.timestamp())}: to step {rewind.steps_completed}"
    return f"After attempt {rewind.after_attempt}", what + (f", {rewind.reason}" if rewind.reason else "")


def _verdict(check: ResumeCheck) -> str | None:
    matched = f"{_text.counted(check.matched, 'redone step')} matched"
    if check.first_difference:
        return f"differs: {check.first_difference} ({matched} before that)"
    return matched if check.matched else None


def _provenance(store: ObjectStore, run: str, attempt: int) -> dict[str, Any] | None:
    try:
        return read_provenance(store, run, attempt)
    except errors.RecordCorrupt as error:
        logger.warning("%s", error)
        return None


def _headline(
    store: ObjectStore, run: Overview, state: RunState, attempts: Sequence[AttemptSummary]
) -> Pairs:
    stored = bytes_stored(store, state)
    total = sum(attempt.seconds for attempt in attempts)
    saving = sum(attempt.save_seconds or 0 for attempt in attempts)
    share = f" ({min(saving / total, 1):.1%} of the time)" if total else ""
    aside = f", and {count} set aside" if (count := len(state.checkpoints) - run.checkpoints) else ""
    stopping = run.state == "running" and state.attempts[-1].stop_requested
    return [
        ("Run", run.name),
        ("Name", run.display_name),
        ("Tags", ", ".join(run.tags)),
        ("Storage", store.url),
        ("URL", url(store, run.name)),
        ("Ids", f"trial {run.trial_id}, experiment {run.experiment_id}"),
        ("Experiment", run.experiment and f"{run.experiment}, trial {state.about.get('trial')}"),
        (
            "State",
            run.state + ", asked to stop" * stopping + ", stopped early by its search" * run.stopped_early,
        ),
        ("Status", run.status),
        ("Step", run.steps_completed),
        ("Progress", runs.percent(run.progress)),
        ("Metrics", runs.latest_metrics(run)),
        ("Best", " ".join(f"{name}={_text.shown(value)}" for name, value in run.best.items())),
        ("Checkpoints", f"{run.checkpoints}{aside} ({_text.size(stored)})"),
        ("Time", f"{_text.duration(total)} in {_text.counted(len(attempts), 'attempt')}"),
        ("Lost to saves", _text.duration(saving) + share),
        ("Steps redone", sum(attempt.steps_redone for attempt in attempts)),
    ]


def _divergence(state: RunState) -> Pairs:
    unhealthy = [commit for commit in state.checkpoints.values() if commit.unhealthy]
    pairs = [(f"Step {it.step} is unhealthy", it.unhealthy) for it in unhealthy[:_MOST_UNHEALTHY]]
    if more := unhealthy[_MOST_UNHEALTHY:]:
        pairs.append(("Also unhealthy", _text.counted(len(more), "later checkpoint")))
    for name, ranges in state.about.get("skips", {}).items():
        pairs.append((f"Skipped in {name}", ", ".join(f"batches {at + 1} to {end}" for at, end in ranges)))
    return pairs


def _origin(provenance: dict[str, Any]) -> Pairs:
    git = provenance["git"] or {}
    changes = {True: "with uncommitted changes", False: "clean", None: None}[git.get("dirty")]
    packages = provenance["packages"]
    versions = [f"Python {provenance['python']}", f"determined_lite {provenance['determined_lite']}"]
    versions += [f"torch {packages['torch']}"] if "torch" in packages else []
    return [
        ("Command", shlex.join(provenance["command"])),
        ("Directory", provenance["directory"]),
        ("Git", ", ".join(filter(None, (git.get("commit"), git.get("branch"), changes)))),
        ("Versions", f"{', '.join(versions)} (--json lists {_text.counted(len(packages), 'package')})"),
        ("Machine", f"{provenance['host']}, {provenance['system']}"),
        ("Job", " ".join(f"{name}={value}" for name, value in provenance["job"].items())),
    ]


def _attempts(attempts: Sequence[AttemptSummary]) -> list[str]:
    rows = [
        (
            attempt.number,
            _text.local_time(attempt.started),
            _text.duration(attempt.seconds),
            attempt.host,
            f"{attempt.first_step}-{attempt.last_step}",
            attempt.steps_redone,
            None if attempt.save_seconds is None else _text.duration(attempt.save_seconds),
            ": ".join(
                filter(None, (attempt.state, attempt.reason or _NO_OUTCOME * (attempt.state == "lost")))
            ),
        )
        for attempt in attempts
    ]
    headings = ("#", "STARTED", "TOOK", "HOST", "STEPS", "REDONE", "SAVING", "OUTCOME")
    return _text.table(headings, rows, right=(0, 2, 5, 6))


def _present(pairs: Pairs) -> Pairs:
    return [(label, value) for label, value in pairs if value not in (None, "")]


def _section(title: str, pairs: Pairs) -> list[str]:
    return ["", title, *(f"  {line}" for line in _text.table((), pairs))] if pairs else []


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            text = repr(value) if isinstance(value, float | None) or value == "" else value
            is_long = len(str(text)) > _LONGEST_VALUE
            yield f"{prefix}{name}", f"{shortened(str(text))} (--json has it all)" if is_long else text
