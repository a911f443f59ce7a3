"""Decides whether a trial's save can copy the weights during the next batch."""

import threading

from determined_lite._internal.state.staging import WORTH_DEFERRING
from determined_lite.pytorch._context import PyTorchTrialContext

# Ours, and those that pass indices to a loader's workers.
_HARMLESS_THREADS = ("det-lite", "QueueFeederThread")


def may_overlap(context: PyTorchTrialContext) -> bool:
    if context.device.type != "cpu" or not context.experimental._overlaps_saves:
        return False
    return _has_only_torchs_own_parts(context) and not _has_started_a_thread(context)


def _has_only_torchs_own_parts(context: PyTorchTrialContext) -> bool:
    """Other layers and optimizers may keep a weight's address, or resize it."""
    layers = (layer for model in context.models for layer in model.modules())
    weights_of_others = (
        weight
        for layer in layers
        if not type(layer).__module__.startswith("torch.nn.")
        for weight in layer.parameters(recurse=False)
    )
    return all(type(each).__module__.startswith("torch.optim.") for each in context.optimizers) and all(
        weight.numel() * weight.dtype.itemsize < WORTH_DEFERRING for weight in weights_of_others
    )


def _has_started_a_thread(context: PyTorchTrialContext) -> bool:
    """It may use the model, and torch can crash if two threads use a weight that is being copied."""
    started = set(threading.enumerate()) - context.experimental._earlier_threads
    return not all(thread.name.startswith(_HARMLESS_THREADS) for thread in started)
