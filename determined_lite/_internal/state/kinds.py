"""Telling the objects in a state apart, without importing torch or NumPy for it."""

import collections
import sys
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import generators, tree

CONTAINERS = (dict, list, set, collections.deque)


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def tensor_types() -> tuple[type, ...]:
    names = {"torch": "Tensor", "numpy": "ndarray"}
    return tuple(getattr(module, name) for key, name in names.items() if (module := sys.modules.get(key)))


def is_tensor(value: object) -> bool:
    return _is(value, "torch", "Tensor")


def is_array(value: object) -> bool:
    return _is(value, "numpy", "ndarray")


def is_dtensor(value: object) -> bool:
    return _is(value, "torch.distributed.tensor", "DTensor")


def is_lazy(value: object) -> bool:
    """A parameter or buffer of a lazy module that has not run yet."""
    return _is(value, "torch.nn.parameter", "UninitializedTensorMixin")


def is_module(value: object) -> bool:
    return _is(value, "torch.nn", "Module")


def is_optimizer(value: object) -> bool:
    return _is(value, "torch.optim", "Optimizer")


def is_scheduler(value: object) -> bool:
    return _is(value, "torch.optim.lr_scheduler", "LRScheduler")


def is_detached_state(value: object) -> bool:
    """What an optimizer's or a scheduler's `state_dict()` returns."""
    marks = ({"state", "param_groups"}, {"last_epoch", "_last_lr"})
    return isinstance(value, dict) and any(keys <= value.keys() for keys in marks)


def targets(state: object) -> dict[str, Any]:
    """The object to read or fill for each name of a user's state. None stands for an unused entry."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must map names to objects, as in {{'model': model}}, and is a {type(state).__name__}."
        )
    return {name: _target(name, value) for name, value in state.items()}


def _target(name: object, value: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"The names in state must be strings, and one is {name!r}.")
    if tree.is_stateful(value):
        return _unwrapped(value)
    if value is None or isinstance(value, CONTAINERS + tensor_types()):
        return value
    if adapter := generators.adapt(value):
        return adapter
    if _is(value, "torch.utils.data", "DataLoader"):
        raise TypeError(
            f"{tree.show((name,))} is a DataLoader, which cannot save its position. Use "
            "determined_lite.data.ResumableLoader(dataset, batch_size=...), or leave it out of the state."
        )
    raise TypeError(
        f"{tree.show((name,))} is of type {type(value).__name__}, which resume() cannot refill in place. "
        f"Put plain values in a dict or list, as in state['progress'] = {{{name!r}: ...}}, and read them "
        "from there. Other objects need state_dict() and load_state_dict()."
    )


def _unwrapped(value: Any) -> Any:
    """The module inside wrappers that only prefix its keys, so that it loads with or without them."""
    if _is(value, "torch.nn.parallel", "DistributedDataParallel") or _is(value, "torch.nn", "DataParallel"):
        return _unwrapped(value.module)
    if _is(value, "torch._dynamo.eval_frame", "OptimizedModule") and is_module(value._orig_mod):
        return _unwrapped(value._orig_mod)
    return value
