"""Options that several commands share."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer


def _checked_hang_timeout(seconds: float | None) -> float | None:
    from determined_lite._internal.launch.job import check_hang_timeout

    return check_hang_timeout(seconds)


Storage = Annotated[
    str | None,
    typer.Option(
        "--storage",
        metavar="URL",
        help="A folder, or an s3://, gs:// or az:// URL. Default: DET_LITE_STORAGE, else your data folder.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Command = Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...", show_default=False)]
RunName = Annotated[
    str | None,
    typer.Option(
        "--run", metavar="NAME", help="The run's name. Default: the same command continues its run."
    ),
]
NprocPerNode = Annotated[
    str | None,
    typer.Option(
        metavar="N", help="Start this many ranks on each machine through torchrun; or gpu, cpu, auto."
    ),
]
MaxRestarts = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="How often to restart after a crash. Default: 5.")
]
Grace = Annotated[
    float | None,
    typer.Option(
        min=0, metavar="SECONDS", help="How long a stop may take before signals follow. Default: 300."
    ),
]
HangTimeout = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        callback=_checked_hang_timeout,
        help="Restart after this long with no progress. Default: only store the stacks and alert.",
    ),
]
AsDetermined = Annotated[
    bool | None,
    typer.Option(
        "--as-determined/--no-as-determined",
        help="In the job, `import determined` gives determined_lite. Default: for experiment files.",
        show_default=False,
    ),
]
Hooks = Annotated[
    list[str] | None,
    typer.Option(
        "--hook",
        metavar="NAME[:KEY=VALUE,...]",
        help="Attach a hook: slack, beaker, wandb or comet, as in wandb:project=lm. Repeatable.",
    ),
]
Offline = Annotated[
    bool, typer.Option("--offline", help="Have W&B and Comet write files, for det-lite sync to upload.")
]


def run_named(name: str | None, storage: str | None) -> str | None:
    """The run that `--run` means: it also takes a W&B id that the record knows."""
    from determined_lite._internal.record.trackers import resolve_run
    from determined_lite._internal.storage.locate import open_store

    return name and resolve_run(open_store(storage), name)


def is_experiment_file(words: Sequence[str]) -> bool:
    """Whether the arguments name an experiment file, where a command would follow `--`."""
    return len(words) == 1 and "--" not in sys.argv and words[0].lower().endswith((".yaml", ".yml", ".json"))
