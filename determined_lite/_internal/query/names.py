"""Finding runs and checkpoints from what people type."""

from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record import layout, trackers
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.manifest import read_manifest
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.lookup import is_name, run_names
from determined_lite._internal.storage.store import ObjectStore, check_name

_SHOWN_MATCHES = 5


def find_run(store: ObjectStore, typed: str, *, half_removed: bool = False) -> tuple[str, RunLog]:
    """Find a run by name, W&B id or name prefix. `half_removed` also finds a partly removed run."""
    name = trackers.resolve_run(store, check_name(typed, "run name"))
    log = RunLog(store, name)
    if log.state.attempts or (half_removed and log.state.removing is not None):
        return name, log
    if log.state.removals:
        raise errors.RunNotFound(f"Run {name!r} has been removed from {store.url}.")
    matches = []
    for name in run_names(store):
        if name.startswith(typed) and (log := RunLog(store, name)).state.attempts:
            matches.append((name, log))
            if len(matches) > _SHOWN_MATCHES:
                break
    if not matches:
        raise errors.RunNotFound(
            f"There is no run {typed!r} in {store.url}. Check --storage, or see `det-lite runs`."
        )
    if len(matches) > 1:
        raise _ambiguous(typed, "run", [name for name, _ in matches])
    return matches[0]


def find_checkpoint(store: ObjectStore, typed: str) -> str:
    """Return the checkpoint id for a full id, an id prefix, `RUN@STEP` or `RUN@latest`."""
    run, at, step = typed.rpartition("@")
    if at:
        name, log = find_run(store, run, half_removed=True)
        return _checkpoint_at(name, log.state, step)
    if read_manifest(store, typed) is not None:
        return typed
    catalog, matches = Catalog(store), []
    for file in sorted(store.list_names(layout.manifest(typed).rpartition("/")[0])):
        uuid = file.removesuffix(".json")
        if uuid.startswith(typed) and is_name(uuid) and _is_committed(catalog, uuid):
            matches.append(uuid)
            if len(matches) > _SHOWN_MATCHES:
                break
    if len(matches) > 1:
        raise _ambiguous(typed, "checkpoint", matches)
    if not matches and not any(store.list_names(typed)):  # Determined's checkpoints have no manifest.
        raise errors.CheckpointNotFound(
            f"There is no checkpoint {typed!r} in {store.url}. Give an id, RUN@STEP or RUN@latest; "
            "`det-lite checkpoints RUN` lists a run's."
        )
    return matches[0] if matches else typed


def _checkpoint_at(run: str, state: RunState, step: str) -> str:
    if step != "latest" and not step.isdecimal():
        raise ValueError(f"After the @ comes a step or 'latest', not {step!r}.")
    commits = list(state.checkpoints.values())
    found = commits[-1:] if step == "latest" else [commit for commit in commits if commit.step == int(step)]
    if not found:
        where = "" if step == "latest" else f" at step {step}. `det-lite checkpoints RUN` lists them"
        raise errors.CheckpointNotFound(f"Run {run!r} has no checkpoint{where}.")
    if len(found) > 1:
        raise _ambiguous(f"{run}@{step}", "checkpoint", [commit.uuid for commit in found])
    return found[0].uuid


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
