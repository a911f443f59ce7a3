"""Stopping and removing an experiment from outside, with only its name and its storage."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record import layout
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.append_log import Log
from determined_lite._internal.record.log.shapes import HEARTBEAT
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search import names
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.log.state import ExperimentState
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.spelling import did_you_mean

logger = logging.getLogger(__name__)


def trial_runs(store: ObjectStore, experiment: str, *, half_removed: bool = False) -> list[str]:
    """The names of the trials' runs, in order. `half_removed` includes runs whose removal was interrupted."""

    def is_trial(run: str) -> bool:
        try:
            state = read_log(store, run, listed=False).state
        except lookup.UNREADABLE as error:
            logger.warning("Leaving out run %r: %s", run, error)
            return False
        if state.attempts:
            return state.about.get("experiment") == experiment
        return half_removed and bool(state.removing and state.removing.get("trial"))

    runs = [run for run in lookup.run_names(store) if names.is_run_of(experiment, run)]
    runs.sort(key=lambda run: (len(run), run))
    return [run for run, fits in zip(runs, lookup.for_each(store, is_trial, runs), strict=True) if fits]


def experiment_names(store: ObjectStore) -> list[str]:
    """Those that exist and can be read."""
    return _names(store, lambda folder: True)


def nearest(store: ObjectStore, typed: str) -> str:
    """A question with the experiments' names that are near this one, or "" if there are none."""
    return did_you_mean(typed, _names(store, names.may_be_escaped))


def _names(store: ObjectStore, needs_log: Callable[[str], bool]) -> list[str]:
    def name_in(folder: str) -> str:
        if not needs_log(folder):
            return folder
        try:
            log = Log(store, f"{layout.EXPERIMENTS}/{folder}", ExperimentState, check=ExperimentState.check)
        except lookup.UNREADABLE:
            return ""
        return str(log.state.about.get("name", ""))

    folders = [folder for folder in store.list_names(layout.EXPERIMENTS) if lookup.is_name(folder)]
    return list(filter(None, lookup.for_each(store, name_in, folders)))


def unknown(store: ObjectStore, experiment: str) -> errors.RunNotFound:
    hint = nearest(store, experiment) or "Give its whole name."
    return errors.RunNotFound(f"There is no experiment {experiment!r} in {store.url}. {hint}")


def check_known(store: ObjectStore, experiment: str) -> None:
    if not ExperimentLog(store, experiment, outlives_removal=True).state.about:
        raise unknown(store, experiment)


class StoredExperiment:
    """An experiment opened by name. `remove` refuses if its log has grown since then."""

    def __init__(self, store: ObjectStore, name: str) -> None:
        self.name = name
        self._store = store
        self._log = ExperimentLog(store, name, exclusive=False, outlives_removal=True)
        self._log.check_complete()
        self._length = self._log.length

    @property
    def state(self) -> ExperimentState:
        return self._log.state

    @property
    def exists(self) -> bool:
        return bool(self.state.about)

    def live_workers(self) -> list[Holder]:
        """The workers that hold a trial now."""
        self._log.refresh()
        return live_workers(self._store, self.name, self.state)

    def request_stop(self) -> bool:
        """Ask the workers to stop. False if the experiment has ended."""
        return self._log.request_stop()

    def remove(self) -> None:
        """Free its name, and fence its workers. Its trials' runs are not touched."""
        # List them before the removal, or they could include those of a new experiment with this name.
        heartbeats = [item.key for item in self._store.list(names.workers_folder(self.name))]
        # Release the pin first. Afterwards, nothing would remember it if this process died in between.
        self._set_pinned(False)
        if not self._log.remove(at_length=self._length):
            self._set_pinned(True)
            raise errors.RunInUse(
                f"Experiment {self.name!r} has changed since the plan was made, so nothing was deleted."
            )
        self._store.delete_many(heartbeats)

    def _set_pinned(self, is_pinned: bool) -> None:
        source, pin = self.state.about.get("warm_start"), names.warm_start_pin(self.name)
        catalog = Catalog(self._store)
        with contextlib.suppress(errors.CheckpointNotFound, errors.CheckpointCorrupt):
            if source and is_pinned:
                catalog.pin(source, pin)
            elif source and (run := catalog.manifest(source).run):
                catalog.log(run).change_pins(source, lambda pins: [other for other in pins if other != pin])


def live_workers(store: ObjectStore, experiment: str, state: ExperimentState) -> list[Holder]:
    """The workers that hold a trial. To answer at once, this assumes that machines' clocks agree."""

    def seems_alive(worker: dict[str, Any]) -> bool:
        if (running := Holder.stored(worker["holder"]).is_running_here()) is not None:
            return running
        try:
            heartbeat = codec.read(store, names.worker_key(experiment, worker["id"]), HEARTBEAT)
        except lookup.UNREADABLE:
            return False
        return bool(heartbeat and time.time() - heartbeat["time"] <= 2 * worker["lease"])

    return [Holder.stored(worker["holder"]) for worker in state.workers if seems_alive(worker)]
