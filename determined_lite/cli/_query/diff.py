"""`det-lite diff`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from determined_lite._internal.query import diff as query
from determined_lite._internal.record.runs.hparams import ABSENT, Changes
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _naming, _options, _text

_HELP = "A run, or a checkpoint such as RUN@STEP."
_WIDEST_COLUMN = 48


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help=_HELP, autocompletion=_naming.complete_run)],
    second: Annotated[str, typer.Argument(metavar="B", help=_HELP, autocompletion=_naming.complete_run)],
    storage: _options.Storage = None,
    as_json: _options.Json = False,
) -> None:
    """Show how two runs differ: hparams, code and environment."""
    store = open_store(storage)
    a, b = query.Side.find(store, first), query.Side.find(store, second)
    found = query.diff(a, b)
    titles = ["hparams", *["trainer"] * (found.trainer is not None), "settings", "code", "environment"]
    sections = {name: getattr(found, name) for name in titles}
    if as_json:
        sides = {key: {"run": it.log.name, "attempt": it.attempt} for key, it in (("a", a), ("b", b))}
        described = {name: changes and _described(changes) for name, changes in sections.items()}
        _text.write_json({**sides, **described, "files": found.files})
        return
    lines = [_text.plain(f"{key}: {it.log.name}, attempt {it.attempt}") for key, it in (("A", a), ("B", b))]
    for name, changes in sections.items():
        if changes is None:
            lines += ["", f"{name.capitalize()}: unknown, because an attempt stored no provenance"]
        elif changes:
            lines += ["", name.capitalize(), *(f"  {line}" for line in _rows(changes))]
        else:
            lines += ["", f"{name.capitalize()}: the same"]
    if found.files is None:
        lines += ["", "Files: unknown, because an attempt stored no source"]
    elif found.files:
        lines += ["", "Files", *_text.plain_lines("".join(found.files.values())).splitlines()]
    else:
        lines += ["", "Files: the same"]
    _text.write(lines)


def _described(changes: Changes) -> dict[str, Any]:
    return {
        name: {side: value for side, value in zip("ab", pair, strict=True) if value is not ABSENT}
        for name, pair in changes.items()
    }


def _rows(changes: Changes) -> Iterator[str]:
    """Long values, such as commands, are easier to compare one above the other."""
    rows = [(name, *_texts(*pair)) for name, pair in changes.items()]
    if short := [row for row in rows if max(map(len, row[1:])) <= _WIDEST_COLUMN]:
        yield from _text.table(("", "A", "B"), short)
    for name, a, b in rows:
        if (name, a, b) not in short:
            yield from map(_text.plain, (name, f"  A: {a}", f"  B: {b}"))


def _texts(*pair: Any) -> list[str]:
    """Numbers keep all their digits, and strings get quotes if they would look like the other value."""
    exact = [repr(it) if it is ABSENT else json.dumps(it, ensure_ascii=False) for it in pair]
    bare = [it if isinstance(it, str) and it else text for it, text in zip(pair, exact, strict=True)]
    return exact if bare[0].strip() == bare[1].strip() else bare
