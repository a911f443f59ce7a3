"""A worker's side of an experiment's log: joining it, and taking and ending trials."""

import contextlib
import logging
import os
import re
from collections.abc import Container
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import catalog
from determined_lite._internal.checkpoint.names import find_checkpoint
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.preparation import probe_exclusive_writes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import hparams, lookup
from determined_lite._internal.search import names, retention, tpe
from determined_lite._internal.search.errors import BadExperiment, ExperimentChanged
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.loading import ExperimentFile
from determined_lite._internal.search.log.entries import Checks
from determined_lite._internal.search.log.state import ExperimentState, OpenTrial, Result
from determined_lite._internal.search.plan import TRIAL_KEYS, Plan, make_plan, passed_on, recorded_config
from determined_lite._internal.search.searchers.space import Point
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

_MAX_TRIALS = "searcher.max_trials"
# These keys affect no trial's hparams, so they may change when the experiment has failed.
_MAY_CHANGE_AFTER_FAILURE = ("entrypoint", "environment", "resources", "max_restarts", "data", *TRIAL_KEYS)
# These keys may be corrected for as long as no trial has passed the check.
_MAY_CHANGE_UNTIL_PASSED = {
    "metric": ("searcher.metric", "searcher.smaller_is_better"),
    "time_metric": ("searcher.time_metric", "searcher.max_time"),
}
# The part of a job's name that differs between the tasks of an array, or the pods of a Job.
_ARRAY_TASK = re.compile(r"(?<=^Slurm job )(\d+)_\d+|(?<=^Kubernetes pod )\S+(?= of job )")


class Experiment:
    """Begins the experiment, or joins it if its config is unchanged. It is thread-safe."""

    def __init__(self, file: ExperimentFile, store: ObjectStore, workers: int = 1) -> None:
        self.file = file
        self.name = file.name
        self.store = store
        if file.config.searcher.sampler == "tpe":
            tpe.require_optuna()
        self.exclusive = probe_exclusive_writes(store)
        if workers > 1:
            self.require_exclusive_writes()
        self.log = ExperimentLog(store, file.name, exclusive=self.exclusive)
        self.log.check_complete()
        self._recorded = recorded_config(file)
        if not self.state.about:
            self._refuse_earlier_runs()
        self._stops = self.state.stops
        self._is_of_stopped_job = any(
            _is_scheduler_restart_of(Holder.stored(holder)) for holder in self.state.stopped
        )
        self._was_corrected = False
        self.log.set_plan(self._choose_plan)
        self._check_points()
        if not self.state.finish:
            with contextlib.suppress(errors.CheckpointNotFound):
                self._pin_warm_start()  # An interrupted removal may have released the pin.
        if self.log.try_again(was_corrected=self._was_corrected):
            logger.warning("Experiment %r has not succeeded so far, so it is tried again.", self.name)

    @property
    def state(self) -> ExperimentState:
        return self.log.state

    @property
    def is_asked_to_stop(self) -> bool:
        """Whether `det-lite stop` was run. A worker that a user started ignores earlier requests."""
        return self._is_of_stopped_job or self.state.stops != self._stops

    def require_exclusive_writes(self) -> None:
        if not self.exclusive:
            raise errors.StorageError(
                f"{self.store.url} ignores create-only writes, so several workers could take the same "
                "trial. Run one worker, or use other storage."
            )

    def _refuse_earlier_runs(self) -> None:
        """A trial would resume such a run with other hparams, and retention would delete its checkpoints."""
        for run in lookup.run_names(self.store):
            if names.is_run_of(self.name, run) and _is_taken(RunLog(self.store, run).state):
                self.log.refresh()
                if self.state.about:  # another worker has just begun it
                    return
                raise BadExperiment(
                    f"Experiment {self.name!r} is new to {self.store.url}, but there is already a run "
                    f"{run!r}, as one of its trials would be called. Choose another name, as with "
                    "--config name=NEW, or remove such runs with det-lite gc --remove."
                )

    def _check_points(self) -> None:
        """Check the logged points here, because the log does not hold the search space."""
        state, dimensions = self.state, self.file.space.dimensions
        trials: list[OpenTrial | Result] = [*state.open.values(), *state.leaders, *state.recent]
        for trial in trials:
            if len(trial.point) != len(dimensions) or not all(
                dimension.low <= value <= dimension.high
                for dimension, value in zip(dimensions, trial.point, strict=True)
            ):
                cause = f"trial {trial.number} lies outside the search space"
                raise codec.damaged(self.store, self.log.prefix, cause)

    def _choose_plan(self, state: ExperimentState) -> tuple[Plan, dict[str, Any]] | None:
        if not state.about:
            seed = self.file.config.reproducibility.experiment_seed
            about = {
                "name": self.name,
                "seed": int.from_bytes(os.urandom(4), "big") >> 1 if seed is None else seed,
                "warm_start": self._pin_warm_start(),
                "passed_on": hparams.for_record(passed_on(self.file)),
            }
            plan = make_plan(self.file)
        elif self._has_allowed_change(state):
            about, plan = state.about, make_plan(self.file, state.plan)
        else:
            return None
        return plan, {**about, "config": self._recorded}

    def _pin_warm_start(self) -> str | None:
        """Pin once for all trials. One pin each would grow the source's log and slow later trials."""
        given = self.state.about.get("warm_start") or self.file.config.searcher.source_checkpoint_uuid
        if given is None:
            return None
        store, source = find_checkpoint(self.store, given, prefer="state")
        if store is not self.store:
            raise BadExperiment(f"source_checkpoint_uuid must be in the search's storage, {self.store.url}.")
        catalog.Catalog(store).pin(source, names.warm_start_pin(self.name))
        return source

    def _has_allowed_change(self, state: ExperimentState) -> bool:
        unrecorded = {key: self._recorded[key] for key in TRIAL_KEYS}  # Earlier releases left these out.
        changes = hparams.differences({**unrecorded, **state.about["config"]}, self._recorded)
        self._was_corrected = False
        if not changes:
            return False
        is_idle = not any(trial.worker for trial in state.open.values())
        unproven = [kind for kind in _MAY_CHANGE_UNTIL_PASSED if is_idle and not state.has_passed(kind)]
        if state.plan.time_metric is None or not (state.faults or state.has_no_result):
            unproven = [kind for kind in unproven if kind == "metric"]
        corrections = changes.keys() & {key for kind in unproven for key in _MAY_CHANGE_UNTIL_PASSED[kind]}

        def may_change(key: str) -> bool:
            before, now = changes[key]
            if key == _MAX_TRIALS:
                return isinstance(before, int) and isinstance(now, int) and now > before
            return key in corrections or (state.has_failed and key.split(".")[0] in _MAY_CHANGE_AFTER_FAILURE)

        if all(map(may_change, changes)):
            self._was_corrected = bool(corrections)
            return True
        lines = "".join(f"\n  {hparams.describe({key: change})}" for key, change in changes.items())
        raise ExperimentChanged(
            f"Experiment {self.name!r} in {self.store.url} began with another config:{lines}\n"
            f"Restore that, or choose another name, as with --config name=NEW. You may raise {_MAX_TRIALS}, "
            "and correct a searcher.metric that no trial has reported, once the workers have stopped."
        )

    def take(self, worker: dict[str, Any], gone: Container[str] = ()) -> OpenTrial | None:
        """Claim an interrupted trial, else create one if there is room. `gone` has dead workers' ids."""
        return self.log.take(worker, gone, self._point, lambda: self.is_asked_to_stop)

    def _point(self, state: ExperimentState, trial: int) -> Point:
        space = self.file.space
        if self.file.config.searcher.name == "grid":
            return space.grid_point(trial - state.skipped)
        if state.plan.observes:
            return tpe.suggest(space, state, trial)
        return space.random_point(state.about["seed"], trial - state.skipped)

    def release(self, trial: OpenTrial) -> bool:
        """Leave an unfinished trial to the next worker. Returns False if another has already taken it."""
        return self.log.release(trial)

    def end(
        self, trial: OpenTrial, outcome: str, checks: Checks | None = None, error: str | None = None
    ) -> tuple[OpenTrial, str] | None:
        """Returns the trial as it last was and its outcome, or None if another worker has taken it.

        `error` says how the entrypoint failed, whether or not the run had completed.
        """
        return self.log.end(trial, outcome, checks or {}, error)

    def finish(self) -> None:
        """Once every trial has ended, apply retention and record the result. Workers may race to do so."""
        with self.log.lock:
            state, length = self.state, self.log.length
            if not state.is_over or state.has_failed or state.finish is not None:
                return
            runs = [
                names.run_name(self.name, number) for number in range(state.skipped + 1, state.created + 1)
            ]
            best_run = names.run_name(self.name, state.leaders[0].number) if state.leaders else None
        deleted = 0
        if saves := retention.saves_of(self.file.config):
            deleted = retention.apply(self.store, runs, saves, state.plan, exclusive=self.exclusive)
        best = retention.best_checkpoint(self.store, best_run, state.plan) if best_run else None
        self.log.finish(best, deleted, at_length=length)


def _is_taken(run: RunState) -> bool:
    return bool(run.attempts) or run.removing is not None


def _is_scheduler_restart_of(earlier: Holder) -> bool:
    """Whether this process is a scheduler's restart of that job, or another task of its array."""
    me = Holder.current()
    if me.job is None or earlier.job in (None, me.job):
        return me.is_restart_of(earlier)
    return _ARRAY_TASK.sub(r"\1", me.job) == _ARRAY_TASK.sub(r"\1", earlier.job or "")
