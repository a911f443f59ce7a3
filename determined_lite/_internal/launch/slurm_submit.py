"""Submitting det-lite commands to Slurm, and following their logs."""

import contextlib
import dataclasses
import logging
import os
import pathlib
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.supervision import SUPERVISOR_VARIABLE
from determined_lite._internal.launch.job import DEFAULT_GRACE, SECRET_VARIABLE, Job, as_options
from determined_lite._internal.launch.slurm_script import (
    ARRAY_TASK,
    Resources,
    exports_everything,
    overriding_variables,
    render,
    variable,
)
from determined_lite._internal.launch.supervisor.nodes import holds_secret
from determined_lite._internal.launch.supervisor.processes import MARK_PREFIX
from determined_lite._internal.record.runs import first_release, launches
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.schedulers import torchrun
from determined_lite._internal.schedulers.slurm import raw_job_id, without_job, without_queue_filters
from determined_lite._internal.stopping.stop_file import STOP_FILE_VARIABLE
from determined_lite._internal.storage.locate import location_text, open_store
from determined_lite._internal.util import secrets
from determined_lite._internal.util.redaction import spells_out_secret

logger = logging.getLogger(__name__)

LATEST_LINK = "latest-run"

_JOB_PREFIXES = ("PMI_", "PMIX_", *torchrun.VARIABLE_PREFIXES, MARK_PREFIX)
_JOB_NAMES = (*torchrun.VARIABLE_NAMES, "DET_LITE_DEADLINE", "DET_LITE_RUN")
_SUPERVISOR_NAMES = (SUPERVISOR_VARIABLE, STOP_FILE_VARIABLE, SECRET_VARIABLE)
# Carries arguments and set-up lines that hold secrets, since Slurm keeps a job's script and shows it.
_SECRET_PREFIX = "DET_LITE_SECRET_ARGUMENT_"

# COMPLETED is last, so that an array reports a failure of any task.
_FINAL_STATES = (
    *("BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
    "COMPLETED",
)

_LOG_INTERVAL = 0.2
_FIRST_QUEUE_INTERVAL, _LONGEST_QUEUE_INTERVAL = 1.0, 15.0


@dataclasses.dataclass(frozen=True)
class SlurmJob:
    """A submitted job.

    Attributes:
        id: Slurm's id for it, or None after a dry run.
        run: The run that it will start or continue, unless its script chooses another.
        log: Its log file. For an array, `*` stands for each task's number, here and in `run`.
        script: The batch script.
    """

    id: str | None
    run: str | None
    log: pathlib.Path
    script: str = dataclasses.field(repr=False)

    def follow(self) -> str | None:
        """Copy the log to standard output until the job has left the queue. Returns its last known state."""
        if self.id is None:
            raise ValueError("A dry run submits nothing, so there is no job to follow.")
        offsets: dict[pathlib.Path, int] = {}
        interval, next_poll = _FIRST_QUEUE_INTERVAL, 0.0
        while True:
            if _copy_new_output(self.log, offsets):
                interval = max(interval / 2, _FIRST_QUEUE_INTERVAL)
            if time.monotonic() >= next_poll:
                if (state := _final_state(self.id)) is not None:
                    _copy_new_output(self.log, offsets)
                    if not offsets:
                        logger.warning(
                            "Job %s ended without a log. Can its nodes write to %s?", self.id, self.log
                        )
                    return state or None
                next_poll = time.monotonic() + interval
                interval = min(interval * 1.2, _LONGEST_QUEUE_INTERVAL)
            time.sleep(_LOG_INTERVAL)


def slurm(
    command: Sequence[str],
    *,
    run: str | None = None,
    storage: Any = None,
    nproc_per_node: int | str | None = None,
    max_restarts: int | None = None,
    grace: float | None = None,
    hang_timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
    as_determined: bool = False,
    dry_run: bool = False,
    **resources: Any,
) -> SlurmJob:
    """Submit `command` under `det-lite run`, as `det-lite launch slurm` does.

    Args:
        command: The program and its arguments.
        run: The run's name. In an array, each task's number is added to it.
        storage: Overrides the script's storage.
        nproc_per_node: The ranks on each node. By default there is one for each GPU.
        max_restarts: How often to restart after a crash.
        grace: How many seconds a stop may take before signals follow.
        hang_timeout: Restart the command once no rank has made progress for this many seconds.
        environment: Variables to set for the job, beyond those that it inherits from this process.
        as_determined: In the job's processes, `import determined` gives determined_lite.
        dry_run: Only make the script.
        **resources: partition, account, nodes, gpus, cpus, memory, time, array, job_name, setup, sbatch and
            log_dir, like the command's options.

    Example:
        ```python
        job = launch.slurm(["python", "train.py"], gpus=8, time="4:00:00", dry_run=True)
        print(job.script)
        ```
    """
    wanted = Resources(**resources)
    if nproc_per_node is None and (wanted.nodes > 1 or wanted.gpu_count > 1):
        nproc_per_node = wanted.gpu_count or 1
    ambient = submission_environment(os.environ).get("DET_LITE_RUN") or None
    run = run or (ambient if wanted.array else None)
    if not isinstance(command, str):
        command = [os.fspath(word) for word in command]
    Job(  # This only validates the arguments.
        command=command,
        run=run,
        nproc_per_node=nproc_per_node,
        max_restarts=max_restarts or 0,
        grace=grace or 0,
        hang_timeout=hang_timeout,
    )

    launch = launches.launch_identity(command, os.getcwd())._replace(array_task=None)
    if run and wanted.array:
        run = f"{run}-{ARRAY_TASK}"
    options = {
        "run": run,
        "storage": None if storage is None else location_text(storage),
        "nproc-per-node": nproc_per_node,
        "max-restarts": max_restarts,
        "grace": grace,
        "hang-timeout": hang_timeout,
    }
    arguments = [*as_options(options), *(["--as-determined"] if as_determined else [])]
    if run is None and wanted.array:
        run = f"{launch.name_prefixes({})[0]}{ARRAY_TASK}"
    elif run is None and not dry_run:
        run = ambient or _predict_run(storage, launch, command)
    job = submit(
        ["run", *arguments, "--", *command],
        wanted,
        name=launches.script_stem(launch),
        ranks=int(str(nproc_per_node)) if str(nproc_per_node).isdecimal() else 1,
        grace=grace,
        environment=environment,
        dry_run=dry_run,
    )
    return dataclasses.replace(job, run=run and run.replace(ARRAY_TASK, "*"))


def _predict_run(storage: Any, launch: Identity, command: Sequence[str]) -> str | None:
    try:
        return launches.choose_run(
            open_store(storage), launch, first_release.command_prefix(launch, command)
        ).name
    except errors.StorageError as error:  # The nodes may have credentials that this machine lacks.
        logger.warning("Storage cannot be read from here, so only the log will name the run: %s", error)
        return None


def submit(
    arguments: Sequence[str],
    resources: Resources,
    *,
    name: str,
    ranks: int = 1,
    grace: float | None = None,
    environment: Mapping[str, str] | None = None,
    dry_run: bool = False,
) -> SlurmJob:
    """Submit `det-lite ARGUMENTS` as a job or an array. `name` is the job's, and its log folder's."""
    label = re.sub(r"[^\w.-]", "_", resources.job_name or name)[:40]
    root = pathlib.Path(resources.log_dir).expanduser().absolute()
    folder = root / f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{os.urandom(2).hex()}"
    if "\\" in str(folder):
        raise ValueError(
            f"Slurm cannot write logs under a path with a backslash. Give another --log-dir: {root}"
        )
    words, secret_variables = _without_secrets(arguments)
    setup = [_line_without_secrets(line, secret_variables) for line in resources.setup]
    shown = {key: value for key, value in (environment or {}).items() if secrets.mask(value, key) == value}
    secret_variables |= {key: value for key, value in (environment or {}).items() if key not in shown}
    script = render(
        dataclasses.replace(resources, setup=setup),
        [sys.executable, "-m", "determined_lite", *words],
        name=label,
        folder=os.getcwd(),
        log=f"{str(folder).replace('%', '%%')}/{'task-%a' if resources.array else 'job'}.log",
        grace=DEFAULT_GRACE if grace is None else grace,
        environment=shown,
        ranks=ranks,
    )
    if secret_variables and not exports_everything(script):
        raise ValueError(
            "The job's secrets reach it as variables, which --export would leave out. Add ALL to that option."
        )
    log = folder / ("task-*.log" if resources.array else "job.log")
    if dry_run:
        return SlurmJob(None, None, log, script)
    if shutil.which("sbatch") is None:
        raise errors.Error("There is no sbatch on this machine. Submit from a login node, or try --dry-run.")

    inherited = submission_environment(os.environ)
    for variable_name in overriding_variables(script):
        inherited.pop(variable_name, None)
    folder.mkdir(parents=True)
    (folder / "job.sh").write_text(script, errors="surrogateescape")
    done = _call(["sbatch", "--parsable", str(folder / "job.sh")], {**inherited, **secret_variables})
    found = re.search(r"^(\d+)(;\S+)?$", done.stdout, re.MULTILINE)
    if done.returncode or found is None:
        shutil.rmtree(folder)
        raise errors.Error(f"Slurm did not take the job: {(done.stderr or done.stdout).strip()}")
    if done.stderr.strip():
        logger.warning("%s", done.stderr.strip())
    _point_link_at(folder)
    return SlurmJob(found[1], None, log, script)


def submission_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """A job submitted from inside another must not inherit its resources, ranks or supervisor."""
    if raw_job_id(environment) is None and SUPERVISOR_VARIABLE not in environment:
        return dict(environment)
    return {
        name: value
        for name, value in without_job(environment).items()
        if not name.startswith(_JOB_PREFIXES) and name not in (*_JOB_NAMES, *_SUPERVISOR_NAMES)
    }


def _without_secrets(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    words = []
    secret_variables: dict[str, str] = {}
    for word, masked in zip(arguments, secrets.mask_arguments(arguments), strict=True):
        if word != masked or (word.startswith("--storage=") and holds_secret(word.partition("=")[2])):
            name = f"{_SECRET_PREFIX}{len(secret_variables)}"
            secret_variables[name], word = word, variable(name)
        words.append(word)
    return words, secret_variables


def _line_without_secrets(line: str, secret_variables: dict[str, str]) -> str:
    if not spells_out_secret(line):
        return line
    name = f"{_SECRET_PREFIX}{len(secret_variables)}"
    secret_variables[name] = line
    return f'eval "${{{name}?}}"'


def _point_link_at(folder: pathlib.Path) -> None:
    link = folder.with_name(LATEST_LINK)
    temporary = folder.with_name(f".{folder.name}")
    try:
        temporary.symlink_to(folder.name)
        temporary.replace(link)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        logger.warning("%s could not be updated: %s", link, error)


def _copy_new_output(pattern: pathlib.Path, offsets: dict[pathlib.Path, int]) -> bool:
    copied = False
    for path in sorted(pattern.parent.glob(pattern.name)):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as log:
            log.seek(offsets.setdefault(path, 0))
            while data := log.read(1 << 20):
                if path != next(reversed(offsets)) or (path != pattern and not offsets[path]):
                    _write(f"==> {path.name} <==\n".encode())
                offsets[path] = offsets.pop(path) + len(data)
                _write(data)
                copied = True
    sys.stdout.flush()
    return copied


def _write(data: bytes) -> None:
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(data)
    else:  # A notebook's stdout takes only text.
        sys.stdout.write(data.decode(errors="replace"))


def _final_state(job: str) -> str | None:
    """None while the job or any of its tasks may still run, and "" if Slurm has forgotten it."""
    done = _call(
        ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"],
        without_queue_filters(os.environ),
    )
    if done.returncode:
        return "" if "Invalid job id" in done.stderr else None  # The controller may be down briefly.
    states = set(done.stdout.split())
    if not states <= set(_FINAL_STATES):
        return None
    return next((state for state in _FINAL_STATES if state in states), "")


def _call(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
