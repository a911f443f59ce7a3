"""Runs in a supervised script. It claims the launcher's run and answers `get_cluster_info()`."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.base import Backend, Options
from determined_lite._internal.backends.reads import WatchedTrialInfo
from determined_lite._internal.backends.standalone.continuation import Continuation
from determined_lite._internal.backends.standalone.lasting_storage import TemporaryStorage
from determined_lite._internal.backends.standalone.search_trial import SearchTrial
from determined_lite._internal.backends.supervision import FORK_VARIABLE, AttemptRef, LaunchConfig
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.fork import Parent, parent_to_copy
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.resume_point import ResumePoints, candidates
from determined_lite._internal.record import layout
from determined_lite._internal.record.ids import experiment_of, id_of, trial_id_in_script
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import launches, restarts
from determined_lite._internal.record.runs.claim import Claim, Request, claim_run
from determined_lite._internal.record.runs.hparams import merge
from determined_lite._internal.schedulers import torchrun
from determined_lite._internal.stopping.interruptions import Ending, StopReason
from determined_lite._internal.storage.locate import location_text, open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import hydra_job
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)

_REFUSALS = (
    errors.HparamsChanged,
    errors.NewerFormat,
    errors.RecordCorrupt,
    errors.RunExists,
    errors.RunInUse,
    errors.RunNotFound,
    TemporaryStorage,
)


class _Answer(NamedTuple):
    """The value that `latest_checkpoint` returned before `core.init()`, and the run that it was for."""

    url: str
    run: str
    checkpoint: str | None


class _InfoCache:
    """Holds the `ClusterInfo` that this process has given to the script."""

    info: ClusterInfo | None = None
    predicted: ClusterInfo | None = None
    early_answer: _Answer | None = None


def overridden(options: Options, launch_config: LaunchConfig) -> Options:
    return options._replace(
        run=launch_config.run or options.run, storage=launch_config.storage or options.storage
    )


def search_trial(launch_config: LaunchConfig) -> SearchTrial | None:
    described = launch_config.read_trial()
    return None if described is None else SearchTrial(described)


@contextlib.contextmanager
def reporting_refusals(launch_config: LaunchConfig | None) -> Iterator[None]:
    """Tell the supervisor, if there is one, of an error that a restart would only repeat."""
    try:
        yield
    except _REFUSALS as error:
        if launch_config:
            launch_config.report("refused", error=str(error))
        raise


def claim(store: ObjectStore, request: Request, launch_config: LaunchConfig) -> Claim:
    """Begin an attempt of the run that the launcher started this script for."""
    with reporting_refusals(launch_config):
        # Only the script's first core.init() gets the launcher's run.
        if launch_config.read_reports().attempts:
            return claim_run(store, request)
        name = request.name or _known_run(store, request, launch_config)
        if name is None and hydra_job.in_multirun():  # The sweep chooses the run of each of its jobs.
            return claim_run(store, request)
        if name is None:
            return _claim_for_command(store, request, launch_config)
        if launch_config.restarted and name == launch_config.known_run:
            request = _continuing(request)
        return _claim_named(store, dataclasses.replace(request, name=name), launch_config)


def _known_run(store: ObjectStore, request: Request, launch_config: LaunchConfig) -> str | None:
    """The run that an earlier child of this launch chose, unless the script has moved on to another."""
    name = launch_config.known_run
    if name and launch_config.restarted and (log := RunLog(store, name)).state.attempts:
        return name if restarts.own_run([log], request.hparams, fresh=request.resume == "never") else None
    return name


def _continuing(request: Request) -> Request:
    """A restart continues its run, even where `resume=` would refuse a first start."""
    return dataclasses.replace(request, resume="auto")


def _claim_for_command(store: ObjectStore, request: Request, launch_config: LaunchConfig) -> Claim:
    launch, fresh = launch_config.identity, request.resume == "never"
    taken: set[str] = set()
    while True:
        choice = launches.choose_run(
            store, launch, launch_config.earlier_prefix, hparams=request.hparams, fresh=fresh, taken=taken
        )
        chosen = request
        if choice.requeued:
            chosen = _continuing(request)
        elif choice.is_new and request.resume != "must":
            # Fail if another launch has just taken this name.
            chosen = dataclasses.replace(request, resume="never")
        try:
            claimed = _claim_named(store, dataclasses.replace(chosen, name=choice.name), launch_config)
        except (errors.RunInUse, errors.RunExists):
            taken.add(choice.name)
            continue
        restarts.announce_edits(choice.name, choice.changed)
        if near := choice.near_match:
            cause = "is live" if near in taken else "is unfinished, but its files or hparams differ"
            logger.warning("Starting a new run. Run %r %s. To continue it, pass --run %s.", near, cause, near)
        return claimed


def _claim_named(store: ObjectStore, request: Request, launch_config: LaunchConfig) -> Claim:
    assert request.name is not None
    state = RunLog(store, request.name).state
    # A new fork is copied first, so that one restart corrects everything.
    answer = None if launch_config.identity.is_fork and not state.attempts else _InfoCache.early_answer
    if answer and answer[:2] != (store.url, request.name) and (answer.checkpoint or state.checkpoints):
        launch_config.report("correction", run=request.name, storage=location_text(store))
        raise SystemExit(
            f"latest_checkpoint was read before core.init() chose run {request.name!r} in {store.url}, "
            "so the script has to start again. Pass --run and --storage to det-lite to save this step."
        )
    about: dict[str, Any] = {} if state.attempts else {"seed": launch_config.seed}
    launch = launch_config.identity.with_current_digests()  # Files may have changed before a restart.
    return claim_run(store, dataclasses.replace(request, launch=launch, about={**about, **request.about}))


def restart_if_misinformed(launch_config: LaunchConfig, log: RunLog) -> None:
    """Start a new fork's script again if what it was told before `core.init()` did not reflect the parent."""
    predicted, answer = _InfoCache.predicted, _InfoCache.early_answer
    lacks_checkpoint = answer and (answer.checkpoint is None or answer[:2] != (log.store.url, log.name))
    has_own_seed = launch_config.read_trial() is not None
    if lacks_checkpoint or (
        predicted and not has_own_seed and predicted.trial.trial_seed != log.state.about["seed"]
    ):
        launch_config.report("correction", run=log.name, storage=location_text(log.store))
        raise SystemExit(
            f"The cluster info was read before core.init() made the fork {log.name!r}, so the script has to "
            "start again. Pass --fork and --storage to det-lite to save this step."
        )


def report_held(
    launch_config: LaunchConfig, store: ObjectStore, run: str, attempt: int, backlog_id: str | None
) -> None:
    launch_config.report("held", held=AttemptRef(run, location_text(store), attempt), backlog_id=backlog_id)


def attach(backend: Backend, launch_config: LaunchConfig, *, is_chief: bool) -> None:
    """Let `get_cluster_info()` describe `backend`, and tell the supervisor how it ends."""
    if _InfoCache.predicted is not None:
        # Update the predicted info in place, because the script may still refer to it.
        vars(_InfoCache.predicted).update(vars(backend.info))
    _InfoCache.info, _InfoCache.predicted, _InfoCache.early_answer = backend.info, None, None

    def report_end(ending: Ending, error: BaseException | None) -> None:
        if isinstance(error, errors.Superseded):
            launch_config.report("refused", error=str(error))
        elif error is None:
            orderly = any(ending[:2] == reason.ending[:2] for reason in StopReason)
            launch_config.report("ended", outcome=ending.outcome, reason=ending.reason, orderly=orderly)

    if is_chief:
        backend.on_end(report_end)
    else:
        info, folder = backend.info, backend.registry.backlog.folder
        report_held(
            launch_config, backend.store, info.run_name, info.attempt, folder.attempt_id if folder else None
        )


def cluster_info() -> ClusterInfo | None:
    """Return `ctx.info`, or a prediction of it before `core.init()`. Return None if unsupervised."""
    if _InfoCache.info is None and (launch_config := LaunchConfig.received()):
        _InfoCache.info = _InfoCache.predicted = _predict_info(launch_config)
    return _InfoCache.info


def _predict_info(launch_config: LaunchConfig) -> ClusterInfo:
    held = next(iter(launch_config.read_reports().attempts), None)  # The chief may have claimed the run.
    store = open_store(held.storage if held else launch_config.storage or launch_config.known_storage)
    if name := held.run if held else launch_config.known_run:
        run = name
    elif name := launch_config.run or os.environ.get("DET_LITE_RUN"):
        run = launches.run_of_task(store, name, None)
    else:
        launch = launch_config.identity.forked(os.environ.get(FORK_VARIABLE))
        run = launches.choose_run(store, launch, launch_config.earlier_prefix).name
    log = RunLog(store, run)
    parent: Parent | None = None
    with contextlib.suppress(errors.Error, ValueError):  # core.init() reports what is wrong.
        parent = parent_to_copy(store, os.environ.get(FORK_VARIABLE) or None, run, log.state)
    origin = parent.log if parent else log
    seed = origin.state.about.get("seed", launch_config.seed)
    trial_id = trial_id_in_script(origin.name, origin.state.about)
    attempt = held.attempt if held else len(log.state.attempts) + 1

    trial = search_trial(launch_config)

    def find_latest_checkpoint() -> str | None:
        if parent:
            source, uuid = parent.log.store, parent.checkpoints()[-1].uuid
            _InfoCache.early_answer = _Answer(store.url, run, uuid)
            return uuid if source is store else names.url(source, uuid)
        reader = CheckpointReader(Catalog(store, {run: log}))
        try:
            found = ResumePoints(reader, [commit.uuid for commit in candidates(log.state)]).latest()
        finally:
            reader.forget()
        _InfoCache.early_answer = _Answer(store.url, run, found)
        return found or (trial.spec.warm_start if trial else None)

    local_size = torchrun.local_size(os.environ)
    machines = torchrun.cross_size(os.environ)
    predicted = ClusterInfo(
        cluster_id=layout.CLUSTER_ID,
        task_id=run,
        allocation_id=f"{run}.{attempt}",
        run_name=run,
        attempt=attempt,
        agent_id=os.uname().nodename,
        slot_ids=list(range(local_size)),
        # Only the chief's address is known before the ranks meet.
        container_addrs=[torchrun.master_host(os.environ) or "127.0.0.1", *[""] * (machines - 1)],
        container_slot_counts=[local_size] * machines,
        container_rank=torchrun.cross_rank(os.environ),
        _trial=WatchedTrialInfo(trial_id, id_of(experiment_of(run, log.state.about)), seed, {}),
        _find_latest_checkpoint=find_latest_checkpoint,
    )
    if trial:
        predicted = trial.described(predicted, trial.spec.hparams, id_of(trial.spec.experiment))
    if continuation := Continuation.received(launch_config):
        predicted = continuation.described(predicted, merge(continuation.stored, continuation.overrides))
    return predicted
