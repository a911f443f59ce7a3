"""Line charts in text."""

import array
import itertools
import math
from collections.abc import Iterator, Mapping

from determined_lite.cli import _text

_MARKS = "*o+x#%@="
_COLOURS = (36, 33, 35, 32, 31, 34)
# A braille cell has two columns of four dots.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_LABEL_WIDTH = 10


class Series:
    """A line's points, in arrays because there may be millions. One that is not finite is only counted."""

    def __init__(self) -> None:
        self.steps, self.values = array.array("q"), array.array("d")
        self.left_out = 0

    def add(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self.steps.append(step)
            self.values.append(value)
        else:
            self.left_out += 1


def chart(
    title: str, series: Mapping[str, Series], *, columns: int, rows: int, unicode: bool, colour: bool
) -> list[str]:
    """Draw each series in its own colour or mark."""
    left_out = sum(it.left_out for it in series.values())
    lines = [_text.plain(title) + (f" ({left_out} not finite)" if left_out else "")]
    if not (drawn := [it for it in series.values() if it.steps]):
        return lines
    steps = min(min(it.steps) for it in drawn), max(max(it.steps) for it in drawn)
    values = min(min(it.values) for it in drawn), max(max(it.values) for it in drawn)

    columns = max(columns - _LABEL_WIDTH - 3, 10)
    braille = unicode and (colour or len(series) == 1)
    across, down = (2, 4) if braille else (1, 1)
    cells: dict[tuple[int, int], tuple[int, int]] = {}  # the series on top, and its dots
    for index, points in enumerate(series.values()):
        places = (
            (_place(step, steps, columns * across), rows * down - 1 - _place(value, values, rows * down))
            for step, value in zip(points.steps, points.values, strict=True)
        )
        for x, y in _joined(places):
            _, dots = cells.get((x // across, y // down), (index, 0))
            cells[x // across, y // down] = index, dots | _DOTS[x % across][y % down]

    def painted(index: int, dots: int) -> str:
        mark = chr(0x2800 + dots) if braille else _MARKS[index % len(_MARKS)]
        return f"\x1b[{_COLOURS[index % len(_COLOURS)]}m{mark}\x1b[0m" if colour else mark

    labels = {0: values[1], rows - 1: values[0]}
    if rows % 2:
        labels[rows // 2] = values[0] / 2 + values[1] / 2
    if values[0] == values[1]:
        labels = {rows // 2: values[0]}
    for row in range(rows):
        label = f"{labels[row]:.4g}" if row in labels else ""
        marks = (painted(*cells[column, row]) if (column, row) in cells else " " for column in range(columns))
        lines.append(f"{label:>{_LABEL_WIDTH}} |{''.join(marks)}".rstrip())
    margin = " " * (_LABEL_WIDTH + 1)
    lines.append(f"{margin}+{'-' * columns}")
    lines.append(f"{margin} {steps[0]}{steps[1]:>{max(columns - len(str(steps[0])), 0)}}")
    if len(series) > 1:
        lines += [f"{margin} {painted(index, 0x36)} {_text.plain(name)}" for index, name in enumerate(series)]
    return lines


def _place(value: float, limits: tuple[float, float], count: int) -> int:
    low, high = limits[0] / 2, limits[1] / 2  # halved, so that the span cannot overflow
    return count // 2 if low == high else round((value / 2 - low) / (high - low) * (count - 1))


def _joined(places: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from (first := [*itertools.islice(places, 1)])
    for (x, y), (next_x, next_y) in set(itertools.pairwise(itertools.chain(first, places))):
        length = max(abs(next_x - x), abs(next_y - y))
        for along in range(1, length + 1):
            yield x + round((next_x - x) * along / length), y + round((next_y - y) * along / length)
