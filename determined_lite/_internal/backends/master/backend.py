"""The backend of a Determined task."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.base import Backend, Options
from determined_lite._internal.backends.master import storage
from determined_lite._internal.backends.master.errors import APIException, MasterNotFoundException
from determined_lite._internal.backends.master.outbox import Outbox, PendingRequest
from determined_lite._internal.backends.master.preemption import Preemption
from determined_lite._internal.backends.master.registry import MasterRegistry
from determined_lite._internal.backends.master.reports import MasterReports
from determined_lite._internal.backends.master.searcher import MasterSearcher, configured_length
from determined_lite._internal.backends.master.session import Session, is_unknown_call
from determined_lite._internal.backends.master.transport import encode
from determined_lite._internal.backends.standalone.backend import open_standalone
from determined_lite._internal.media.trial import TrialMedia
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record import layout, preparation
from determined_lite._internal.record.runs.hparams import merge
from determined_lite._internal.schedulers.determined import Task, describe_task
from determined_lite._internal.stopping.deadline import was_set_and_passed
from determined_lite._internal.stopping.interruptions import Ending, Interruptions, StopReason
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.paths import get_sync_path
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)

_CALL = "core.init()"


class _Decision(NamedTuple):
    """The chief sends this to the other ranks at start-up."""

    warm_start: str | None
    verified: str | None  # the latest checkpoint, if the chief has checked it for everyone


class _Link:
    """Holds one rank's session with the master, its outbox and its preemption poll."""

    def __init__(self, info: ClusterInfo, groups: ProcessGroups, interruptions: Interruptions) -> None:
        self.session = Session(info)
        self._info = info
        self._groups = groups
        self._interruptions = interruptions
        self._preemption: Preemption | None = None
        self.outbox = Outbox(Session(info), interruptions)

    def listen(self) -> None:
        """Start polling the master for a stop request. All ranks call this."""

        def start() -> bool:
            self._preemption = Preemption(self._info, self.outbox, self._interruptions)
            return self._preemption.start()

        if self._groups.world.run_on_chief(_CALL, start):
            self._interruptions.request_stop(StopReason.MASTER)

    def acknowledge(self) -> None:
        if self._preemption is not None:
            self._preemption.acknowledge()

    def end(self, ending: Ending, store: ObjectStore) -> None:
        try:
            if self._preemption is not None:
                self._preemption.note_ending(ending)
            self.outbox.drain()
        finally:
            unsent = self.close()
            if unsent or self.outbox.refused:
                self._store_unsent([*self.outbox.refused, *unsent], store)
        if unsent:  # Exit code 0 would tell the master that no report is missing.
            raise MasterNotFoundException(f"{len(unsent)} report(s) never reached the master.")

    def close(self) -> list[PendingRequest]:
        if self._preemption is not None:
            self._preemption.close()
        self.session.close()
        return self.outbox.close()

    def _store_unsent(self, requests: list[PendingRequest], store: ObjectStore) -> None:
        key = f"{layout.UNSENT}/{self._info.run_name}.{self._info.attempt}.{os.urandom(4).hex()}.jsonl"
        lines = (encode({"path": f"/api/v1{request.path}", "body": request.body}) for request in requests)
        store.put(key, b"\n".join(lines) + b"\n")
        logger.error(
            "%d report(s) did not reach the master, and are kept in %s/%s", len(requests), store.url, key
        )


def open_master(task: Task, options: Options, groups: ProcessGroups, interruptions: Interruptions) -> Backend:
    info = describe_task(task)
    link = _Link(info, groups, interruptions)
    try:
        if task.trial is None:
            return _open_other_task(task, link, options, groups, interruptions)
        return _TrialBackend(task, info, link, options, groups)
    except BaseException:
        link.close()
        raise


def _open_other_task(
    task: Task, link: _Link, options: Options, groups: ProcessGroups, interruptions: Interruptions
) -> Backend:
    """Use the standalone backend for a notebook, shell or command.

    The master stores no run for these tasks, and preempts only generic ones.
    """
    link.listen()
    backend = open_standalone(options, groups, interruptions)

    about_task = {name: value for name, value in task.cluster.items() if name not in ("run_name", "attempt")}
    backend.info = dataclasses.replace(backend.info, **about_task)
    backend.on_acknowledge(link.acknowledge)
    backend.on_end(lambda ending, _: link.end(ending, backend.store))
    return backend


class _TrialBackend(Backend):
    registry: MasterRegistry
    reports: MasterReports

    def __init__(
        self, task: Task, info: ClusterInfo, link: _Link, options: Options, groups: ProcessGroups
    ) -> None:
        trial, rank = info.trial, groups.world.rank
        configured = storage.experiment_config(task)
        location = configured if options.storage is None else options.storage
        if location is None:
            raise errors.Error("The experiment's config has no checkpoint_storage. Pass one to core.init().")
        super().__init__(storage.open_in_task(location, task), merge(options.hparams, trial.hparams))
        # The master's TensorBoard reads the experiment's storage, wherever the checkpoints go.
        is_apart = configured is not None and location is not configured
        events_store = storage.open_in_task(configured, task) if is_apart else self.store
        sync_path = get_sync_path(info.cluster_id, trial.experiment_id, trial.trial_id)
        self.events = EventSession(
            events_store,
            sync_path.as_posix(),
            attempt=info.attempt,
            rank=rank,
            automatic=options.automatic_tensorboard,
        )
        self._link = link
        session, outbox = link.session, link.outbox
        self.reports = reports = MasterReports(info, session, outbox, is_chief=rank == 0)
        self.registry = MasterRegistry(info, self.store, groups, session, outbox, reports, self.events)
        self.searcher = MasterSearcher(trial, options.max_length, session, outbox, reports, link.acknowledge)
        self.on_acknowledge(link.acknowledge)
        points = self.registry.resume_points

        def begin() -> _Decision:
            if was_set_and_passed(os.environ, time.time()):
                raise errors.Error(
                    "DET_LITE_DEADLINE has passed, and the master would restart this trial after each step. "
                    "Move or remove that variable in the experiment's config, and continue the experiment."
                )
            _warn_of_ignored_options(options, trial._config)
            if configured is not None:
                events_store.make_public_root()  # All the cluster's users write there.
            events_store.share_folders([sync_path.parents[2].as_posix()])
            preparation.share_folders(self.store)
            reports.media = TrialMedia(self.store, info.run_name)
            self.registry.storage_id = _register(
                session, trial.trial_id, storage.config_for_master(location, self.store)
            )
            warm_start = points.choose_warm_start(options.warm_start)
            points.use_warm_start(warm_start)
            latest = info.latest_checkpoint
            # Verify on the chief, or every rank would read the whole checkpoint to verify it. A checkpoint
            # from save() is skipped, because resume() verifies it while loading.
            checks_now = latest is not None and groups.world.size > 1 and points.kind_of(latest) != "state"
            return _Decision(warm_start, points.latest() if checks_now else None)

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(points.reader.forget)
            decision = groups.world.run_on_chief(_CALL, begin)
            link.listen()
            on_failure.pop_all()
        points.use_warm_start(decision.warm_start)
        resumes = info.latest_checkpoint is not None and decision.warm_start is None
        self.events.resume_after(step := trial._steps_completed if resumes else None)
        if reports.media:
            reports.media.resume_after(step)
        self.info = _seen_by_script(info, self.hparams, lambda: decision.verified or points.latest())

    def flush(self) -> None:
        try:
            self._link.outbox.drain()
        finally:
            if self.reports.media:
                self.reports.media.flush()

    def _close(self, ending: Ending) -> None:
        if self.reports.media:
            self.reports.media.stop()
        self._link.end(ending, self.store)
        # A resumed attempt may have made its usable validations earlier.
        if self.reports.asha and ending.outcome == "completed" and not self.info.trial._steps_completed:
            self.reports.asha.check_scored()


def _seen_by_script(
    info: ClusterInfo, hparams: dict[str, Any], find_latest: Callable[[], str | None]
) -> ClusterInfo:
    trial = dataclasses.replace(info.trial, hparams=hparams)
    return dataclasses.replace(info, _trial=trial, _find_latest_checkpoint=find_latest)


def _register(session: Session, trial_id: int, storage: dict[str, Any]) -> int | None:
    try:
        reply = session.call("POST", "/runs/start", {"runId": trial_id, "checkpointStorage": storage})
    except APIException as error:
        if not is_unknown_call(error):
            raise
        return None
    return reply.get("storageId")


def _warn_of_ignored_options(options: Options, config: dict[str, Any]) -> None:
    given = {
        "run": options.run is not None,
        "resume": options.resume != "auto",
        "allow_changed_hparams": options.allow_changed_hparams,
        "keep": options.keep is not None,
        "max_length": options.max_length is not None and configured_length(config) is not None,
        "DET_LITE_STORAGE": options.storage is None and bool(os.environ.get("DET_LITE_STORAGE")),
    }
    if ignored := [name for name, is_given in given.items() if is_given]:
        logger.warning(
            "On a Determined cluster the master and the experiment's config decide which run this is, how "
            "long it is, and which checkpoints are kept and where. Ignored: %s.",
            ", ".join(ignored),
        )
