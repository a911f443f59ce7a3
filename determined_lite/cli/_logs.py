"""`det-lite logs`."""

import logging
import sys
from typing import Annotated

import typer

from determined_lite._internal.checkpoint.names import find_run
from determined_lite._internal.query.output import read_output
from determined_lite._internal.query.output_lines import as_shown
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)


def logs(
    run: _naming.Run,
    storage: _options.Storage = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this attempt.")] = None,
    node: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this machine, from 0.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Print the bytes as they are, escapes included.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each line.")] = False,
) -> None:
    """Print the output that `det-lite run` kept of a run's attempts."""
    if raw and as_json:
        raise ValueError("Give only one of --raw and --json.")
    name, log = find_run(open_store(storage), run)
    if attempt is not None and attempt > len(log.state.attempts):
        raise ValueError(f"Run {name!r} has had only {_text.counted(len(log.state.attempts), 'attempt')}.")
    printer = _Printer(as_json, headed=attempt is None)
    for piece in read_output(log, attempt, node, follow=follow):
        if not raw:
            printer.write_lines(piece.attempt, piece.node, piece.lines, several_nodes=piece.has_other_nodes)
        elif piece.data:
            printer.write_bytes(piece.attempt, piece.data)
    if not printer.has_printed:
        logger.info(
            "No such output of run %r is stored. Only `det-lite run` and its launchers keep it.", name
        )


class _Printer:
    def __init__(self, as_json: bool, *, headed: bool) -> None:
        self._as_json = as_json
        self._headed = headed
        self._attempt: int | None = None

    @property
    def has_printed(self) -> bool:
        return self._attempt is not None

    def write_bytes(self, attempt: int, data: bytes) -> None:
        self._attempt = attempt
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def write_lines(self, attempt: int, node: int, lines: list[str], *, several_nodes: bool) -> None:
        if not lines:
            return
        if self._as_json:
            _text.write(_text.to_json({"attempt": attempt, "node": node, "line": line}) for line in lines)
        else:
            if self._headed and attempt != self._attempt:
                _text.write([f"--- attempt {attempt} ---"])
            prefix = f"[node {node}] " if several_nodes else ""
            _text.write(prefix + _text.plain_lines(as_shown(line)) for line in lines)
        self._attempt = attempt
