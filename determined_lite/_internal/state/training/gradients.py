"""Saves the gradients of an accumulation that has not reached its optimizer step.

The usual loop also has gradients when it saves, but only until its next `zero_grad()`. To tell the two apart,
each step marks one gradient that it has used.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.state import kinds, shards

_MARK = "_determined_lite_mark"


class _Mark(NamedTuple):
    version: int  # torch raises it whenever the gradient is changed
    may_be_zeroed: bool  # in place, and not set to None


class Marker:
    """Marks the gradients of one optimizer as used. Its `after_step` is the optimizer's hook."""

    def __init__(self) -> None:
        self._last: Any = None  # the parameter whose gradient has the mark
        self._probe: Any = None
        self.outlast_steps = False  # The script adds to gradients that a step has used.

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if self.outlast_steps:
            return
        is_first = self._last is None
        if is_first or self._last.grad is None:
            self._last = next((each for each in parameters_of(optimizer) if each.grad is not None), None)
        if self._last is None:
            return
        gradient = self._last.grad
        # Plain values, because the script may pickle this gradient.
        setattr(gradient, _MARK, (gradient._version, is_first or hasattr(gradient, _MARK)))
        if is_first and self._probe is None and self._last.requires_grad:
            self._probe = self._last.register_hook(self._before_backward)

    def close(self) -> None:
        if self._probe is not None:
            self._probe.remove()

    def _before_backward(self, _: Any) -> None:
        """Look once whether the script goes on adding to gradients that a step has used."""
        self.close()
        gradient = self._last.grad if self._last is not None else None
        # Zeroing through `.data` leaves the version as it was.
        if gradient is not None and _mark(gradient) and not is_zero(gradient):
            self.outlast_steps = True


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def accumulated(optimizer: Any) -> dict[int, Any]:
    """The gradients that the next step will use, by their parameter's place in the optimizer."""
    gradients = _gradients(optimizer)
    if any(map(_mark, gradients.values())) or all(map(is_zero, gradients.values())):
        return {}
    return gradients


def zeroed(optimizer: Any) -> list[int]:
    """The places of gradients that may be zero, and not None, when the next backward pass begins.

    An optimizer skips a parameter without a gradient, and still moves one whose gradient is zero.
    """
    gradients = _gradients(optimizer)
    if any(mark and not mark.may_be_zeroed for mark in map(_mark, gradients.values())):
        return []
    return [place for place, gradient in gradients.items() if not gradient.is_sparse]


def restore(parameters: Sequence[Any], gradients: Mapping[int, Any], zeros: Iterable[int]) -> None:
    """`parameters` are in the order of the saved optimizer."""
    zeros = set(zeros)
    for place, parameter in enumerate(parameters):
        if kinds.is_lazy(parameter):
            continue
        parameter.grad = None
        if place in gradients:
            if getattr(parameter, "grad_dtype", None) not in (None, gradients[place].dtype):
                parameter.grad_dtype = gradients[place].dtype
            parameter.grad = gradients[place]
        elif place in zeros:
            parameter.grad = zeros_for(parameter)


def zeros_for(parameter: Any) -> Any:
    return kinds.import_torch().zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))


def _gradients(optimizer: Any) -> dict[int, Any]:
    found = (None if kinds.is_lazy(each) else each.grad for each in parameters_of(optimizer))
    return {place: gradient for place, gradient in enumerate(found) if gradient is not None}


def _mark(gradient: Any) -> _Mark | None:
    """The gradient's mark, unless it has been changed since."""
    mark = getattr(gradient, _MARK, None)
    return _Mark(*mark) if mark and mark[0] == gradient._version else None


def is_zero(gradient: Any) -> bool:
    """Look only at this rank's shard, because reducing a DTensor is a collective."""
    try:
        return not (gradient._values() if gradient.is_sparse else shards.local(gradient)).any()
    except RuntimeError:  # An unusual type or layout must not make the save fail.
        return False
