"""Warns when a resumed run would miss gradients or `requires_grad`, which no `state_dict` holds."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from determined_lite._internal.state import kinds, tree

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 16


def describe(optimizer: Any) -> dict[str, Any]:
    """Return the indices of the frozen parameters, and of one with a nonzero gradient if it is found."""
    parameters = _parameters(optimizer)
    frozen = [place for place, parameter in enumerate(parameters) if not parameter.requires_grad]
    last = next((i for i in reversed(range(len(parameters))) if _has_plain_gradient(parameters[i])), None)
    return {
        "frozen": frozen,
        "gradient": last if last is not None and _is_used(parameters[last].grad) else None,
    }


def watch(optimizers: Iterable[tuple[str, Any, Mapping[str, Any]]]) -> None:
    """Warn about lost state. Each item is a name, a loaded optimizer and its saved `describe` result."""
    optimizers = list(optimizers)
    for name, optimizer, saved in optimizers:
        if "frozen" not in saved:
            continue
        parameters, now = _parameters(optimizer), describe(optimizer)
        if changed := {*now["frozen"]} ^ {*saved["frozen"]}:
            logger.warning(
                "%d parameter(s) of %s have another requires_grad than when they were saved, and resume() "
                "does not restore it. Freeze and unfreeze by the step that it returns.",
                len(changed),
                tree.show((name,)),
            )
        # With several optimizers, as in a GAN, one's backward pass adds to gradients that are then discarded.
        if len(optimizers) == 1 and saved["gradient"] in range(len(parameters)):
            _warn_if_accumulated_into(parameters[saved["gradient"]], name)


def _warn_if_accumulated_into(parameter: Any, name: str) -> None:
    """Warn if the next backward pass comes before `zero_grad()`, because the saved gradients mattered.

    A zero gradient is set as a marker. It is still unchanged at that pass only if nothing cleared it.
    """
    if parameter.grad is not None or not parameter.requires_grad or kinds.is_lazy(parameter):
        return
    parameter.grad = kinds.import_torch().zeros_like(parameter)
    marker, version = [parameter.grad], parameter.grad._version

    def before_accumulation(_: Any) -> None:
        handle.remove()
        if parameter.grad is marker.pop() and parameter.grad._version == version:
            parameter.grad = None
            logger.warning(
                "The checkpoint was saved while %s held accumulated gradients, which are not stored, so the "
                "next update lacks them. Call should_preempt() and save() only after optimizer.step().",
                tree.show((name,)),
            )

    handle = parameter.register_hook(before_accumulation)


def _is_used(gradient: Any) -> bool:
    """Check only a sample of rows for a nonzero value, because the training loop is waiting."""
    try:
        rows = gradient[:: max(len(gradient) // _SAMPLED_ROWS, 1)] if gradient.ndim else gradient
        return bool(rows.any())
    except RuntimeError:  # An unusual type or layout must not make the save fail.
        return False


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_plain_gradient(parameter: Any) -> bool:
    """Exclude DTensors, because reducing one is a collective that other ranks may not join."""
    gradient = parameter.grad
    return gradient is not None and not gradient.is_sparse and not kinds.is_dtensor(gradient)
