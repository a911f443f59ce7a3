"""A search space, its random and grid points, and the hparams that a point stands for."""

import copy
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

# A number, or the index of a category, for each dimension. It holds no text, so it is safe to log.
Point = list[float]

MAX_GRID_POINTS = 100_000


class Dimension(NamedTuple):
    path: tuple[str, ...]
    kind: str  # int, double, log or categorical
    low: float
    high: float
    points: int | None  # in a grid
    base: float = 10.0
    values: Sequence[Any] = ()

    @property
    def is_whole(self) -> bool:
        return self.kind in ("int", "categorical")

    def draw(self, share: float) -> float:
        """The value that lies `share` of the way through, for a share from 0 to below 1."""
        if self.is_whole:
            return min(self.low + int(share * (self.high - self.low + 1)), self.high)
        return min(max(self.low * (1 - share) + self.high * share, self.low), self.high)

    def grid_size(self) -> int:
        count = self.points or 1
        return min(count, int(self.high - self.low) + 1) if self.is_whole else count

    def grid_value(self, index: int) -> float:
        steps = self.grid_size() - 1
        index, steps = (index, steps) if steps else (1, 2)
        # In exact decimals, so that a grid from 0.1 to 0.5 has 0.3 and not 0.30000000000000004.
        low, high = Fraction(repr(self.low)), Fraction(repr(self.high))
        value = low + (high - low) * index / steps
        if not self.is_whole:
            return float(value)
        rounded = math.floor(abs(value) + Fraction(1, 2))  # halves away from zero
        return rounded if value >= 0 else -rounded

    def hparam(self, value: float) -> Any:
        if self.kind == "categorical":
            return self.values[int(value)]
        return self.base**value if self.kind == "log" else value


class Space:
    """Made from checked `hyperparameters`, in which each leaf is a mapping with a `type`."""

    def __init__(self, hyperparameters: Mapping[str, Any]) -> None:
        self._tree = hyperparameters
        self.dimensions = list(_dimensions(hyperparameters, ()))

    def random_point(self, seed: int, trial: int) -> Point:
        """The point depends only on the arguments, so the order in which trials start does not matter."""
        # Of a generator's methods, only random() is promised to stay the same across Python's versions.
        return [
            dimension.draw(random.Random(json.dumps([seed, trial, dimension.path])).random())
            for dimension in self.dimensions
        ]

    def grid_size(self) -> int:
        return math.prod(dimension.grid_size() for dimension in self.dimensions)

    def grid_point(self, trial: int) -> Point:
        """Trial 1 has the last point of the product, as in Determined."""
        rest, point = self.grid_size() - trial, []
        for dimension in reversed(self.dimensions):
            rest, index = divmod(rest, dimension.grid_size())
            point.append(dimension.grid_value(index))
        return point[::-1]

    def searched(self, point: Point) -> dict[tuple[str, ...], Any]:
        """The values that vary, by path."""
        pairs = zip(self.dimensions, point, strict=True)
        return {dimension.path: dimension.hparam(value) for dimension, value in pairs}

    def hparams(self, point: Point) -> dict[str, Any]:
        return copy.deepcopy(_fill(self._tree, (), self.searched(point)))


def _dimensions(tree: Mapping[str, Any], parent: tuple[str, ...]) -> Iterator[Dimension]:
    for name in sorted(tree):
        node, path = tree[name], (*parent, name)
        if "type" not in node:
            yield from _dimensions(node, path)
        elif node["type"] == "categorical":
            count = len(node["vals"])
            yield Dimension(path, "categorical", 0, count - 1, count, values=node["vals"])
        elif node["type"] != "const":
            low, high = node["minval"], node["maxval"]
            yield Dimension(path, node["type"], low, high, node.get("count"), node.get("base", 10.0))


def _fill(
    tree: Mapping[str, Any], parent: tuple[str, ...], searched: Mapping[tuple[str, ...], Any]
) -> dict[str, Any]:
    filled = {}
    for name, node in tree.items():
        path = (*parent, name)
        if "type" not in node:
            filled[name] = _fill(node, path, searched)
        else:
            filled[name] = node["val"] if node["type"] == "const" else searched[path]
    return filled
