"""Recognising the objects of torch and NumPy, without importing either for it."""

import functools
import sys
from typing import Any

from determined_lite import errors
from determined_lite._internal.util.extras import missing_extra


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_lazy(value: object) -> bool:
    """A parameter or buffer of a lazy module that has not run yet."""
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_optimizer(value: object) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def is_scheduler(value: object) -> bool:
    return is_instance(value, "torch.optim.lr_scheduler", "LRScheduler")


def is_detached_state(value: object) -> bool:
    """Recognise the result of an optimizer's or scheduler's `state_dict()`."""
    marks = ({"state", "param_groups"}, {"last_epoch", "_last_lr"})
    return isinstance(value, dict) and any(keys <= value.keys() for keys in marks)


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise missing_extra("Loading torch tensors", "torch") from error
    return torch


@functools.cache
def torch_dtype(name: str) -> Any:
    torch = import_torch()
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise errors.StateMismatch(f"The checkpoint holds {name} values, which need a newer torch.")
    return dtype


@functools.cache
def numpy_dtype(name: str) -> Any:
    import numpy

    dtype = numpy.dtype(name)
    if dtype.hasobject:
        raise ValueError("a file cannot hold Python objects")
    return dtype
