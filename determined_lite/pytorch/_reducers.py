"""Combining the metrics of many batches and ranks into the numbers that are reported."""

import abc
import enum
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

Metrics = dict[str, Any]


class Reducer(enum.Enum):
    """How the batches' values of a validation metric are combined.

    Attributes:
        AVG: Their mean. A short last batch counts as much as any other.
        SUM: Their sum.
        MAX: The largest.
        MIN: The smallest.
    """

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class MetricReducer(abc.ABC):
    """A metric that cannot be averaged over batches. Give it a method of your own that collects values."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget the values. This is called before each validation, and after each report of training."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """Return what this rank has collected."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: Sequence[Any]) -> Any:
        """Return the metric, given what `per_slot_reduce()` returned on each rank."""


class FunctionReducer(MetricReducer):
    """Collects values, and passes those of all ranks to a function."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._reduce = functools.partial(
            function
        )  # A save passes over this, whatever kind of callable it is.
        self.values: list[Any] = []

    def update(self, value: Any) -> None:
        self.values.append(value)

    def reset(self) -> None:
        self.values = []

    def per_slot_reduce(self) -> list[Any]:
        return self.values

    def cross_slot_reduce(self, per_slot_metrics: Sequence[Any]) -> Any:
        absent = object()
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*per_slot_metrics, fillvalue=absent))
        return self._reduce([value for value in in_turn if value is not absent])


class WrappedReducer(NamedTuple):
    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool

    def metrics(self, of_ranks: Sequence[Any]) -> Metrics:
        result = self.reducer.cross_slot_reduce(of_ranks)
        if isinstance(result, dict) != (self.name is None):
            raise TypeError(
                f"A reducer with name={self.name!r} returned a {type(result).__name__}. One with a name must "
                "return a single metric, and one without must return a dict of metrics."
            )
        return to_numpy(result if self.name is None else {self.name: result})


def reduce_custom(reducers: Sequence[WrappedReducer], allgather: Callable[[Any], list[Any]]) -> Metrics:
    gathered = allgather([each.reducer.per_slot_reduce() for each in reducers]) if reducers else []
    metrics: Metrics = {}
    for each, *of_ranks in zip(reducers, *gathered, strict=True):
        metrics |= each.metrics(of_ranks)
    return metrics


def to_numpy(metrics: Mapping[str, Any]) -> Metrics:
    return {name: as_array(it) if isinstance(it, torch.Tensor) else it for name, it in metrics.items()}


def with_numbers(metrics: Metrics) -> Metrics:
    """A report takes Python's numbers several times as fast as NumPy's."""
    return {name: it.item() if getattr(it, "shape", None) == () else it for name, it in metrics.items()}


def as_array(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def average(rows: Sequence[Metrics]) -> Metrics:
    """The mean of each training metric. It is None for one that is not made of numbers."""
    return {name: None if mean is None else mean.item() for name, mean in _means(rows).items()}


def average_ranks(of_ranks: Sequence[list[Metrics]]) -> list[Metrics]:
    """For each batch, the mean of the ranks' training metrics."""
    return of_ranks[0] if len(of_ranks) == 1 else [_means(rows) for rows in zip(*of_ranks, strict=True)]


def _means(rows: Sequence[Metrics]) -> Metrics:
    means: Metrics = dict.fromkeys(itertools.chain.from_iterable(rows))
    for name in means:
        if values := [row[name] for row in rows if row.get(name) is not None]:
            try:
                means[name] = numpy.array(values).mean()
            except (TypeError, ValueError):
                continue
    return means


def reduce_validation(
    outputs: list[Metrics], rules: Reducer | Mapping[str, Reducer], allgather: Callable[[Any], list[Any]]
) -> Metrics:
    names = outputs[0].keys()
    if other := next((output for output in outputs if output.keys() != names), None):
        raise ValueError(
            f"evaluate_batch() must return the same metrics for each batch, and returned {list(names)} and "
            f"{list(other)}."
        )
    by_name = rules if isinstance(rules, Mapping) else dict.fromkeys(names, rules)
    if by_name.keys() != names or not all(isinstance(rule, Reducer) for rule in by_name.values()):
        raise ValueError(
            "evaluation_reducer() must return a pytorch.Reducer, or a dict with one for each of "
            f"{list(names)}, not {rules!r}."
        )
    own = {name: _reduce(by_name[name], numpy.stack([output[name] for output in outputs])) for name in names}
    of_ranks, counts = zip(*allgather((own, len(outputs))), strict=True)
    if len(of_ranks) == 1:
        return own
    return {name: _reduce(by_name[name], [each[name] for each in of_ranks], counts) for name in names}


def _reduce(rule: Reducer, values: Any, weights: Sequence[int] | None = None) -> Any:
    if rule is Reducer.AVG:
        return numpy.average(values, weights=weights)
    return getattr(numpy, rule.name.lower())(values)
