"""Output for a terminal, JSON and CSV, with users' text escaped so that it is never interpreted."""

import csv
import datetime
import functools
import io
import itertools
import json
import math
import re
import shutil
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_LINES_AT_ONCE = 1024

_strict_json = json.JSONEncoder(allow_nan=False).encode


def plain(text: str) -> str:
    """One line, with control and direction characters written out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain_lines(text: str) -> str:
    return "\n".join("\t".join(map(plain, line.split("\t"))) for line in text.split("\n"))


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, (dict, list)):
        return plain(json.dumps(value, ensure_ascii=False))
    return "" if value is None else plain(str(value))


def _csv_column(values: Sequence[Any]) -> Iterable[object]:
    """Most columns hold one type, so they skip the check of each cell."""
    types = set(map(type, values))
    if types <= {int, float, bool, type(None)} and -math.inf not in values:
        return values
    return map(_escape_formulas if types == {str} else _csv_cell, values)


def _csv_cell(value: object) -> str:
    if isinstance(value, int | float):
        return "-1e999" if value == -math.inf else repr(value)  # -inf would be a formula
    return _escape_formulas(shown(value))


@functools.lru_cache(256)
def _escape_formulas(text: str) -> str:
    # Some locales split cells at semicolons, whatever the quotes.
    return ";".join(f"'{part}" if _FORMULA.match(part) else part for part in plain(text).split(";"))


def _stdout() -> TextIO:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return sys.stdout


def write(lines: Iterable[str]) -> None:
    """Write in blocks, since standard output may be unbuffered."""
    output, rest = _stdout(), iter(lines)
    while block := [*itertools.islice(rest, _LINES_AT_ONCE)]:
        output.write("\n".join(block) + "\n")
    output.flush()


def write_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers keep their precision and sign. Text that a spreadsheet would evaluate gets an apostrophe."""
    rest = itertools.chain([headings], rows)
    while block := [*itertools.islice(rest, _LINES_AT_ONCE)]:
        text, columns = io.StringIO(), map(_csv_column, zip(*block, strict=True))
        csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
        write([text.getvalue()[:-1]])


def to_json(value: Any) -> str:
    """Strict JSON in ASCII. NaN and the infinities become null."""
    try:
        return _strict_json(value)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None))


def write_json(value: Any) -> None:
    write([to_json(value)])


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Here, so that most commands start without rich.

    return cell_len(text)


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Container[int] = (),
    fit: bool = False,
) -> list[str]:
    """`right` lists the right-aligned columns. With `fit`, the last column is cut to the terminal's width."""
    columns = _columns(itertools.chain([headings] if headings else [], rows))
    widths = [max(map(_width, column)) for column in columns]
    if fit and columns and sys.stdout.isatty():
        room = max(shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths[:-1]), 24)
        columns[-1] = [cell if _width(cell) <= room else f"{cell[: room - 3]}..." for cell in columns[-1]]
    return _lines(columns, widths, right)


def long_table(
    headings: Sequence[str], read: Callable[[], Iterable[Sequence[object]]], right: Container[int]
) -> Iterator[str]:
    """Like `table`, without holding the rows. It reads them twice, the first time to measure them."""

    def blocks() -> Iterator[list[list[str]]]:
        rest = itertools.chain([headings], read())
        while columns := _columns(itertools.islice(rest, _LINES_AT_ONCE)):
            yield columns

    widths = [0] * len(headings)
    for columns in blocks():
        widths = [max(width, *map(_width, it)) for width, it in zip(widths, columns, strict=True)]
    for columns in blocks():
        yield from _lines(columns, widths, right)


def _columns(rows: Iterable[Sequence[object]]) -> list[list[str]]:
    return [[*map(shown, column)] for column in zip(*rows, strict=True)]


def _lines(columns: list[list[str]], widths: Sequence[int], right: Container[int]) -> list[str]:
    for index, (column, wanted) in enumerate(zip(columns, widths, strict=True)):
        pad = str.rjust if index in right else str.ljust
        column[:] = [
            pad(cell, wanted if cell.isascii() else wanted + len(cell) - _width(cell)) for cell in column
        ]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    for unit, length, smaller, part in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}{int(seconds % length // part):02d}{smaller}"
    return f"{seconds:.2g}s" if 0.01 <= seconds < 10 else f"{seconds:.0f}s"


def local_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).isoformat(" ", "seconds")


def iso_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat(timespec="milliseconds")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def is_confirmed(question: str) -> bool:
    """Ask on the terminal. Without one, the answer is no."""
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
