"""Warns when a checkpoint from before gradients and `requires_grad` were saved would have needed them."""

import logging
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import kinds, tree
from determined_lite._internal.state.training import gradients

logger = logging.getLogger(__name__)


def warn_of_losses(name: str, optimizer: Any, saved: Mapping[str, Any], *, is_alone: bool) -> None:
    """Such a checkpoint lists the frozen parameters, and one that had a gradient."""
    if "frozen" not in saved:
        return
    parameters = gradients.parameters_of(optimizer)
    frozen = {place for place, parameter in enumerate(parameters) if not parameter.requires_grad}
    if changed := frozen ^ {*saved["frozen"]}:
        logger.warning(
            "%d parameter(s) of %s have another requires_grad than in this checkpoint of an earlier release. "
            "They stay as the script built them.",
            len(changed),
            tree.show((name,)),
        )
    # With several optimizers, as in a GAN, one's backward pass adds to gradients that are then discarded.
    if is_alone and saved["gradient"] in range(len(parameters)):
        _warn_if_accumulated_into(parameters[saved["gradient"]], name)


def _warn_if_accumulated_into(parameter: Any, name: str) -> None:
    """A zero gradient is still unchanged at the next backward pass only if nothing cleared it."""
    if parameter.grad is not None or not parameter.requires_grad or kinds.is_lazy(parameter):
        return
    parameter.grad = gradients.zeros_for(parameter)
    marker, version = [parameter.grad], parameter.grad._version

    def before_accumulation(_: Any) -> None:
        handle.remove()
        if parameter.grad is marker.pop() and parameter.grad._version == version:
            parameter.grad = None
            logger.warning(
                "An earlier release saved this checkpoint without the gradients that %s had accumulated, so "
                "the next update lacks them.",
                tree.show((name,)),
            )

    handle = parameter.register_hook(before_accumulation)
