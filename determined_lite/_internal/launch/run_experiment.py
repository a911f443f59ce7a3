"""Running an experiment file from this process, with its signals and scheduler; or submitting it to Slurm."""

import dataclasses
import importlib.util
import json
import logging
import os
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from determined_lite._internal.backends.standalone.lasting_storage import check_default_lasts
from determined_lite._internal.hooks import attached
from determined_lite._internal.launch import devices, slurm_allocation, slurm_submit, trial_job
from determined_lite._internal.launch.job import as_options
from determined_lite._internal.launch.search_worker import Ended, SearchWorker
from determined_lite._internal.launch.slurm_script import Resources, variable
from determined_lite._internal.launch.supervisor import run
from determined_lite._internal.schedulers import kubernetes, slurm
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.legacy import entrypoints
from determined_lite._internal.search.loading import ExperimentFile, load_experiment
from determined_lite._internal.stopping.exit_code import EXIT_CANCELLED, EXIT_PERMANENT, EXIT_PREEMPTED
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.launcher import forward_stop_requests
from determined_lite._internal.storage.locate import location_text
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_ARRAY_VARIABLE = "DET_LITE_ARRAY_WORKER"
_STARTS_RANKS = re.compile(r"launch|torchrun|distributed\.run|deepspeed|horovodrun|mpirun")

ONE_OF_SEVERAL = {_ARRAY_VARIABLE: "1"}
# A pod gets a copy of the experiment file, and this names the folder that the original's trials start in.
FOLDER_VARIABLE = "DET_LITE_EXPERIMENT_FOLDER"

Watch = Callable[[Ended | None], object]


def load(path: str, overrides: Sequence[str]) -> ExperimentFile:
    """Check all that can be checked before anything is stored or submitted."""
    file = load_experiment(path, overrides)
    if folder := os.environ.pop(FOLDER_VARIABLE, None):
        file = file._replace(folder=pathlib.Path(folder).absolute())
    attached.environment(file.config.hooks)
    trial_job.command_of(file)
    if file.ignored:
        logger.info("These keys have no effect here, and are ignored: %s", ", ".join(file.ignored))
    _note_differences(file)
    return file


def _note_differences(file: ExperimentFile) -> None:
    """Say where the file runs otherwise than its author may expect."""
    config, typed = file.config, file.as_typed["searcher"]["name"]
    if typed != config.searcher.name:
        trials = config.searcher.max_trials
        logger.info("The %s searcher is retired, so %s runs %s trials.", typed, config.searcher.name, trials)
    slots, text = config.resources.slots_per_trial, entrypoints.as_text(config.entrypoint)
    if slots > 1 and not entrypoints.trial_class(text) and not _STARTS_RANKS.search(text):
        logger.info(
            "The entrypoint is started once, with all %d slots. For a rank on each, begin it with "
            "`python -m determined_lite.launch.torch_distributed`.",
            slots,
        )


def _is_aliased_by_default(file: ExperimentFile) -> bool:
    """A script that imports us by name may want the installed `determined` for its master's client."""
    if not entrypoints.imports_both_packages(file.config.entrypoint, file.folder):
        return True
    if importlib.util.find_spec("determined") is None:
        return True
    logger.warning(
        "The entrypoint's code imports both determined_lite and determined, so `determined` stays the "
        "installed package. To make it determined_lite too, pass --as-determined."
    )
    return False


def _warn_of_mounts(file: ExperimentFile) -> None:
    mounts = file.as_typed.get("bind_mounts")
    for mount in mounts if isinstance(mounts, list) else ():
        match mount:
            case {"host_path": str(host), "container_path": str(path)} if not os.path.exists(
                file.folder / path
            ):
                logger.warning(
                    "Trials run in no container, so %s is not mounted at %s. If they need it, link it there.",
                    host,
                    path,
                )


def run_experiment(
    file: ExperimentFile,
    display: Callable[[Experiment], AbstractContextManager[Watch]],
    *,
    storage: str | None,
    workers: int,
    grace: float,
    hang_timeout: float | None,
    environment: Mapping[str, str],
    as_determined: bool | None,
    may_echo: bool,
) -> tuple[Experiment, int]:
    """Work on the experiment from the main thread. Also returns the exit code for this process."""
    shares = devices.divide(devices.visible_gpus(), workers, file.config.resources.slots_per_trial)
    _warn_of_mounts(file)
    store = file.open_store(storage)
    if storage is None and not file.config.checkpoint_storage.location:
        check_default_lasts(store)
    experiment = Experiment(file, store, workers)
    if experiment.state.finish is not None:
        return experiment, 0
    if run.is_pod_past_deadline():
        return experiment, EXIT_PERMANENT
    plan = experiment.state.plan
    logger.info("Experiment %s in %s: %d of %d trials have ended.", *_progress(experiment))
    if (most := sum(bracket.concurrency for bracket in plan.brackets)) < min(workers, plan.trials):
        logger.warning("searcher.max_concurrent_trials lets only %d trials run at once.", most)
    variables = _with_hooks(file, environment)
    worker = SearchWorker(
        experiment,
        shares,
        grace,
        variables,
        echo=may_echo and plan.trials == 1,
        hang_timeout=hang_timeout,
        as_determined=_is_aliased_by_default(file) if as_determined is None else as_determined,
    )
    with forward_stop_requests(worker.request_stop):
        with slurm_allocation.watch_preemption(worker.request_stop), display(experiment) as watch:
            worker.run(watch)
        outcome = worker.stop.ending.outcome
        if outcome == "preempted" and slurm.job_id() and _should_requeue(worker):
            slurm_allocation.requeue()
    if worker.stop:
        return experiment, EXIT_CANCELLED if outcome == "cancelled" else EXIT_PREEMPTED
    in_pod = kubernetes.current_pod() is not None
    if experiment.state.has_failed:  # A replacement of this pod would run the failed search again.
        return experiment, EXIT_PERMANENT if in_pod else 1
    # An array or a Job succeeds only if all its workers do, so the last answers for the idle ones that left.
    is_success = experiment.state.finish is not None or in_pod or os.environ.get(_ARRAY_VARIABLE)
    return experiment, 0 if is_success else EXIT_PREEMPTED


def _with_hooks(file: ExperimentFile, environment: Mapping[str, str]) -> dict[str, str]:
    """Merge the file's hooks with those of the command line, which take precedence."""
    asked = environment.get(attached.VARIABLE) or os.environ.get(attached.VARIABLE) or "{}"
    if not asked.lstrip().startswith("{"):
        asked = attached.environment(asked.split()).get(attached.VARIABLE, "{}")
    return {**environment, **attached.environment({**file.config.hooks, **json.loads(asked)})}


def _progress(experiment: Experiment) -> tuple[str, str, int, int]:
    return experiment.name, experiment.store.url, experiment.state.done, experiment.state.plan.trials


def _should_requeue(worker: SearchWorker) -> bool:
    if not worker.interrupted or (worker.stop != StopReason.DEADLINE and not slurm.is_past_time_limit()):
        return True
    return any(map(run.should_requeue, worker.interrupted))


def submit_experiment(
    path: str,
    overrides: Sequence[str],
    resources: Resources,
    *,
    storage: str | None,
    workers: int,
    grace: float | None,
    hang_timeout: float | None,
    environment: Mapping[str, str],
    as_determined: bool | None,
    dry_run: bool,
) -> slurm_submit.SlurmJob:
    """Submit an array of `workers` tasks. Each runs as many trials at a time as its GPUs allow."""
    if resources.nodes > 1 or resources.array:
        raise ValueError("Each worker of an experiment has one node. Use --workers, not --nodes or --array.")
    file = load(path, overrides)
    each = trials_at_once(file, resources.gpu_count)
    if not dry_run:
        Experiment(file, file.open_store(storage), workers * each)
    options = {
        "workers": each,
        "grace": grace,
        "hang-timeout": hang_timeout,
        "storage": storage and location_text(storage),
    }
    arguments = ["run", *as_options(options)]
    if as_determined is not None:
        arguments.append("--as-determined" if as_determined else "--no-as-determined")
    variables = {**environment, **ONE_OF_SEVERAL}
    for index, override in enumerate(overrides):
        if _may_be_secret(override):  # Slurm keeps a job's script, and shows it.
            name = f"DET_LITE_SECRET_OVERRIDE_{index}"
            variables[name], override = override, variable(name)
        arguments += ["--config", override]
    return slurm_submit.submit(
        [*arguments, os.path.abspath(path)],
        dataclasses.replace(resources, array=f"0-{workers - 1}"),
        name=file.name,
        grace=grace,
        environment=variables,
        dry_run=dry_run,
    )


def trials_at_once(file: ExperimentFile, gpus: int) -> int:
    """How many trials fit on a worker's GPUs."""
    slots = file.config.resources.slots_per_trial
    if 0 < gpus < slots:
        raise ValueError(
            f"resources.slots_per_trial is {slots}, so ask for --gpus {slots} or more, or pass "
            f"--config resources.slots_per_trial={gpus}."
        )
    return max(gpus // slots, 1) if slots else 1


def _may_be_secret(override: str) -> bool:
    sections = ("environment", "checkpoint_storage", "entrypoint", "hooks")
    key, _, value = override.partition("=")
    return key.strip().startswith(sections) or "{" in value or secrets.mask(value, key) != value
