"""The backend that needs no master. The chief claims a run and sends its details to the other ranks."""

import contextlib
import dataclasses
import functools
import logging
import os
import sys
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends import reads
from determined_lite._internal.backends.base import Backend, Options
from determined_lite._internal.backends.single_trial import SingleTrial
from determined_lite._internal.backends.standalone import forking, supervised
from determined_lite._internal.backends.standalone.continuation import Continuation
from determined_lite._internal.backends.standalone.lasting_storage import check_storage_lasts
from determined_lite._internal.backends.standalone.reports import FollowerReports, RunReports
from determined_lite._internal.backends.standalone.search_trial import (
    SearchTrial,
    TrialFollowerReports,
    TrialReports,
)
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.checkpoint import fork, resume_point, retention
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.holds import Holds
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, RunRegistry
from determined_lite._internal.checkpoint.resume_point import ResumePoints
from determined_lite._internal.hooks import attached
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record import ids, layout
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.local_backlog import LocalBacklog, attempt_id
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import hparams, launches
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.record.runs.claim import Claim, Request, claim_run, is_for_another_call
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.search.trial import TrialLog
from determined_lite._internal.stopping.interruptions import Ending, Interruptions, StopReason
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)

_CALL = "core.init()"


class _Decision(NamedTuple):
    """The chief sends this to the other ranks at start-up."""

    run: str
    trial_id: int
    experiment: str
    attempt: int
    seed: int
    changed_hparams: hparams.Changes
    tensorboard: str
    step: int | None  # the step that the attempt expects to continue from
    latest_step: int | None  # the step of `latest_checkpoint`
    candidates: list[str]  # the candidates for `latest_checkpoint`, newest first
    verified: bool  # whether the first candidate has been verified
    warm_start: str | None


def open_standalone(options: Options, groups: ProcessGroups, interruptions: Interruptions) -> Backend:
    config = LaunchConfig.received()
    trial = supervised.search_trial(config) if config else None
    if config:
        options = supervised.overridden(options, config)
    if trial:
        options = trial.overridden(options)
    if continuation := Continuation.received(config):
        options = continuation.overridden(options)
    backend = (
        _ChiefBackend(options, groups, trial, interruptions, config)
        if groups.world.rank == 0
        else _FollowerBackend(options, groups, trial)
    )
    if config:
        supervised.attach(backend, config, is_chief=groups.world.rank == 0)
    return backend


class _StandaloneBackend(Backend):
    def __init__(self, options: Options, groups: ProcessGroups, trial: SearchTrial | None) -> None:
        super().__init__(open_store(options.storage), options.hparams)
        self._options = options
        self._groups = groups
        self._trial = trial
        self._continuation = Continuation.received(LaunchConfig.received())
        self._backlog = LocalBacklog(self.store)

    def _use_backlog(self, id: str) -> None:
        self._backlog.use_folder(id, self._groups.world.rank)
        self._backlog.outlast_outages(shows_them=self._groups.local.rank == 0)

    def _recover(self, registry: CheckpointRegistry, log: RunLog | None) -> list[str]:
        """Commit the saves that an earlier attempt left on these machines. All ranks call this."""
        registry.backlog = self._backlog
        if not self.store.outages:
            return []
        from determined_lite._internal.checkpoint.local.recovery import recover

        return recover(registry, log, self._groups.world)

    def note_hparams_read(self) -> None:
        reads.note_hparams()

    def _adopt(self, decision: _Decision) -> None:
        """Build `info` from the chief's decision. This is a collective, so all ranks call it."""
        self.changed_hparams = decision.changed_hparams
        self.info = _info(decision, self._options, self._groups, self.registry.resume_points)
        if trial := self._trial:
            self.info = trial.described(self.info, self.hparams, ids.id_of(trial.spec.experiment))
        if self._continuation:
            self.info = self._continuation.described(self.info, self.hparams)


class _FollowerBackend(_StandaloneBackend):
    """A rank other than the chief. It stores its own files, and only reads the record."""

    def __init__(self, options: Options, groups: ProcessGroups, trial: SearchTrial | None) -> None:
        super().__init__(options, groups, trial)
        try:
            self._join()
        except BaseException:
            self._backlog.close()
            raise

    def _join(self) -> None:
        options, groups, trial = self._options, self._groups, self._trial
        run, backlog_id = groups.world.run_on_chief(_CALL, _chief_only)
        self._use_backlog(backlog_id)
        reader = CheckpointReader(Catalog(self.store), Holds(groups), machine=groups.machine)
        self._recover(CheckpointRegistry(ResumePoints(reader), run), None)
        decision: _Decision = groups.world.run_on_chief(_CALL, _chief_only)
        reader.warm_start = decision.warm_start
        self.registry = CheckpointRegistry(ResumePoints(reader, decision.candidates), decision.run)
        self.registry.backlog = self._backlog
        self.reports = (
            TrialFollowerReports(self.store, decision.run, trial)
            if trial
            else FollowerReports(self.store, decision.run, retention.objective(options.keep))
        )
        self.searcher = SingleTrial(options.max_length, self.reports)
        self.events = _events(self.store, options, decision.tensorboard, decision.attempt, groups.world.rank)
        self.events.resume_after(decision.step)
        self._adopt(decision)

    def flush(self) -> None:
        """Do nothing, because only the chief stores reports."""

    def _close(self, ending: Ending) -> None:
        """The chief records the outcome."""
        self._backlog.close()


def _chief_only() -> Any:
    raise AssertionError("run_on_chief() runs its work on the chief alone")


class _ChiefBackend(_StandaloneBackend):
    registry: RunRegistry
    reports: RunReports

    def __init__(
        self,
        options: Options,
        groups: ProcessGroups,
        trial: SearchTrial | None,
        interruptions: Interruptions,
        config: LaunchConfig | None,
    ) -> None:
        super().__init__(options, groups, trial)
        self._has_begun = False
        try:
            groups.world.run_on_chief(_CALL, lambda: self._begin(interruptions, config))
            recovered = self._recover(self.registry, self._attempt.log)
            self._adopt(groups.world.run_on_chief(_CALL, lambda: self._choose_start(recovered)))
        except BaseException as error:
            if self._has_begun:
                self.registry.reader.forget()
                with contextlib.suppress(errors.Error):
                    self._close(Ending.failed(error))
            self._backlog.close()
            raise

    def flush(self) -> None:
        self.reports.flush()

    def open_log(self) -> RunLog:
        return self._attempt.log

    def note_save_wait(self, seconds: float) -> None:
        self._attempt.summary["save_seconds"] = self._attempt.summary.get("save_seconds", 0.0) + seconds
        self._attempt.summary["reads"] = reads.so_far()

    def _begin(self, interruptions: Interruptions, config: LaunchConfig | None) -> tuple[str, str]:
        """Claim the run. Return its name, and the id of this attempt's local folders."""
        options, trial = self._options, self._trial
        if config and config.restarted:  # The storage is known to be right, so a failure is an outage.
            self._backlog.outlast_outages(shows_them=True)
        with supervised.reporting_refusals(config):
            check_storage_lasts(options, self.store)
        # Open the search's log first. If another worker now owns the trial, this raises before the claim can
        # evict that worker.
        search = TrialLog(self.store, trial.spec) if trial else None
        self._fork = forking.Request(self.store, options, config)
        self._claimed = claim = self._claim(config)
        self._attempt = attempt = Attempt(claim, interruptions)
        self._use_backlog(backlog_id := attempt_id(self.store, attempt.run, attempt.entry))
        spool = self._backlog.spool
        # Trials count from 1, so a run and an experiment of one name get different folders.
        self._tensorboard = trial.tensorboard if trial else layout.tensorboard(claim.name, "0")
        self.events = _events(self.store, options, self._tensorboard, attempt.number, rank=0)
        if trial and search:
            self.reports = TrialReports(
                attempt, self.events, spool, trial, search, interruptions, options.max_length
            )
            self.searcher = self.reports.search_client
        else:
            self.reports = RunReports(attempt, self.events, retention.objective(options.keep), spool)
            self.searcher = SingleTrial(options.max_length, self.reports, self.reports.note_searcher_metric)
        self.registry = RunRegistry(
            attempt, self.reports, Holds(self._groups), options.keep, must_resume=options.resume == "must"
        )
        self.registry.retention.experiment_keep = trial.keep if trial else None
        self.reports.on_validation = functools.partial(self._note_validation, interruptions)
        self._has_begun = True
        attempt.start()
        if parent := self._fork.parent:
            fork.copy_parent(parent, attempt, self.reports.inherit)
            self.registry.resume_points.begin_at_copy()
            if config:
                supervised.restart_if_misinformed(config, attempt.log)
        self.reports.start()
        return claim.name, backlog_id

    def _note_validation(self, interruptions: Interruptions, row: MetricRow) -> None:
        self.registry.retention.note_validation(row)
        if self._continuation and self._continuation.is_at_end(row):
            interruptions.request_stop(StopReason.SEARCH)

    def _about(self) -> dict[str, Any]:
        """What the record says of this run's settings, besides its hparams."""
        trial, keep = self._trial, self._options.keep
        about = trial.about(keep) if trial else self._continuation.about() if self._continuation else {}
        objective = trial.objective if trial else retention.objective(keep)
        return {**about, "objective": objective} if objective[0] else about

    def _claim(self, config: LaunchConfig | None) -> Claim:
        options = self._options

        def check(name: str, log: RunLog) -> None:
            attached.check_run(options.hooks, name, log)
            self._fork.check(name, log)
            if self._trial and not self._trial.allows_changed_hparams:
                self._trial.refuse_edited_defaults(log, request.hparams)

        request = Request(
            name=options.run,
            identity=(identity := Identity.current()) and identity.forked(self._fork.name),
            hparams=hparams.for_record(options.hparams),
            choose_base=resume_point.expected_id,
            resume="auto" if self._fork.name and options.resume == "must" else options.resume,
            allow_changed_hparams=options.allow_changed_hparams,
            about=self._about(),
            check=check,
            is_known_exclusive=bool(self._trial and self._trial.spec.exclusive),
        )
        if options.run and options.run != options.run_argument:  # The name came from outside the script.
            if request.resume != "never":
                name = launches.run_of_task(self.store, options.run, request.hparams)
                request = dataclasses.replace(request, name=name)
            if is_for_another_call(self.store, request):
                request = dataclasses.replace(request, name=options.run_argument)
        if config is None:
            return claim_run(self.store, request)
        claim = supervised.claim(self.store, request, config.forked(self._fork.name))
        backlog_id = attempt_id(self.store, claim.name, claim.log.state.attempts[claim.attempt - 1])
        supervised.report_held(config, self.store, claim.name, claim.attempt, backlog_id)
        return claim

    def _choose_start(self, recovered: list[str]) -> _Decision:
        points, trial, claim = self.registry.resume_points, self._trial, self._claimed
        self.registry.start(recovered)
        warm_start = None if self._fork.name else self._options.warm_start
        points.use_warm_start(warm_start, is_pinned=bool(trial and trial.spec.warm_start))
        candidates = points.own()
        # resume() verifies what save() wrote as it loads, so reading that now would read it twice.
        verified = not points.own("state")
        if verified and candidates and (newest := points.latest()):
            candidates = [newest]
        step = points.start().step
        if isinstance(self.reports, TrialReports):
            self.reports.resume_search(step)
        latest = points.latest_unverified()
        origin, changes = forking.origin(claim, points.start().uuid)
        start = points.describe_start() + origin
        _announce(f"Run {claim.name}, attempt {claim.attempt}, in {self.store.url}: {start}")
        return _Decision(
            run=claim.name,
            trial_id=ids.trial_id_in_script(claim.name, claim.log.state.about),
            experiment=ids.experiment_of(claim.name, claim.log.state.about),
            attempt=claim.attempt,
            seed=claim.log.state.about["seed"],
            changed_hparams=changes,
            tensorboard=self._tensorboard,
            step=step,
            latest_step=latest.step,
            candidates=candidates,
            verified=verified,
            warm_start=points.reader.warm_start,
        )

    def _close(self, ending: Ending) -> None:
        self._attempt.summary["reads"] = reads.so_far()
        if ending == Ending("completed") and not self._trial and self.registry.leaves_training_unfinished():
            ending = Ending("preempted", "this attempt did not continue the unfinished training")
        with contextlib.ExitStack() as steps:  # The steps run in reverse order, even if some fail.
            steps.callback(self._backlog.close)
            steps.callback(self.registry.retention.stop)
            steps.callback(self._attempt.end, ending)
            steps.callback(self.reports.stop)
            if isinstance(self.reports, TrialReports):
                steps.callback(self.reports.search_client.stop, completed=ending.outcome == "completed")
            if ending.outcome != "failed":
                self.registry.retention.apply_at_end()


def _events(store: ObjectStore, options: Options, path: str, attempt: int, rank: int) -> EventSession:
    return EventSession(store, path, attempt=attempt, rank=rank, automatic=options.automatic_tensorboard)


def _info(decision: _Decision, options: Options, groups: ProcessGroups, points: ResumePoints) -> ClusterInfo:
    def find_latest_checkpoint() -> str | None:
        return decision.candidates[0] if decision.verified and decision.candidates else points.latest()

    places: list[Any] = groups.world.allgather(_CALL, (groups.machine, os.uname().nodename))
    hosts = dict(sorted(places))
    return ClusterInfo(
        cluster_id=layout.CLUSTER_ID,
        task_id=decision.run,
        allocation_id=f"{decision.run}.{decision.attempt}",
        run_name=decision.run,
        attempt=decision.attempt,
        agent_id=os.uname().nodename,
        slot_ids=list(range(groups.local.size)),
        container_addrs=list(hosts.values()) if len(hosts) > 1 else ["127.0.0.1"],
        container_slot_counts=[places.count(place) for place in hosts.items()],
        container_rank=groups.machine,
        _trial=reads.WatchedTrialInfo(
            decision.trial_id,
            ids.id_of(decision.experiment),
            decision.seed,
            options.hparams,
            _steps_completed=decision.latest_step or 0,
            _trial_run_id=decision.attempt,
        ),
        _find_latest_checkpoint=find_latest_checkpoint,
    )


def _announce(line: str) -> None:
    """Log the line, or print it if logging is not configured and would drop it."""
    is_chosen = logger.isEnabledFor(logging.INFO) or logging.getLogger("determined_lite").level
    if logger.hasHandlers() and is_chosen:
        logger.info("%s", line)
    else:
        print(line, file=sys.stderr, flush=True)
