"""What `wrap_model()` puts around a model."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from determined_lite.pytorch._data import map_leaves


class DistributedModel(torch.nn.parallel.DistributedDataParallel):
    """Passes on the model's own attributes, so that a trial reads the same with any number of ranks."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


def distributed_models(models: Sequence[torch.nn.Module]) -> list[DistributedModel]:
    return [model for model in models if isinstance(model, DistributedModel)]


@contextlib.contextmanager
def without_buffer_sync(models: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Let one rank run the models alone. DDP would wait to send its buffers to the others."""
    before = {model: model.require_forward_param_sync for model in distributed_models(models)}
    for model in before:
        model.require_forward_param_sync = False
    try:
        yield
    finally:
        for model, syncs in before.items():
            model.require_forward_param_sync = syncs


@contextlib.contextmanager
def modes_kept(models: Sequence[torch.nn.Module]) -> Iterator[None]:
    before = [(layer, layer.training) for model in models for layer in model.modules()]
    try:
        yield
    finally:
        for layer, is_training in before:
            layer.training = is_training


def use_autocast(model: torch.nn.Module) -> None:
    # Unlike a closure, a partial follows the model into a deep copy.
    model.forward = functools.partial(_forward_with_autocast, model.forward)


def _forward_with_autocast(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cuda"):
        output = forward(*args, **kwargs)
    return _widened(output)


def _widened(output: Any) -> Any:
    """The trial computes its loss outside the autocast block, where float16 would overflow."""
    if isinstance(output, dict):  # Changing it in place keeps classes such as Transformers' outputs.
        for key in list(output):
            output[key] = _widened(output[key])
        return output
    return map_leaves(output, lambda it: it.float() if getattr(it, "dtype", None) is torch.float16 else it)
