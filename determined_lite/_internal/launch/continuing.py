"""Plans `det-lite continue`: the command, the hparams and the length with which a stored run goes on."""

import dataclasses
import logging
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import xxhash

from determined_lite import errors
from determined_lite._internal.backends.standalone.continuation import Continuation
from determined_lite._internal.backends.supervision import FORK_VARIABLE
from determined_lite._internal.checkpoint import names, resume_point
from determined_lite._internal.launch import overrides as config_options
from determined_lite._internal.launch.job import Job
from determined_lite._internal.launch.trial_job import TORCH_DISTRIBUTED, has_startup_hook, with_startup_hook
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, launches
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.legacy import entrypoints
from determined_lite._internal.search.plan import stored_config
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_LAUNCHERS = ("torchrun", "torch.distributed.run", "accelerate", "deepspeed", "srun", "mpirun")
_GIVE_COMMAND = "Give the command after `--`, as in: det-lite continue RUN -- python train.py"


def plan_continuation(
    store: ObjectStore, typed: str, config: Sequence[str], command: Sequence[str], name: str | None
) -> tuple[Job, int]:
    """Return the job, and how many ranks it needs. This writes nothing.

    A run goes on in place. A trial, a named checkpoint, or a run that is given a new `name` is forked.
    """
    log, named = _find(store, typed)
    state = log.state
    if not named and launches.seems_live(log.store, log.name, state):
        raise errors.RunInUse(f"Run {log.name!r} is running. End it first, with `det-lite stop --wait`.")
    if not (commit := named or resume_point.expected(state)):
        raise errors.CheckpointNotFound(f"Run {log.name!r} has no checkpoint to continue from.")
    provenance = _provenance(log, commit, is_named=bool(named))
    stored_command = _stored_command(log, provenance, is_needed=not command)

    hparams = provenance.get("hparams", state.about["hparams"])
    changes = config_options.parse(config, hparams)
    continuation = _with_length(log, _settings(log, hparams), changes)
    if is_retyped := bool(command):  # What the user has retyped counts for more than the stored value.
        stored = config_options.without_retyped(continuation.stored, stored_command, command)
        continuation = continuation._replace(stored=stored)
    command, in_command = config_options.rewritten(command or stored_command, changes.hparams)
    if unreachable := [key for key in changes.hparams if key not in in_command]:
        _check_reach(log, "hparams", unreachable[0], "hparams from ctx.hparams or from the cluster info")
    continuation = continuation._replace(overrides=config_options.nested(changes.hparams, hparams))
    if command != stored_command and not continuation.reads_hparams:
        continuation = continuation._replace(stored={})  # Other hparams may follow from the new options.
    _check_environment(log, continuation.config)

    folder = provenance.get("start_directory") or provenance.get("directory") or os.getcwd()
    if not os.path.isdir(folder):
        raise errors.Error(f"Run {log.name!r} ran in {folder}, which does not exist on this machine.")
    if state.completed and not (config or named or is_retyped or continuation.experiment):
        logger.warning(
            "Run %r is complete. To train it further, give a greater length with --config.", log.name
        )
    environment = {}
    if named or state.about.get("experiment") or name not in (None, log.name):
        name = name or _fork_name(log.name, named, config)
        environment[FORK_VARIABLE] = names.url(log.store, commit.uuid)
    if continuation.experiment:
        entrypoint = continuation.config.get("entrypoint", "")
        launcher = None if entrypoints.trial_class(entrypoint) else entrypoints.launcher(entrypoint)
        if launcher in ("deepspeed", "torch_distributed") and not is_retyped:
            # The script may need its variables. If there are several ranks, the supervisor starts them.
            module = f"determined_lite.launch.{launcher}"
            command = [sys.executable, "-m", module, "--nproc-per-node=1", "--", *command]
    job = Job(
        command=command,
        as_determined=provenance.get("as_determined", False),
        run=name or log.name,
        storage=log.store,
        environment=environment,
        folder=folder,
        continuation=continuation._asdict(),
    )
    return job, 1 if provenance.get("spawned") else provenance.get("ranks", 1)


def _find(store: ObjectStore, typed: str) -> tuple[RunLog, Commit | None]:
    try:
        return names.find_run(store, typed)[1], None
    except errors.RunNotFound:
        if not names.is_label(typed):
            raise
    return names.find_resume_point(store, typed)


def _provenance(log: RunLog, commit: Commit, *, is_named: bool) -> dict[str, Any]:
    """That of the last attempt that trained. A later one may have been an evaluation, by another script."""
    later = [] if is_named or log.state.is_rewound else log.state.attempts[commit.attempt :]
    trained = [attempt.number for attempt in later if (attempt.end or {}).get("trained") is not False]
    found = (read_provenance(log.store, log.name, number) for number in reversed([commit.attempt, *trained]))
    return next(filter(None, found), {})


def _stored_command(log: RunLog, provenance: dict[str, Any], *, is_needed: bool) -> list[str]:
    if not provenance or not log.state.about.get("identity"):
        if is_needed:
            raise errors.Error(f"The record of run {log.name!r} names no script to start. {_GIVE_COMMAND}")
        return []
    _, *arguments = provenance["command"]
    if is_needed and (masked := next((word for word in arguments if secrets.MASK in word), None)):
        flag = arguments[arguments.index(masked) - 1] + " " if masked == secrets.MASK else ""
        raise errors.Error(
            f"The command of run {log.name!r} had a secret, which was not stored: {flag}{masked}. "
            f"`det-lite show` prints the rest. {_GIVE_COMMAND}"
        )
    python = provenance.get("executable", "")
    return [python if os.path.exists(python) else sys.executable, *arguments]


def _settings(log: RunLog, hparams: dict[str, Any]) -> Continuation:
    """What the run was last given by its search, or by an earlier continuation."""
    about = log.state.about
    earlier = about.get("continued", {})
    length, stop_at = earlier.get("max_length"), earlier.get("stop_at")
    config: dict[str, Any] = {}
    if experiment := about.get("experiment") or earlier.get("experiment"):
        search = ExperimentLog(log.store, experiment).state
        config = stored_config(search.about) if search.about else {}
        if config and not earlier:
            plan = search.plan
            last_rung = max((time for bracket in plan.brackets for time in bracket.rungs), default=None)
            length = (plan.unit, full) if (full := plan.length or last_rung) else None
            stop_at = (plan.time_metric, last_rung) if plan.time_metric and last_rung else None
    reads_hparams = bool(_reads(log, "hparams"))
    return Continuation(log.name, hparams, {}, reads_hparams, length, stop_at, experiment, config)


def _with_length(log: RunLog, given: Continuation, changes: config_options.Overrides) -> Continuation:
    length, stop_at = given.max_length, given.stop_at
    if changes.length:
        unit, number = changes.length
        if stop_at is None:
            _check_reach(log, "length", "searcher.max_length", "length from ctx.searcher.operations()")
        length = (unit or (length[0] if length else None), number)
        # A search that counts time in another unit than the length cannot say where the new end is.
        is_same_scale = stop_at and given.max_length and given.max_length[1] == stop_at[1]
        stop_at = (stop_at[0], number) if stop_at and is_same_scale else None
    if changes.max_time:
        if given.stop_at is None:
            raise ValueError(f"No search stopped run {log.name!r} at a max_time. Use searcher.max_length.")
        if length and not changes.length and length[1] == given.stop_at[1]:
            length = (length[0], changes.max_time)
        stop_at = (given.stop_at[0], changes.max_time)
    elif changes.hparams and stop_at and log.state.completed and _has_reached(log, stop_at[0], stop_at[1]):
        stop_at = None  # It is past that point, so one of the new hparams has to be its length.
    searcher = {key: value for key, value in given.config.get("searcher", {}).items() if value is not None}
    if length and (searcher.get("max_length") or changes.length):
        searcher["max_length"] = {length[0]: length[1]} if length[0] else length[1]
    if stop_at and "max_time" in searcher:
        searcher["max_time"] = stop_at[1]
    config = {**given.config, "searcher": searcher} if searcher else given.config
    return given._replace(max_length=length, stop_at=stop_at, config=config)


def _has_reached(log: RunLog, metric: str, limit: int) -> bool:
    ends = [attempt.end for attempt in log.state.attempts if attempt.end]
    times = (end.get("validation", {}).get(metric, end.get("steps_completed")) for end in ends)
    return any(isinstance(time, int | float) and time >= limit for time in times)


def _reads(log: RunLog, what: str) -> bool | None:
    """Whether the script took its hparams, or its length, from us. None if no attempt has recorded that."""
    *earlier, last = log.state.attempts
    ends = [it.end or {} for it in earlier]
    ends.append(last.end or heartbeat.read_heartbeat(log.store, log.name, last.number))
    known = [what in end["reads"] for end in ends if "reads" in end]
    if not known and log.state.about.get("experiment"):
        return True  # Its search has checked that.
    return any(known) if known else None


def _check_reach(log: RunLog, what: str, key: str, source: str) -> None:
    if (reads := _reads(log, what)) is None:
        raise errors.Error(
            f"The record of run {log.name!r} does not say whether --config {key} would reach its script. "
            "Run `det-lite continue` once without --config, which finds that out."
        )
    if not reads:
        raise errors.Error(
            f"--config {key} cannot reach the script of run {log.name!r}, which does not take its {source}. "
            f"Does it have an option for that? {_GIVE_COMMAND} --steps 2000"
        )


def _check_environment(log: RunLog, config: dict[str, Any]) -> None:
    variables = config.get("environment", {}).get("environment_variables", {})
    if missing := [name for name in variables if name not in os.environ]:
        raise errors.Error(
            f"The experiment file set {', '.join(missing)} for run {log.name!r}. Such values may be secret "
            "and are not stored, so set them in this shell first."
        )
    if secrets.MASK in repr(config.get("data")):
        raise errors.Error(
            f"The `data` of the experiment of run {log.name!r} holds a secret, which was not stored. Start "
            "the script with `det-lite run --fork` instead."
        )


def _fork_name(run: str, commit: Commit | None, config: Sequence[str]) -> str:
    """The same command gives the same name, and so continues its fork."""
    differences = [*([commit.uuid] if commit else []), *sorted(secrets.mask_arguments(config))]
    tag = f"-{xxhash.xxh32_hexdigest(repr(differences).encode())[:6]}" if differences else ""
    return f"{run}-continued{tag}"


def ranks_per_node(command: Sequence[str], ranks: int, nodes: int | None) -> int | None:
    """How many ranks torchrun has to start on each machine. None if the command is started as it is."""
    words = [word for word in command[:3] if not word.startswith("determined_lite.")]
    if ranks == 1 or any(word.endswith(_LAUNCHERS) for word in words):
        return None
    machines = nodes or slurm.node_count()
    if ranks % machines:
        raise ValueError(f"The run had {ranks} ranks, which {machines} machines cannot share evenly.")
    return ranks // machines


def after_startup_hook(job: Job, nodes: int | None) -> Job:
    """The job of a search's trial sources the experiment's hook. On one machine it does so only once."""
    folder, command, ranks = pathlib.Path(job.folder or "."), job.command, job.nproc_per_node
    if not (job.continuation and job.continuation["experiment"] and has_startup_hook(folder)):
        return job
    if ranks and (nodes or slurm.node_count()) == 1:
        command, ranks = [*TORCH_DISTRIBUTED, f"--nproc-per-node={ranks}", "--", *command], None
    command = with_startup_hook(list(command), folder, is_aliased=job.as_determined)
    return dataclasses.replace(job, command=command, nproc_per_node=ranks)
