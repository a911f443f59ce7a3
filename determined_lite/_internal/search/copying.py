"""Copying an experiment, with its trials' runs, to another storage."""

from determined_lite._internal.maintenance.copying import Copier, cancel_run, clear_record
from determined_lite._internal.record.log.copying import LogCopy, current_entries
from determined_lite._internal.record.manifest import is_uuid
from determined_lite._internal.record.preparation import probe_exclusive_writes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search import management, names
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.storage.store import ObjectStore

_FREED_BY = "remove"


def copy_experiment(copier: Copier, name: str) -> list[str]:
    """Return the names of its runs. Nothing is written if any of the names is in use."""
    source, log = copier.source, ExperimentLog(copier.source, name)
    log.check_complete()
    # The entries must know of every run, and the runs be no older than the entries.
    listed, runs = None, _trial_runs(source, name)
    while runs != listed:
        _, entries = current_entries(log.files, _FREED_BY)
        listed, runs = runs, _trial_runs(source, name)
    if not entries:
        raise management.unknown(source, name)
    copy = _destination(copier.target, name)
    copy.missing(entries)
    lookup.for_each(source, copier.check_run, runs)
    probe_exclusive_writes(copier.target)
    copy.reserve(entries, command=copier.command)
    if is_uuid(warm_start := log.state.about.get("warm_start") or ""):
        copier.copy_warm_start(warm_start)
    for run in runs:
        copier.copy_run(run)
    copy.write(entries)
    copier.copy_record(log.prefix)
    copy.publish(entries)
    (copied := ExperimentLog(copier.target, name)).check_complete()
    copied.leave()
    return runs


def cancel_experiment(target: ObjectStore, name: str) -> bool:
    """Remove an unfinished copy, and return whether there was one. Runs that were copied whole stay."""
    copy = _destination(target, name)
    cancelled = [cancel_run(target, run) for run in lookup.run_names(target) if names.is_run_of(name, run)]
    if copy.reservation:
        if copy.is_new:
            clear_record(copy)
        copy.cancel()
    return bool(copy.reservation) or any(cancelled)


def _destination(target: ObjectStore, name: str) -> LogCopy:
    return LogCopy(target, names.prefix(name), _FREED_BY, f"Experiment {name!r}")


def _trial_runs(store: ObjectStore, experiment: str) -> list[str]:
    """A run that cannot be read is an error, since a copy without it would not be whole."""
    runs = [run for run in lookup.run_names(store) if names.is_run_of(experiment, run)]
    owners = lookup.for_each(store, lambda run: RunLog(store, run).state.about.get("experiment"), runs)
    return [run for run, owner in zip(runs, owners, strict=True) if owner == experiment]
