"""Recognising the objects of torch, JAX and NumPy, without importing any of them for it."""

import functools
import importlib
import sys
from typing import Any

from determined_lite import errors
from determined_lite._internal.util.extras import missing_extra

ML_DTYPES = "ml_dtypes."  # That package gives NumPy bfloat16 and the other small types that JAX uses.

# What a state_dict() of each kind of object always holds.
_STATE_KEYS = {
    "optimizer": {"state", "param_groups"},
    "scheduler": {"last_epoch", "_last_lr"},
    "GradScaler": {"scale", "growth_factor", "_growth_tracker"},
    "loader": {"epoch", "samples", "batches_consumed"},
    "stream": {"shards", "settings", "batches_consumed"},
}


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_jax_array(value: object) -> bool:
    return is_instance(value, "jax", "Array")


def is_data_loader(value: object) -> bool:
    return is_instance(value, "torch.utils.data", "DataLoader")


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


def owner_of_state(value: object) -> str | None:
    """The kind of object whose `state_dict()` returned `value`, if it is one that shares nothing with it."""
    keys = value.keys() if isinstance(value, dict) else set()
    return next((owner for owner, needed in _STATE_KEYS.items() if needed <= keys), None)


def import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise missing_extra("Loading torch tensors", "torch") from error
    return torch


@functools.cache
def plain_tensor_types() -> frozenset[type]:
    torch = import_torch()
    return frozenset({torch.Tensor, torch.nn.Parameter})


@functools.cache
def torch_dtype(name: str) -> Any:
    torch = import_torch()
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise errors.StateMismatch(f"The checkpoint holds {name} values, which need a newer torch.")
    return dtype


def numpy_dtype_name(dtype: Any) -> str:
    return f"{ML_DTYPES}{dtype.name}" if dtype.type.__module__ == "ml_dtypes" else str(dtype.str)


@functools.cache
def numpy_dtype(name: str) -> Any:
    import numpy

    if name.startswith(ML_DTYPES):
        try:
            importlib.import_module("ml_dtypes")  # It registers its types with NumPy.
        except ImportError as error:
            raise errors.StateMismatch(f"The checkpoint holds {name} values. Install ml_dtypes.") from error
    dtype = numpy.dtype(name.removeprefix(ML_DTYPES))
    if dtype.hasobject:
        raise ValueError("a file cannot hold Python objects")
    return dtype
