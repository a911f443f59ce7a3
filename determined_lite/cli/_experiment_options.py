"""Options that apply only to experiment files. This module is quick to import."""

import json
from typing import Annotated

import typer

Workers = Annotated[
    int | None,
    typer.Option(min=1, max=4096, metavar="N", help="For an experiment file: trials to run side by side."),
]
Config = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY.PATH=VALUE", help="For an experiment file: override a key. Repeatable."),
]


def overrides(config: list[str] | None, name: str | None, max_restarts: int | None) -> list[str]:
    """`--config`, and the options that stand for a key of the file."""
    named = [] if name is None else [f"name={json.dumps(name, ensure_ascii=False)}"]
    return [*(config or ()), *named, *([] if max_restarts is None else [f"max_restarts={max_restarts}"])]


def refuse_for_experiment(**options: object) -> None:
    if flag := _first_given(options):
        raise ValueError(
            f"{flag} does not apply to an experiment file. Its entrypoint starts a trial's ranks, and the "
            "same command on more machines adds workers."
        )


def refuse_for_command(**options: object) -> None:
    if flag := _first_given(options):
        raise ValueError(f"{flag} applies only to an experiment file, as in: det-lite run experiment.yaml")


def _first_given(options: dict[str, object]) -> str | None:
    return next((f"--{name.replace('_', '-')}" for name, value in options.items() if value), None)
