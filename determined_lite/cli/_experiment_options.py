"""The options for experiment files, and the command that prints their schema.

`det-lite --help` imports this module, so pydantic is loaded only where it is used.
"""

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


def experiment_schema() -> None:
    """Print the JSON Schema of experiment files.

    Editors use it to complete and check keys.
    """
    from determined_lite._internal.search.schema import json_schema

    print(json.dumps(json_schema(), indent=1))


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
