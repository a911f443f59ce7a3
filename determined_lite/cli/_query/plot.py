"""Line charts in text."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from determined_lite.cli import _text

Points = Sequence[tuple[int, float]]

_MARKS = "*o+x#%@="
_COLOURS = (36, 33, 35, 32, 31, 34)
# A braille cell has two columns of four dots.
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_LABEL_WIDTH = 10


def chart(
    title: str, series: Mapping[str, Points], *, columns: int, rows: int, unicode: bool, colour: bool
) -> list[str]:
    """Draw each series in its own colour or mark. Values that are not finite are counted and left out."""
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items()}
    left_out = sum(map(len, series.values())) - sum(map(len, finite.values()))
    lines = [_text.plain(title) + (f" ({left_out} not finite)" if left_out else "")]
    everything = [point for points in finite.values() for point in points]
    if not everything:
        return lines
    steps = min(step for step, _ in everything), max(step for step, _ in everything)
    values = min(value for _, value in everything), max(value for _, value in everything)

    columns = max(columns - _LABEL_WIDTH - 3, 10)
    braille = unicode and (colour or len(series) == 1)
    across, down = (2, 4) if braille else (1, 1)
    cells: dict[tuple[int, int], tuple[int, int]] = {}  # the series on top, and its dots
    for index, points in enumerate(finite.values()):
        places = (
            (_place(step, steps, columns * across), rows * down - 1 - _place(value, values, rows * down))
            for step, value in points
        )
        for x, y in _joined([place for place, _ in itertools.groupby(places)]):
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


def _joined(places: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    yield from places[:1]
    for (x, y), (next_x, next_y) in set(itertools.pairwise(places)):
        length = max(abs(next_x - x), abs(next_y - y))
        for along in range(1, length + 1):
            yield x + round((next_x - x) * along / length), y + round((next_y - y) * along / length)
