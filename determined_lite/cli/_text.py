"""Printing what users wrote so that it stays text: for a terminal, as JSON and as CSV."""

import csv
import datetime
import io
import json
import math
import re
import shutil
import sys
import unicodedata
from collections.abc import Container, Iterable, Sequence
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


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
    if isinstance(value, dict | list):
        return plain(json.dumps(value, ensure_ascii=False))
    return "" if value is None else plain(str(value))


def csv_cell(value: object) -> str:
    """Numbers keep their precision and sign. Text that a spreadsheet would evaluate gets an apostrophe."""
    if isinstance(value, int | float):
        return "-1e999" if value == -math.inf else repr(value)  # -inf would be a formula
    text = shown(value)
    # Some locales split cells at semicolons, whatever the quotes.
    return ";".join(f"'{part}" if _FORMULA.match(part) else part for part in text.split(";"))


def _stdout() -> TextIO:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return sys.stdout


def write(lines: Iterable[str]) -> None:
    _stdout().writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()


def write_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(_stdout(), lineterminator="\n")
    writer.writerow(map(csv_cell, headings))
    writer.writerows(map(csv_cell, row) for row in rows)
    sys.stdout.flush()


def to_json(value: Any) -> str:
    """Strict JSON in ASCII. NaN and the infinities become null."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None))


def write_json(value: Any) -> None:
    write([to_json(value)])


def width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_columns, text))


def _columns(char: str) -> int:
    return 0 if unicodedata.combining(char) else 2 if unicodedata.east_asian_width(char) in "WF" else 1


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Container[int] = (),
    fit: bool = False,
) -> list[str]:
    """`right` are the columns to align so. With `fit`, a terminal's edge cuts the last column."""
    cells = [[shown(cell) for cell in row] for row in ([headings] if headings else [])]
    cells += ([shown(cell) for cell in row] for row in rows)
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]
    if fit and cells and sys.stdout.isatty():
        room = max(shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths[:-1]), 24)
        for row in cells:
            row[-1] = row[-1] if width(row[-1]) <= room else f"{row[-1][: room - 3]}..."

    def padded(index: int, cell: str) -> str:
        gap = " " * (widths[index] - width(cell))
        return gap + cell if index in right else cell + gap

    return ["  ".join(padded(index, cell) for index, cell in enumerate(row)).rstrip() for row in cells]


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
