"""Building the typer app from the table of commands, and showing errors without tracebacks."""

import importlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer
import typer.core

from determined_lite import errors
from determined_lite._internal.util import secrets
from determined_lite.cli._text import plain_lines
from determined_lite.constants import VERSION

_SUMMARY = "Run training jobs that can be stopped anywhere and continued exactly."
_TAKE_A_COMMAND = ("run", "continue", "check-resume", "slurm", "beaker", "kubernetes")


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain_lines(super().format(record))


class _Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lacks_dashes = "--" not in args and self.name in _TAKE_A_COMMAND
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # By name: newer releases of typer have a private copy of click.
            if lacks_dashes and type(error).__name__ == "NoSuchOption":
                hint = "If the unknown option is your script's, put -- before the command."
                print(f"det-lite: {hint}", file=sys.stderr)
            raise


def run_app(commands: Mapping[str, str], groups: Mapping[str, str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("det-lite: %(message)s"))
    logger = logging.getLogger("determined_lite")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    secrets.remember_process()
    try:
        _build(commands, groups, sys.argv[1:])(prog_name="det-lite")
    except (errors.Error, ValueError, OSError) as error:
        if os.environ.get("DET_LITE_DEBUG"):
            raise
        print(f"det-lite: error: {plain_lines(secrets.mask_text(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)


def _build(commands: Mapping[str, str], groups: Mapping[str, str], arguments: Sequence[str]) -> typer.Typer:
    """Import only the command that `arguments` name, for speed. Help and completion need them all."""
    app = _new_app(_SUMMARY)
    app.callback()(_top_options)
    named = [name for name in commands if name.split() == list(arguments[: len(name.split())])]
    parents = {"": app}
    for name in named or commands:
        group, _, word = name.rpartition(" ")
        if group not in parents:
            parents[group] = _new_app(groups[group])
            app.add_typer(parents[group], name=group)
        module, _, function = commands[name].rpartition(".")
        command = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        # Left to itself, typer cuts the summary off at the terminal's edge.
        summary = (command.__doc__ or "").partition("\n")[0]
        parents[group].command(word, cls=_Command, short_help=summary)(command)
    return app


def _new_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # It would print local variables, secrets among them.
        rich_markup_mode=None,  # Brackets in help texts are not markup.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"det-lite {VERSION}")
        raise typer.Exit


def _top_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass
