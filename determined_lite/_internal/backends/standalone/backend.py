"""Opening the standalone backend: the chief claims a run, and tells the other ranks."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.base import Backend, Options, SearcherBackend
from determined_lite._internal.backends.single_trial import SingleTrial
from determined_lite._internal.backends.standalone import search_trial, supervised
from determined_lite._internal.backends.standalone.reports import FollowerReports, Objective, RunReports
from determined_lite._internal.backends.standalone.search_trial import (
    SearchTrial,
    TrialFollowerReports,
    TrialReports,
)
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.read import VerifiedReader
from determined_lite._internal.checkpoint.registry import (
    SHARED_FOLDER_LAG,
    StoreRegistry,
    newest_whole,
    reader_for,
)
from determined_lite._internal.checkpoint.run_registry import RunRegistry
from determined_lite._internal.hooks import attached
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record import layout
from determined_lite._internal.record.runs import hparams, hydra
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.record.runs.claim import Request, claim_run
from determined_lite._internal.record.runs.holder import Holder
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.search.trial import TrialLog
from determined_lite._internal.stopping.interruptions import Ending, Interruptions
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo, TrialInfo

logger = logging.getLogger(__name__)


class _Briefing(NamedTuple):
    """What the chief has decided."""

    run: str
    attempt: int
    seed: int
    changed_hparams: hparams.Changes
    tensorboard: str
    step: int | None
    candidates: list[str]  # for latest_checkpoint, newest first
    verified: bool  # whether the first of them is known to be whole
    warm_start: str | None


def open_standalone(options: Options, groups: ProcessGroups, interruptions: Interruptions) -> Backend:
    launch_config = LaunchConfig.received()
    trial = supervised.search_trial(launch_config) if launch_config else None
    if launch_config:
        options = supervised.overridden(options, launch_config)
    if trial:
        options = trial.overridden(options)
    backend = _open(options, groups, interruptions, launch_config, trial)
    if trial:
        info = trial.described(backend.info, options.hparams, supervised.run_number(trial.spec.experiment))
        backend = backend._replace(info=info, note_hparams_read=search_trial.note_hparams_read)
    if launch_config:
        backend = supervised.attached(backend, launch_config, is_chief=groups.world.rank == 0)
    return backend


def _open(
    options: Options,
    groups: ProcessGroups,
    interruptions: Interruptions,
    launch_config: LaunchConfig | None,
    trial: SearchTrial | None,
) -> Backend:
    store = open_store(options.storage)
    if groups.world.rank != 0:
        briefing = groups.world.run_on_chief("core.init()", _chief_only)
        return _follow(store, options, groups, briefing, trial)
    chief = _Chief(store, options, groups, interruptions, launch_config, trial)
    try:
        return chief.backend(groups.world.run_on_chief("core.init()", chief.begin))
    except BaseException as error:
        chief.fail(error)
        raise


def _chief_only() -> _Briefing:
    raise AssertionError("decide() runs its work on the chief alone")


class _Chief:
    def __init__(
        self,
        store: ObjectStore,
        options: Options,
        groups: ProcessGroups,
        interruptions: Interruptions,
        launch_config: LaunchConfig | None,
        trial: SearchTrial | None,
    ) -> None:
        self._store = store
        self._options = options
        self._groups = groups
        self._interruptions = interruptions
        self._launch_config = launch_config
        self._trial = trial
        self._has_begun = False
        self._reader = VerifiedReader()

    def begin(self) -> _Briefing:
        options, trial = self._options, self._trial
        _warn_if_storage_may_vanish(options, self._store)
        hydra.warn_if_inside_output(self._store.local_root)
        # Before the claim, so that a trial that has passed to another worker evicts nobody.
        search = TrialLog(self._store, trial.spec) if trial else None
        request = Request(
            name=options.run,
            identity=Identity.current(),
            hparams=hparams.for_record(options.hparams),
            resume=options.resume,
            allow_changed_hparams=options.allow_changed_hparams,
            about=trial.about if trial else {},
            check=functools.partial(attached.check_run, options.hooks),
        )
        if self._launch_config:
            claim = supervised.claim(self._store, request, self._launch_config)
            supervised.report_held(self._launch_config, self._store, claim.name, claim.attempt)
        else:
            claim = claim_run(self._store, request)
        # Trials count from 1, so a run and an experiment of one name stay apart.
        tensorboard = trial.tensorboard if trial else layout.tensorboard(claim.name, "0")
        self._attempt = attempt = Attempt(claim, self._interruptions)
        self._events = _events(self._store, options, tensorboard, attempt.number, rank=0)
        self._reports = (
            TrialReports(attempt, self._events, trial, search, self._interruptions, options.max_length)
            if trial and search
            else RunReports(attempt, self._events, _objective(options))
        )
        lag = SHARED_FOLDER_LAG if self._groups.world.size > 1 else 0
        self._registry = RunRegistry(attempt, self._reports, self._events, options.keep, lag=lag)

        self._has_begun = True
        attempt.start()
        self._reports.start()
        warm_start = self._registry.start(options.warm_start, is_pinned=bool(trial and trial.spec.warm_start))
        candidates = self._registry.candidates()
        # resume() verifies what save() wrote as it loads, and that needs no second reading.
        verified = not self._registry.candidates("state")
        if verified and (newest := self._newest_whole(candidates)):
            candidates = [newest]
        base = attempt.entry.base
        step = base.step if base else None
        if isinstance(self._reports, TrialReports):
            self._reports.resume_search(step)
        origin = f"from checkpoint {base.uuid}" if base else f"from {warm_start or 'the beginning'}"
        _announce(
            f"Run {claim.name}, attempt {attempt.number}, in {self._store.url}: "
            + (f"resuming at step {step} {origin}" if step is not None else f"starting {origin}")
        )
        seed = claim.log.state.about["seed"]
        return _Briefing(
            claim.name,
            attempt.number,
            seed,
            claim.changed_hparams,
            tensorboard,
            step,
            candidates,
            verified,
            warm_start,
        )

    def _newest_whole(self, candidates: list[str]) -> str | None:
        newest = newest_whole(self._registry, self._reader, candidates)
        if newest is not None:
            self._registry.offer(newest)
        return newest

    def _searcher(self) -> SearcherBackend:
        if isinstance(self._reports, TrialReports):
            return self._reports.search_client
        return SingleTrial(self._options.max_length, self._reports, self._reports.note_searcher_metric)

    def backend(self, briefing: _Briefing) -> Backend:
        return Backend(
            store=self._store,
            info=_info(briefing, self._options, self._groups, self._newest_whole),
            hparams=self._options.hparams,
            changed_hparams=briefing.changed_hparams,
            registry=self._registry,
            reader=self._reader,
            reports=self._reports,
            searcher=self._searcher(),
            events=self._events,
            acknowledge_stop=lambda: None,
            flush=self._reports.history.flush,
            end=self._end,
            log=self._attempt.log,
        )

    def _end(self, ending: Ending) -> None:
        with contextlib.ExitStack() as steps:  # they run from the last to the first, whichever fail
            steps.callback(self._registry.housekeeping.stop)
            steps.callback(self._attempt.end, ending)
            steps.callback(self._reports.stop)
            if isinstance(self._reports, TrialReports):
                steps.callback(self._reports.search_client.stop, completed=ending.outcome == "completed")
            if ending.outcome != "failed":
                self._registry.housekeeping.before_end()

    def fail(self, error: BaseException) -> None:
        if self._has_begun:
            self._reader.forget()
            with contextlib.suppress(errors.Error):
                self._end(Ending.failed(error))


def _follow(
    store: ObjectStore,
    options: Options,
    groups: ProcessGroups,
    briefing: _Briefing,
    trial: SearchTrial | None,
) -> Backend:
    registry = StoreRegistry(Catalog(store), briefing.run, briefing.warm_start)
    reader = reader_for(store, groups.machine)
    reports = (
        TrialFollowerReports(store, briefing.run, trial)
        if trial
        else FollowerReports(store, briefing.run, _objective(options))
    )
    events = _events(store, options, briefing.tensorboard, briefing.attempt, groups.world.rank)
    events.resume_after(briefing.step)
    return Backend(
        store=store,
        info=_info(briefing, options, groups, lambda candidates: newest_whole(registry, reader, candidates)),
        hparams=options.hparams,
        changed_hparams=briefing.changed_hparams,
        registry=registry,
        reader=reader,
        reports=reports,
        searcher=SingleTrial(options.max_length, reports),
        events=events,
        acknowledge_stop=lambda: None,
        flush=lambda: None,
        end=lambda ending: None,
    )


def _events(store: ObjectStore, options: Options, path: str, attempt: int, rank: int) -> EventSession:
    return EventSession(store, path, attempt=attempt, rank=rank, automatic=options.automatic_tensorboard)


def _objective(options: Options) -> Objective:
    return (options.keep.metric, options.keep.smaller_is_better) if options.keep else (None, True)


def _info(
    briefing: _Briefing, options: Options, groups: ProcessGroups, verify: Callable[[list[str]], str | None]
) -> ClusterInfo:
    def find_latest_checkpoint() -> str | None:
        if not briefing.candidates:
            return briefing.warm_start
        return briefing.candidates[0] if briefing.verified else verify(briefing.candidates)

    number = supervised.run_number(briefing.run)
    places: list[Any] = groups.world.allgather("core.init()", (groups.machine, os.uname().nodename))
    hosts = dict(sorted(places))
    return ClusterInfo(
        cluster_id=layout.CLUSTER_ID,
        task_id=briefing.run,
        allocation_id=f"{briefing.run}.{briefing.attempt}",
        run_name=briefing.run,
        attempt=briefing.attempt,
        agent_id=os.uname().nodename,
        slot_ids=list(range(groups.local.size)),
        container_addrs=list(hosts.values()) if len(hosts) > 1 else ["127.0.0.1"],
        container_slot_counts=[places.count(place) for place in hosts.items()],
        container_rank=groups.machine,
        _trial=TrialInfo(
            number,
            number,
            briefing.seed,
            options.hparams,
            _steps_completed=briefing.step or 0,
            _trial_run_id=briefing.attempt,
        ),
        _find_latest_checkpoint=find_latest_checkpoint,
    )


def _warn_if_storage_may_vanish(options: Options, store: ObjectStore) -> None:
    job = Holder.current().job
    if job and options.storage is None and not os.environ.get("DET_LITE_STORAGE"):
        logger.warning(
            "No storage is configured, so %s uses %s, which may not outlast the job. "
            "Set checkpoint_storage= or DET_LITE_STORAGE to a shared folder or a bucket.",
            job,
            store.url,
        )


def _announce(line: str) -> None:
    """Python drops INFO records unless logging is configured, and this line should still be seen."""
    is_chosen = logger.isEnabledFor(logging.INFO) or logging.getLogger("determined_lite").level
    if logger.hasHandlers() and is_chosen:
        logger.info("%s", line)
    else:
        print(line, file=sys.stderr, flush=True)
