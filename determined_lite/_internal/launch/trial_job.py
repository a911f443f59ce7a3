"""The supervised job that runs one trial."""

import os
import pathlib
import re
import shutil
import sys
from collections.abc import Mapping

from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.job import Job
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.search import names
from determined_lite._internal.search.errors import BadExperiment
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.loading import ExperimentFile
from determined_lite._internal.search.log.state import OpenTrial
from determined_lite._internal.search.trial import TrialSpec

_STARTUP_HOOK = "startup-hook.sh"
_LAUNCHER = re.compile(r"\s*\S*python[\d.]*\s+-m\s+determined(_lite)?\.launch\.(?P<name>\w+)(\s+--\s)?\s*")
# Under `srun det-lite run`, the step's other tasks are other workers, not ranks of the trial.
_ONLY_TASK = {
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), "1"),
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
}
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)\}", re.ASCII)


def trial_job(experiment: Experiment, trial: OpenTrial, share: Share, added: Mapping[str, str]) -> Job:
    """`added` are further environment variables."""
    file, about, plan = experiment.file, experiment.state.about, experiment.state.plan
    config = file.config.model_dump(exclude={"checkpoint_storage", "environment", "hooks"})
    config["searcher"] = file.config.searcher.model_dump(exclude_none=True)
    command, ranks = command_of(file)
    length = plan.length or max(experiment.state.times_of(trial), default=None)
    saves = file.config.checkpoint_storage
    spec = TrialSpec(
        experiment=experiment.name,
        number=trial.number,
        claims=trial.claims,
        seed=names.trial_seed(about["seed"], trial.number),
        hparams=file.space.hparams(trial.point),
        config=config,
        warm_start=about["warm_start"],
        max_length=(plan.unit, length) if length else None,
        gpu_uuids=share.gpu_uuids,
        exclusive=experiment.exclusive,
        keep_latest=saves.save_trial_latest,
        keep_best=max(saves.save_trial_best, saves.save_experiment_best),
    )
    return Job(
        command=command,
        nproc_per_node=ranks,
        run=names.run_name(experiment.name, trial.number),
        storage=experiment.store,
        max_restarts=file.config.max_restarts,
        max_stalled_attempts=None,
        environment={**_environment(file, share), **added},
        folder=file.folder,
        trial=spec._asdict(),
    )


def command_of(file: ExperimentFile) -> tuple[list[str], int | None]:
    """The command, and how many ranks of it to start where the entrypoint names Determined's launcher."""
    entrypoint, ranks = file.config.entrypoint, None
    if launcher := _LAUNCHER.match(entrypoint if isinstance(entrypoint, str) else " ".join(entrypoint)):
        rest = launcher.string[launcher.end() :]
        if launcher["name"] != "torch_distributed" or rest.startswith("-") or not rest:
            raise BadExperiment(
                "Of Determined's launchers, the entrypoint can use only torch_distributed, with no options: "
                "python3 -m determined.launch.torch_distributed python3 train.py. Otherwise call the "
                "framework's own launcher, such as torchrun or deepspeed."
            )
        entrypoint = rest if isinstance(entrypoint, str) else entrypoint[len(launcher[0].split()) :]
        ranks = max(file.config.resources.slots_per_trial, 1)
    command = ["sh", "-c", entrypoint] if isinstance(entrypoint, str) else entrypoint
    return with_startup_hook(command, file.folder), ranks


def with_startup_hook(command: list[str], folder: pathlib.Path) -> list[str]:
    if not (folder / _STARTUP_HOOK).is_file():
        return command
    return [shutil.which("bash") or "sh", "-ec", f'. ./{_STARTUP_HOOK}; exec "$@"', "det-lite", *command]


def _search_path() -> str:
    """Make `python` mean this virtual environment's Python, unless the user has activated another."""
    folders, ours = os.get_exec_path(), os.path.dirname(sys.executable)
    is_activated = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    comes_first = sys.prefix != sys.base_prefix and not is_activated and ours not in folders
    return os.pathsep.join([ours, *folders] if comes_first else [*folders, ours])


def _environment(file: ExperimentFile, share: Share) -> dict[str, str]:
    added = {"PATH": _search_path(), **share.environment}
    if slurm.in_step():
        added.update(_ONLY_TASK)

    def known(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        return added.get(name, os.environ.get(name, reference[0]))

    for name, value in file.config.environment.variables(share.device):
        added[name] = _REFERENCE.sub(known, value)
    return added
