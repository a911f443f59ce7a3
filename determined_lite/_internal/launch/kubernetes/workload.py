"""What the pods of a launch run: one command on all of them together, or a search worker on each."""

import json
import os
import pathlib
import posixpath
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from determined_lite._internal.launch import run_experiment
from determined_lite._internal.launch.container_command import check_command, reveals_secret
from determined_lite._internal.launch.job import Job, as_options
from determined_lite._internal.launch.kubernetes.settings import Settings
from determined_lite._internal.record.runs import launches
from determined_lite._internal.search.yaml_file import Document, read_text
from determined_lite._internal.storage.locate import parse_location
from determined_lite._internal.util import secrets
from determined_lite._internal.util.redaction import spells_out_secret

EXPERIMENT_PATH = pathlib.PurePosixPath("/run/det-lite/experiment.yaml")

_STORAGE_VARIABLE = "DET_LITE_STORAGE"


class Workload(NamedTuple):
    title: str  # begins the Job's name
    identity: str  # ends it, and is the same for all launches that train the same thing
    pods: int
    arguments: Sequence[str]  # for `det-lite run`
    environment: Mapping[str, str]
    storage: Mapping[str, Any] | None  # with paths as the pods see them
    experiment: str | None = None  # the text of the experiment file
    new_run: str | None = None  # the run to begin, if it has no name and none is unfinished


def for_command(
    command: Sequence[str],
    settings: Settings,
    *,
    run: str | None,
    storage: str | None,
    nproc_per_node: str | None,
    options: Sequence[str],
    environment: Mapping[str, str],
) -> Workload:
    """`options` are further ones for `det-lite run`."""
    _, gpus = settings.gpu_request()
    if nproc_per_node is None and (settings.nodes > 1 or gpus > 1):
        nproc_per_node = str(gpus or 1)
    variables = {**environment, **_default_storage(storage), **settings.variables()}
    run = run or variables.pop("DET_LITE_RUN", None)
    check_command(Job(command=command, run=run, nproc_per_node=nproc_per_node))
    location = storage or variables.get(_STORAGE_VARIABLE)
    config = parse_location(location) if location else None
    given = as_options({"run": run, "storage": storage, "nproc-per-node": nproc_per_node})
    arguments = [*given, *options, "--", *command]
    if run:
        return Workload(run, digest("run", run, _place(config)), settings.nodes, arguments, variables, config)

    launch = launches.launch_identity(command, os.getcwd())
    program = [launch.user, command, settings.image, settings.workdir, settings.variables()]
    identity, title = digest(program, sorted(settings.mount), _place(config)), launches.script_stem(launch)
    # Given a name of this form, a job first looks for an unfinished run with the same beginning.
    new_run = f"{title}__0-{identity}-{time.strftime('%Y%m%d%H%M%S', time.gmtime())}"
    return Workload(title, identity, settings.nodes, arguments, variables, config, new_run=new_run)


def for_experiment(
    path: str,
    overrides: Sequence[str],
    settings: Settings,
    *,
    storage: str | None,
    workers: int,
    options: Sequence[str],
    environment: Mapping[str, str],
) -> Workload:
    """The pods get a copy of the file, so that an edit needs no new image."""
    if settings.nodes > 1:
        raise ValueError("Each worker of an experiment has one pod. Use --workers, not --nodes.")
    file, text, folder = run_experiment.load(path, overrides), read_text(path), _folder_in_pod(path)
    _refuse_secrets(path, text, overrides)
    variables = {**environment, **_default_storage(storage), **settings.variables()}
    variables[run_experiment.FOLDER_VARIABLE] = folder
    config: dict[str, Any] | None = file.config.checkpoint_storage.location
    if storage or not config:
        location = storage or variables.get(_STORAGE_VARIABLE)
        config = parse_location(location) if location else None
    elif config["type"] == "directory":
        config["container_path"] = posixpath.join(folder, config["container_path"])

    each = run_experiment.trials_at_once(file, settings.gpu_request()[1])
    # The default name comes from the file's path, which differs in the pods.
    named = [*overrides, f"name={json.dumps(file.name, ensure_ascii=False)}"]
    arguments = [*as_options({"workers": each, "storage": storage}), *options]
    arguments += [*(f"--config={override}" for override in named), str(EXPERIMENT_PATH)]
    identity = digest("experiment", file.name, _place(config))
    return Workload(file.name, identity, workers, arguments, variables, config, experiment=text)


def digest(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())[:6]


def _place(storage: Mapping[str, Any] | None) -> dict[str, str]:
    """The same for the usual spellings of one storage."""
    return {key: posixpath.normpath(str(value)) for key, value in (storage or {}).items() if value}


def _default_storage(storage: str | None) -> dict[str, str]:
    default = None if storage else os.environ.get(_STORAGE_VARIABLE)
    return {_STORAGE_VARIABLE: default} if default else {}


def _folder_in_pod(path: str) -> str:
    """The current folder stands for the container's working folder, as it does in a command."""
    folder = os.path.relpath(os.path.realpath(os.path.dirname(path)))
    if folder.split(os.sep)[0] == os.pardir:
        raise ValueError(
            f"Trials start in the folder of {path}, and pods look for that under their working folder. "
            "Launch from the folder that stands for it, such as your project's."
        )
    return folder


def _refuse_secrets(path: str, text: str, overrides: Sequence[str]) -> None:
    """The whole text is checked, because comments and ignored keys reach the manifest too."""
    document = Document(path, is_text=lambda _: False)
    for override in overrides:
        document.override(override)
    values = [value for value in secrets.found_in(document.data) if reveals_secret(value, masked="")]
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.splitlines(), 1)]
    lines += [(f"--config {override.partition('=')[0]}", override) for override in overrides]
    places = [place for place, line in lines if spells_out_secret(line) or any(it in line for it in values)]
    if places or values:
        raise ValueError(
            f"{next(iter(places), path)} seems to hold a secret, and all who see the Job could read it. "
            "Remove it, and pass it with --secret."
        )
