"""Repairing a model's log, and copying a model to another storage."""

import functools

from determined_lite import errors
from determined_lite._internal.maintenance.copying import Copier, cancel_run
from determined_lite._internal.maintenance.repair import Plan, Step
from determined_lite._internal.record import layout
from determined_lite._internal.record.damage.remains import Remains
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.log.append_log import REPAIR
from determined_lite._internal.record.log.copying import LogCopy, current_entries
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.models.model_log import ModelLog, split_version
from determined_lite._internal.record.models.state import ModelState
from determined_lite._internal.record.preparation import probe_exclusive_writes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.store import ObjectStore

_NEVER_FREED = ""  # No entry lets a copy begin anew, since a removed model's numbers stay spent.


def plan_model(store: ObjectStore, name: str) -> Plan:
    """Examine the model's log, and the pins of its versions. This writes nothing."""
    remains = Remains(LogFiles(store, layout.model(name)), ModelState)
    state = remains.state
    for number in range(remains.start, remains.length):
        if entry := remains.entries.get(number):
            try:
                state.check(entry)
            except ValueError:
                remains.reject(number)
            else:
                state.apply(entry)
    # If the whole log is gone, the pins are all that is left of it.
    guesses = _recover_versions(store, name, state) if remains.uncovered or not remains.length else []
    if not (remains.length or state.versions):
        raise errors.CheckpointNotFound(f"There is no model {name!r} in {store.url}.")
    plan = Plan(remains.files, lambda: None)
    plan.mend_log(remains, state, guesses)
    for number, version in state.versions.items():
        commit = read_log(store, version["run"]).state.checkpoints.get(version["uuid"])
        if commit and f"{name}:{number}" not in commit.model_versions:
            pin = functools.partial(_pin_again, store, name, number)
            plan.steps.append(Step(layout.run(version["run"]), f"pin {name}:{number} again", pin))
    return plan


def _pin_again(store: ObjectStore, name: str, number: int) -> None:
    log = ModelLog(store, name)
    if version := log.state.versions.get(number):
        log.pin(number, version["run"], version["uuid"])


def _recover_versions(store: ObjectStore, name: str, state: ModelState) -> list[str]:
    """Bring back the versions that only pins still show, and return what had to be guessed."""
    pinned: dict[int, list[tuple[str, Commit]]] = {}
    for run in lookup.run_names(store):
        for commit in read_log(store, run).state.checkpoints.values():
            for model, number in filter(None, map(split_version, commit.model_versions)):
                if model == name and number and number not in state.versions | state.releasing:
                    pinned.setdefault(number, []).append((run, commit))
    guesses = ["Lost entries may have held descriptions, notes, labels, metadata or a removal."]
    for number, candidates in sorted(pinned.items()):
        state.last = max(state.last, number)
        if len(candidates) > 1:
            uuids = " or ".join(commit.uuid for _, commit in candidates)
            guesses.append(f"Version {number} was {uuids}. Register the right one again.")
            continue
        [(run, commit)] = candidates
        version = {"version": number, "uuid": commit.uuid, "run": run, "about": {}, "time": commit.time}
        state.versions[number] = version
        guesses.append(f"Version {number} is taken from the pin of checkpoint {commit.uuid}.")
    state.versions = dict(sorted(state.versions.items()))
    if state.versions and not state.exists:
        state.created = min(version["time"] for version in state.versions.values())
    return guesses


def copy_model(copier: Copier, name: str) -> list[str]:
    """Copy the runs of the model's versions, which bring the pins, and then its log. Return those runs."""
    source = ModelLog(copier.source, name)
    source.check_complete()
    source.check_exists()
    _, entries = current_entries(source.files, _NEVER_FREED)
    state = ModelState()
    for _, entry in entries:
        if entry["type"] == REPAIR:
            state.load_snapshot(entry["state"])
        else:
            state.apply(entry)
    copy = _destination(copier.target, name)
    copy.missing(entries)
    homes = {version["uuid"]: version["run"] for version in state.versions.values()}
    runs = [run for run in dict.fromkeys(homes.values()) if RunLog(copier.source, run).state.attempts]
    for run in runs:
        copier.check_run(run)
    probe_exclusive_writes(copier.target)
    for run in runs:
        copier.copy_run(run)
    for uuid in (uuid for uuid, run in homes.items() if run not in runs):  # Their runs have been removed.
        copier.copy_warm_start(uuid)
        copier.checkpoints += 1
    copy.reserve(entries, command=copier.command)
    copy.write(entries)
    copy.publish(entries)
    return runs


def cancel_model(source: ObjectStore, target: ObjectStore, name: str) -> bool:
    """Remove an unfinished copy, and return whether there was one. Runs that were copied whole stay."""
    copy = _destination(target, name)
    runs = {version["run"] for version in ModelLog(source, name).state.versions.values()}
    cancelled = [cancel_run(target, run) for run in runs]
    if copy.reservation:
        copy.cancel()
    return bool(copy.reservation) or any(cancelled)


def _destination(target: ObjectStore, name: str) -> LogCopy:
    return LogCopy(target, layout.model(name), _NEVER_FREED, f"Model {name!r}")
