"""`det-lite launch beaker`."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from determined_lite.cli import _experiment_options, _options

_LITERAL_DASHES = "\\--"
_GIVE_COMMANDS = "Give each command after --, such as: -- python train.py"
_TAKE_SEVERAL = {"--cluster": "cluster", "--beaker_datasets": "datasets", "--beaker-datasets": "datasets"}


def _option(names: str, metavar: str | None, text: str, **more: Any) -> Any:
    """mason.py spells its options with underscores, and the other commands with dashes. Both work."""
    spellings = [form for name in names.split() for form in dict.fromkeys((name, name.replace("_", "-")))]
    return typer.Option(*spellings, metavar=metavar, help=text, show_default=False, **more)


def beaker(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND... [-- COMMAND...]", show_default=False)
    ] = None,
    cluster: Annotated[list[str] | None, _option("--cluster", "NAME...", "Where it may run.")] = None,
    budget: Annotated[str | None, _option("--budget", "NAME", "Who pays.")] = None,
    workspace: Annotated[str | None, _option("--workspace", "ORG/NAME", "Default: your config's.")] = None,
    image: Annotated[str | None, _option("--image", "NAME", "A Beaker image, or docker://IMAGE.")] = None,
    gpus: Annotated[int | None, _option("--gpus", "N", "For each node. Default: 0.")] = None,
    shared_memory: Annotated[str | None, _option("--shared_memory", "SIZE", "Like 10GiB.")] = None,
    nodes: Annotated[
        int | None, _option("--nodes --num_nodes", "N", "Replicas of each task, with a rank for each GPU.")
    ] = None,
    description: Annotated[str | None, _option("--description", "TEXT", "The experiment's.")] = None,
    task_name: Annotated[str | None, _option("--task_name", "NAME", "Tasks are NAME__0, NAME__1...")] = None,
    priority: Annotated[
        str | None, _option("--priority", "LEVEL", "low, normal (the default), high, urgent or immediate.")
    ] = None,
    preemptible: Annotated[
        bool | None, _option("--preemptible", None, "It may be preempted at any time, and is then resumed.")
    ] = None,
    min_runtime: Annotated[
        str | None, _option("--min_runtime", "TIME", "How long it is safe from preemption, like 8h.")
    ] = None,
    retries: Annotated[
        int | None,
        _option("--retries --max_retries", "N", "How often Beaker retries a failed task, up to 10."),
    ] = None,
    pure_docker_mode: Annotated[
        bool | None, _option("--pure_docker_mode", None, "Use the image alone: no shared folder, no PATH.")
    ] = None,
    shared_folder: Annotated[
        str | None, _option("--shared_folder", "MOUNT", "The mount that holds the current folder.")
    ] = None,
    mount: Annotated[
        list[str] | None,
        _option("--mount", "MOUNT", "/PATH, /HOST_PATH:/PATH or weka://BUCKET:/PATH. Repeatable."),
    ] = None,
    datasets: Annotated[
        list[str] | None, _option("--beaker_datasets", "/PATH:ID...", "Beaker datasets to mount.")
    ] = None,
    env: Annotated[
        list[str] | None,
        _option("--env", "NAME[=VALUE]", "A variable; by default with your value. Repeatable."),
    ] = None,
    secret: Annotated[
        list[str] | None,
        _option("--secret", "NAME[=SECRET]", "A variable from a workspace secret. Repeatable."),
    ] = None,
    hook: Annotated[
        list[str] | None,
        _option("--hook", "NAME[:KEY=VALUE,...]", "slack, beaker, wandb or comet. Repeatable."),
    ] = None,
    name: _options.RunName = None,
    storage: Annotated[
        str | None,
        _option("--storage", "URL", "A bucket, or a folder on a mount. Default: DET_LITE_STORAGE."),
    ] = None,
    nproc_per_node: _options.NprocPerNode = None,
    max_restarts: _options.MaxRestarts = None,
    grace: _options.Grace = None,
    hang_timeout: _options.HangTimeout = None,
    as_determined: _options.AsDetermined = None,
    workers: _experiment_options.Workers = None,
    supervise: Annotated[
        bool | None,
        typer.Option(
            "--supervise/--no-supervise", help="Whether det-lite run, in the image, runs the command."
        ),
    ] = None,
    config: Annotated[
        list[str] | None,
        _option(
            "--config",
            "FILE",
            "Site defaults. Default: ~/.config/det-lite/beaker.yaml. KEY.PATH=VALUE overrides a key of an "
            "experiment file instead.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the spec, and contact nothing.")] = False,
) -> None:
    """Submit commands to Beaker, each as one task. A preempted task saves, and continues when it is resumed.

    Each -- begins another command. To pass -- to a command, write '\\--'.

    Given an experiment file in place of a command, it submits --workers tasks that run its trials.
    """
    # Imported here because pydantic would slow `det-lite --help`, which loads every command.
    from determined_lite._internal.launch.beaker_experiment import plan_workers
    from determined_lite._internal.launch.beaker_naming import RunNames
    from determined_lite._internal.launch.beaker_settings import load_settings
    from determined_lite._internal.launch.beaker_tasks import Supervision, plan_tasks

    several = {"cluster": cluster or [], "datasets": datasets or []}
    files = [word for word in words or () if _options.is_experiment_file([word])]
    commands = _split(sys.argv[1:], [word for word in words or () if word not in files[:1]], several)
    overrides = [text for text in config or () if "=" in text and not os.path.exists(text)]
    if files:
        _experiment_options.refuse_for_experiment(nproc_per_node=nproc_per_node)
        overrides, name, max_restarts = (
            _experiment_options.overrides(overrides, name, max_restarts),
            None,
            None,
        )
    elif not commands:
        raise ValueError(f"There is no command. {_GIVE_COMMANDS}")
    else:
        _experiment_options.refuse_for_command(workers=workers, config=overrides)
    options = {
        "cluster": several["cluster"],
        "beaker_datasets": several["datasets"],
        "budget": budget,
        "workspace": workspace,
        "image": image,
        "gpus": gpus,
        "shared_memory": shared_memory,
        "nodes": nodes,
        "description": description,
        "task_name": task_name,
        "priority": priority,
        "preemptible": preemptible,
        "min_runtime": min_runtime,
        "retries": retries,
        "pure_docker_mode": pure_docker_mode,
        "shared_folder": shared_folder,
        "mount": mount,
        "env": env,
        "secret": secret,
        "hook": hook,
        "supervise": supervise,
    }
    settings = load_settings(
        next((it for it in reversed(config or ()) if it not in overrides), None), options
    )
    supervision = Supervision(name, storage, nproc_per_node, max_restarts, grace, hang_timeout, as_determined)

    from determined_lite._internal.launch import beaker_submit

    names = RunNames(settings, dry_run=dry_run)
    try:
        if files:
            name, tasks = plan_workers(files[0], overrides, settings, supervision, workers or 1)
        else:
            tasks = plan_tasks(commands, settings, supervision, names)
        url = None if dry_run else beaker_submit.submit(settings, tasks)
    except Exception as error:
        if not isinstance(error, beaker_submit.Unconfirmed):
            names.withdraw()
        raise
    if dry_run:
        print(json.dumps(beaker_submit.experiment_spec(settings, tasks, settings.secret), indent=2))
        if optional := beaker_submit.optional_secrets(settings):
            print(f"A launch adds these secrets, if they exist: {', '.join(optional)}", file=sys.stderr)
        return
    print(f"Experiment: {url}")
    for task in tasks:
        print(f"Task {task.name}: " + (f"run {task.run}" if task.run else f"a worker of {name}"))


def _split(arguments: Sequence[str], words: Sequence[str], several: dict[str, list[str]]) -> list[list[str]]:
    """Returns the commands, and adds the further values of `--cluster A B` to `several`.

    Typer has no options with many values, so it leaves those values in front of the commands' `words`.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    after = arguments[end + 1 :]
    unclaimed = list(words[: len(words) - len(after)])
    collecting, is_first_value = None, False
    for word in arguments[:end]:
        if word.startswith("-"):
            collecting, is_first_value = _TAKE_SEVERAL.get(word.partition("=")[0]), "=" not in word
        elif is_first_value:
            is_first_value = False
        elif collecting and word in unclaimed:
            unclaimed.remove(word)
            several[collecting].append(word)
    typed = [word.partition("=")[2] if word.startswith("-") else word for word in arguments[:end]]
    for values in several.values():
        values.sort(key=lambda value: typed.index(value) if value in typed else len(typed))
    if unclaimed:
        raise ValueError(f"{unclaimed[0]!r} belongs to no option. {_GIVE_COMMANDS}")
    commands: list[list[str]] = [[]] if after else []
    for word in after:
        if word == "--":
            commands.append([])
        else:
            commands[-1].append("--" if word == _LITERAL_DASHES else word)
    return commands
