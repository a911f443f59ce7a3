"""The training metrics since the last report, which a checkpoint carries over a stop."""

import functools
import inspect
import logging
from typing import Any

import torch

from determined_lite import core
from determined_lite._internal.state import capture
from determined_lite.pytorch import _reducers
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._reducers import MetricReducer, Metrics
from determined_lite.pytorch._trial import PyTorchTrial

logger = logging.getLogger(__name__)

# A reducer may refer to these, and collects no values in them.
_SURROUNDINGS = (
    functools.partial,
    logging.Logger,
    core.DistributedContext,
    PyTorchTrial,
    PyTorchTrialContext,
)


class Workload:
    """It is true while it has batches."""

    def __init__(self, context: PyTorchTrialContext) -> None:
        self._context = context
        self._batches: list[Metrics] = []
        self._incomplete: set[int] = set()  # the places of reducers that have lost values in a restart

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add(self, result: Any) -> None:
        metrics = {"loss": result} if isinstance(result, torch.Tensor) else result
        if not isinstance(metrics, dict):
            raise TypeError(f"train_batch() must return the loss or a dict of metrics, not {result!r}.")
        self._batches.append({name: _kept(value) for name, value in metrics.items()})

    def close(self) -> tuple[Metrics, list[Metrics]]:
        """Return the metrics of the whole workload, and those of each batch. All ranks call this."""
        allgather = self._context.distributed.allgather
        own = [*map(_reducers.to_numpy, self._batches)]
        of_ranks, incomplete = zip(*allgather((own, self._incomplete)), strict=True)
        self._batches, self._incomplete = [], set()
        left_out = set().union(*incomplete)
        reducers = [it for place, it in self._training_reducers().items() if place not in left_out]
        of_batches = _reducers.average_ranks(of_ranks)
        return _reducers.average(of_batches) | _reducers.reduce_custom(reducers, allgather), of_batches

    def state(self) -> dict[str, Any]:
        reducers = self._training_reducers() if self._batches else {}
        return {
            "ranks": self._context.distributed.size,
            "batches": [*map(_savable, self._batches)],
            "reducers": {
                place: None if place in self._incomplete else _collected(each.reducer)
                for place, each in reducers.items()
            },
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._batches = saved["batches"]
        if not self._batches:
            return
        self._context.reset_reducers()
        collected = saved["reducers"] if saved["ranks"] == self._context.distributed.size else {}
        for place, (reducer, name, *_) in self._training_reducers().items():
            if (attributes := collected.get(place)) is not None:
                vars(reducer).update(attributes)
                continue
            self._incomplete.add(place)
            logger.warning(
                "The checkpoint lacks what the reducer %s had collected, so the next report leaves it out.",
                name or type(reducer).__name__,
            )

    def _training_reducers(self) -> dict[int, _reducers.WrappedReducer]:
        return {place: each for place, each in enumerate(self._context._reducers) if each.for_training}


def _kept(value: Any) -> Any:
    """Single numbers stay on their GPU until the report, so that the loop does not wait for them."""
    if not isinstance(value, torch.Tensor):
        return value
    return _reducers.as_array(value).copy() if value.is_cpu or value.ndim else value.detach().clone()


def _collected(reducer: MetricReducer) -> dict[str, Any] | None:
    """The reducer's attributes, or None if one of them cannot be saved."""
    attributes = {
        name: value
        for name, value in vars(reducer).items()
        if not (inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, _SURROUNDINGS))
    }
    return attributes if _can_save(attributes) else None


def _savable(metrics: Metrics) -> Metrics:
    """A metric such as an image must not keep a stop from saving the weights."""
    arrays = _reducers.to_numpy(metrics)
    return arrays if _can_save(arrays) else {name: it for name, it in arrays.items() if _can_save(it)}


def _can_save(value: Any) -> bool:
    try:
        capture.check({"value": [value]})
    except TypeError:
        return False
    return True
