"""The supervised job that runs one trial."""

import os
import pathlib
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.job import Job
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.search import names
from determined_lite._internal.search.errors import BadExperiment
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.legacy import entrypoints
from determined_lite._internal.search.loading import ExperimentFile
from determined_lite._internal.search.log.state import OpenTrial
from determined_lite._internal.search.plan import passed_on
from determined_lite._internal.search.trial import TrialSpec
from determined_lite._internal.util import as_determined

HARNESS = (sys.executable, "-m", "determined_lite.exec.harness")
TORCH_DISTRIBUTED = (sys.executable, "-m", "determined_lite.launch.torch_distributed")
NEEDS_HOROVODRUN = (
    "Determined's horovod launcher starts several ranks only of a Trial class here: give a script to "
    "Horovod's own launcher, as in `horovodrun -np 4 python train.py`."
)

_STARTUP_HOOK = "startup-hook.sh"
# The supervisor can start such ranks itself, which makes restarts quicker.
_ONLY_RANKS = re.compile(
    rf"{entrypoints.PYTHON_MODULE}determined_lite\.launch\.torch_distributed(?:\s+--)?\s+([^-\s][^;&|<>\n]*)\s*"
)
_LAUNCHER_VARIABLES = {"USE_TORCH_DISTRIBUTED": "True", "DET_CHIEF_IP": "127.0.0.1"}
# Under `srun det-lite run`, the step's other tasks are other workers, not ranks of the trial.
_ONLY_TASK = {
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), "1"),
    **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
}
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)\}", re.ASCII)


def trial_job(
    experiment: Experiment, trial: OpenTrial, share: Share, added: Mapping[str, str], is_aliased: bool = True
) -> Job:
    """`added` are further environment variables."""
    file, about, plan = experiment.file, experiment.state.about, experiment.state.plan
    command, ranks = command_of(file, is_aliased=is_aliased)
    length = plan.length or max(experiment.state.times_of(trial), default=None)
    saves = file.config.checkpoint_storage
    spec = TrialSpec(
        experiment=experiment.name,
        number=trial.number,
        claims=trial.claims,
        seed=names.trial_seed(about["seed"], trial.number),
        hparams=file.space.hparams(trial.point),
        config=_config(experiment),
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
        environment={**(_LAUNCHER_VARIABLES if ranks else {}), **_environment(file, share), **added},
        as_determined=is_aliased,
        folder=file.folder,
        trial=spec._asdict(),
    )


def _config(experiment: Experiment) -> dict[str, Any]:
    """The config that a trial sees, in Determined's shape."""
    file, state = experiment.file, experiment.state
    config = file.config.model_dump(exclude={"checkpoint_storage", "environment", "hooks"})
    config |= passed_on(file)
    config["name"] = file.name
    config["searcher"] = file.config.searcher.model_dump(exclude_none=True)
    config["reproducibility"] = {"experiment_seed": state.about["seed"]}
    return config


def command_of(file: ExperimentFile, *, is_aliased: bool = False) -> tuple[list[str], int | None]:
    """The command, and how many ranks of it the supervisor has to start."""
    entrypoint, slots = file.config.entrypoint, max(file.config.resources.slots_per_trial, 1)
    has_hook = has_startup_hook(file.folder)  # It runs once, before the ranks start.
    if named := entrypoints.only_trial_class(entrypoint):
        if slots > 1 and not has_hook:
            return [*HARNESS, named], slots
        command = [*(TORCH_DISTRIBUTED if slots > 1 else ()), *HARNESS, named]
        return with_startup_hook(command, file.folder, is_aliased=is_aliased), None
    if (
        entrypoints.launcher(entrypoint) == "horovod"
        and slots > 1
        and not entrypoints.trial_class(entrypoint)
    ):
        raise BadExperiment(NEEDS_HOROVODRUN)

    def adapted(text: str) -> str:
        text = entrypoints.LAUNCHER.sub(r"determined_lite.launch.\g<name>", text)
        return _keeping_alias(text) if is_aliased else text

    entrypoint = adapted(entrypoint) if isinstance(entrypoint, str) else list(map(adapted, entrypoint))
    ranks = None
    if not has_hook and (found := _ONLY_RANKS.fullmatch(entrypoints.as_text(entrypoint))):
        entrypoint, ranks = found[1] if isinstance(entrypoint, str) else shlex.split(found[1]), slots
    command = ["sh", "-c", entrypoint] if isinstance(entrypoint, str) else entrypoint
    return with_startup_hook(command, file.folder, is_aliased=is_aliased), ranks


def _keeping_alias(text: str) -> str:
    """After `PYTHONPATH=src python train.py`, `import determined` would no longer find us."""
    return re.sub(r"\bPYTHONPATH=", lambda found: f"{found[0]}{shlex.quote(as_determined.FOLDER)}:", text)


def has_startup_hook(folder: pathlib.Path) -> bool:
    return (folder / _STARTUP_HOOK).is_file()


def with_startup_hook(command: list[str], folder: pathlib.Path, *, is_aliased: bool) -> list[str]:
    if not has_startup_hook(folder):
        return command
    lines = [f". ./{_STARTUP_HOOK}", 'exec "$@"']
    if is_aliased:  # The hook may have replaced the variable.
        lines.insert(
            1, f'export PYTHONPATH={shlex.quote(as_determined.FOLDER)}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        )
    return [shutil.which("bash") or "sh", "-ec", "; ".join(lines), "det-lite", *command]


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
