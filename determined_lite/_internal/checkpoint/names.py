"""Finds runs and checkpoints from what people type. Every call and command that takes a name asks here.

A checkpoint's name is its id, the start of its id, `RUN@STEP`, `RUN@latest`, `RUN@best`,
`RUN@best:METRIC`, `MODEL:VERSION` or `MODEL:latest`. A URL is a storage's URL, then `#`, and then the name of
a run or a checkpoint.
"""

import contextlib
import math
import re
import urllib.parse
from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint import direction, scores
from determined_lite._internal.checkpoint.catalog import Catalog, Located
from determined_lite._internal.record import layout, trackers
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.log.entries import Kind
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.manifest import is_uuid, read_manifest
from determined_lite._internal.record.models.model_log import ModelLog, split_version
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore, check_name
from determined_lite._internal.util.spelling import did_you_mean

SHORT_ID = 8  # how many characters of an id we print

_SHOWN_MATCHES = 5
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*://[^#]*)#(.*)", re.DOTALL)


def url(store: ObjectStore | str, name: str) -> str:
    """The URL of a run or a checkpoint, given a store or its `url`. It holds no credentials."""
    root = store if isinstance(store, str) else store.url
    storage = root if "://" in root else f"file://{urllib.parse.quote(root)}"
    return f"{storage}#{urllib.parse.quote(name, safe='@:=,+')}"


def is_url(typed: str) -> bool:
    return _URL.fullmatch(typed) is not None


def is_label(typed: str) -> bool:
    """Whether it names a checkpoint by its run or its model, and so can be no id."""
    name = found[2] if (found := _URL.fullmatch(typed)) else typed
    return "@" in name or split_version(name) is not None


def split_url(store: ObjectStore, typed: str) -> tuple[ObjectStore, str]:
    """Return the storage and the name in it. `store` itself is returned unless a URL names another."""
    if not isinstance(typed, str) or not (found := _URL.fullmatch(typed)):
        return store, typed
    named = open_store(found[1])
    # The caller's store may have an endpoint and credentials, which a URL leaves out.
    return store if named.url == store.url else named, urllib.parse.unquote(found[2])


def find_run(
    store: ObjectStore, typed: str, *, half_removed: bool = False, whole: bool = False
) -> tuple[str, RunLog]:
    """Find a run by its name, its URL, its W&B id or, unless `whole`, the start of its name.

    The log's `store` is the run's storage. `half_removed` also finds a partly removed run.
    """
    store, typed = split_url(store, typed)
    name = trackers.resolve_run(store, check_name(typed, "run name"))
    log = read_log(store, name)
    if log.state.attempts or (half_removed and log.state.removing is not None):
        return name, log
    if log.state.removals:
        raise errors.RunNotFound(f"Run {name!r} has been removed from {store.url}.")
    names, matches = lookup.run_names(store), []
    for name in () if whole else names:
        if name.startswith(typed) and (log := read_log(store, name)).state.attempts:
            matches.append((name, log))
            if len(matches) > _SHOWN_MATCHES:
                break
    if not matches:
        hint = did_you_mean(typed, names, lambda name: _exists(store, name))
        hint = hint or "Check the storage, or see `det-lite runs`."
        raise errors.RunNotFound(f"There is no run {typed!r} in {store.url}. {hint}")
    if len(matches) > 1:
        raise _ambiguous(typed, "run", [name for name, _ in matches])
    return matches[0]


def find_checkpoint(
    store: ObjectStore, typed: str, *, prefer: Kind | None = None, whole: bool = True
) -> tuple[ObjectStore, str]:
    """Return the storage and the id of a checkpoint.

    `prefer` chooses among the checkpoints of one step. `whole` is for the run's name, as in `find_run`: a
    name in a script must not change its meaning when other runs come and go.
    """
    store, typed = split_url(store, typed)
    check_name(typed, "checkpoint id")
    if version := split_version(typed):
        return store, ModelLog(store, version[0]).version(version[1])["uuid"]
    run, at, which = typed.rpartition("@")
    if not at:
        return store, _by_id(store, typed)
    name, log = find_run(store, run, half_removed=True, whole=whole)
    return store, in_run(name, log.state, which, prefer).uuid


def locate(catalog: Catalog, typed: str, *, prefer: Kind | None = None, whole: bool = True) -> Located:
    """Find a checkpoint, and raise `CheckpointNotFound` unless it is committed and not deleted."""
    if is_uuid(typed):
        return Located(catalog.store, catalog.manifest(typed))
    store, uuid = find_checkpoint(catalog.store, typed, prefer=prefer, whole=whole)
    return Located(store, (catalog if store is catalog.store else Catalog(store)).manifest(uuid))


def find_resume_point(store: ObjectStore, typed: str) -> tuple[RunLog, Commit]:
    """Find a checkpoint from which a run can continue, and the log of the run that it belongs to."""
    store, manifest = locate(Catalog(store), typed, prefer="state")
    if manifest.run is None or not (log := RunLog(store, manifest.run)).state.attempts:
        raise errors.CheckpointNotFound(
            f"Checkpoint {manifest.uuid} belongs to no run. Use it with warm_start=, or `det-lite import`."
        )
    if (commit := log.state.checkpoints.get(manifest.uuid)) is None or not commit.usable:
        problem = "is damaged" if commit and commit.damaged else "has been deleted, at least in part"
        raise errors.CheckpointNotFound(f"Checkpoint {manifest.uuid} {problem}. Choose another.")
    return log, commit


def best_checkpoint(run: str, state: RunState, metric: str | None = None) -> Commit:
    """The best by `metric`. The default is the metric of the run's search or `Keep`, or else its one loss."""
    commits = [commit for commit in state.current_checkpoints if commit.usable]
    known = sorted({name for commit in commits for name in commit.validation})
    if not known:
        raise errors.CheckpointNotFound(
            f"Run {run!r} has no best checkpoint, because none has validation metrics for its step."
        )
    own_metric, own_direction = state.about.get("objective") or (None, None)
    if not (metric := metric or own_metric or direction.evident_metric(known)):
        raise ValueError(f"Say which metric ranks {run!r}, as in {run}@best:{known[0]}. It has {known}.")
    scored = [commit for commit in commits if not math.isnan(commit.validation.get(metric, math.nan))]
    if not scored:
        hint = did_you_mean(metric, known) or f"Its checkpoints have {known}."
        raise errors.CheckpointNotFound(f"No checkpoint of run {run!r} has a value of {metric!r}. {hint}")
    smaller_is_better = own_direction if metric == own_metric else direction.plain_direction(metric)
    if smaller_is_better is None:
        raise ValueError(
            f"The name {metric!r} does not say whether larger values are better. Choose a step from "
            f"`det-lite checkpoints {run}`, or give the run core.Keep(metric=, smaller_is_better=)."
        )
    return scores.rank_by_score(scored, metric, smaller_is_better)[0]


def in_run(run: str, state: RunState, which: str, prefer: Kind | None) -> Commit:
    word, _, metric = which.partition(":")
    if which.isdecimal():
        return _at_step(run, state, int(which), prefer)
    if word == "best":
        found = best_checkpoint(run, state, metric or None)
    elif which == "latest":
        if not (commits := state.current_checkpoints):
            raise errors.CheckpointNotFound(f"Run {run!r} has no checkpoint.")
        found = max(reversed(commits), key=lambda it: (it.usable, prefer in (None, it.kind)))
    else:
        raise ValueError(f"After the @ comes a step, 'latest' or 'best', not {which!r}.")
    others = (it for it in state.current_checkpoints if it.usable and it.step == found.step)
    return found if prefer in (None, found.kind) else next((it for it in others if it.kind == prefer), found)


def _at_step(run: str, state: RunState, step: int, prefer: Kind | None) -> Commit:
    found = [commit for commit in state.checkpoints.values() if commit.step == step]
    if not found:
        steps = {commit.step for commit in state.checkpoints.values() if commit.step is not None}
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:3])
        hint = f" The nearest are at {', '.join(map(str, nearest))}." if nearest else ""
        raise errors.CheckpointNotFound(
            f"Run {run!r} has no checkpoint at step {step}.{hint} `det-lite checkpoints RUN` lists them."
        )
    found = [commit for commit in found if not commit.set_aside] or found
    found = [commit for commit in found if commit.kind == prefer] or found
    found = [commit for commit in found if commit.usable] or found
    # Loops and trainers often save a step twice, and a resume takes the newer. To a reader, though, several
    # folders of files may each hold a part.
    is_repeated = prefer == "state" or {commit.kind for commit in found} == {"state"}
    if len(found) > 1 and (not is_repeated or _are_rivals(state, found)):
        raise _ambiguous(f"{run}@{step}", "checkpoint", [commit.uuid for commit in found])
    return found[-1]


def _are_rivals(state: RunState, commits: Sequence[Commit]) -> bool:
    """Whether one of them does not lead up to the last, as after a run has started over."""
    return any(commit in commits for commit in state.set_aside_by_rewind(commits[-1].uuid))


def _by_id(store: ObjectStore, typed: str) -> str:
    with contextlib.suppress(errors.RecordCorrupt):  # Whoever reads the checkpoint reports the damage.
        if read_manifest(store, typed) is None:
            return _by_start_of_id(store, typed)
    return typed


def _by_start_of_id(store: ObjectStore, typed: str) -> str:
    if any(store.list_names(typed)):  # Determined's checkpoints have no manifest.
        return typed
    catalog, matches = Catalog(store), []
    for file in sorted(store.list_names(layout.MANIFESTS)):
        uuid = file.removesuffix(".json")
        if uuid.startswith(typed) and lookup.is_name(uuid) and _is_committed(catalog, uuid):
            matches.append(uuid)
            if len(matches) > _SHOWN_MATCHES:
                break
    if len(matches) > 1:
        raise _ambiguous(typed, "checkpoint", matches)
    if not matches:
        run = typed if _exists(store, typed) else "RUN"
        raise errors.CheckpointNotFound(
            f"There is no checkpoint {typed!r} in {store.url}. Give an id, {run}@STEP, {run}@latest or "
            f"{run}@best; `det-lite checkpoints {run}` lists a run's."
        )
    return matches[0]


def _exists(store: ObjectStore, run: str) -> bool:
    try:
        return bool(read_log(store, run, listed=False).state.attempts)
    except lookup.UNREADABLE:
        return False


def _is_committed(catalog: Catalog, uuid: str) -> bool:
    try:
        catalog.manifest(uuid)
    except errors.CheckpointNotFound:
        return False
    except errors.CheckpointCorrupt:
        pass  # The command that reads it reports the damage.
    return True


def _ambiguous(typed: str, what: str, matches: Sequence[str]) -> ValueError:
    shown = ", ".join(matches[:_SHOWN_MATCHES]) + ", ..." * (len(matches) > _SHOWN_MATCHES)
    return ValueError(f"{typed!r} fits more than one {what}: {shown}. Say which.")
