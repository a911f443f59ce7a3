"""Looks through the wrappers of modules, optimizers and schedulers, so that a state loads with or without."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from determined_lite._internal.state import kinds

# Activation checkpointing and FSDP keep a module under these names, and leave them out of its keys.
_HIDDEN = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Submodule(NamedTuple):
    module: Any
    prefix: str  # of its keys, as if nothing were wrapped
    wrapped_prefix: str  # of its keys in `state_dict()`


def inner_module(value: Any) -> Any:
    """The module inside wrappers that only prefix its keys."""
    name = _wrapped_name(value)
    return inner_module(getattr(value, name)) if name else value


_walked: contextvars.ContextVar[dict[int, tuple[Any, list[Submodule]]]] = contextvars.ContextVar("walked")


@contextlib.contextmanager
def walking_once() -> Iterator[None]:
    """Reuse the results of `submodules` within this block, since the training loop waits for a save."""
    token = _walked.set({})
    try:
        yield
    finally:
        _walked.reset(token)


def submodules(root: Any) -> list[Submodule]:
    """A module and all those within it, except for wrappers."""
    walked = _walked.get({})
    if id(root) not in walked:
        walked[id(root)] = root, _walk(root)
    return walked[id(root)][1]


def _walk(root: Any) -> list[Submodule]:
    found, waiting = [], [Submodule(root, "", "")]
    while waiting:
        module, prefix, wrapped_prefix = item = waiting.pop()
        children = module._modules
        if not len(children):
            found.append(item)
        elif name := _wrapped_name(module):
            waiting.append(Submodule(children[name], prefix, f"{wrapped_prefix}{name}."))
        elif name := next((name for name in _HIDDEN if name in children), None):
            waiting.append(Submodule(children[name], prefix, wrapped_prefix))
        else:
            found.append(item)
            waiting += [
                Submodule(child, f"{prefix}{name}.", f"{wrapped_prefix}{name}.")
                for name, child in children.items()
                if child is not None
            ]
    return found


def named_parameters(module: Any, start: str = "") -> dict[str, Any]:
    """A tied parameter comes once for each of its names."""
    return {
        f"{start}{prefix}{name}": parameter
        for inner, prefix, _ in submodules(module)
        for name, parameter in inner._parameters.items()
        if parameter is not None
    }


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a wrapper such as Accelerate's or Lightning's."""
    inner = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
    return inner_optimizer(inner) if kinds.is_optimizer(inner) else optimizer


def is_zero(optimizer: Any) -> bool:
    return kinds.is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def local_optimizer(optimizer: Any) -> Any:
    """The optimizer that holds this rank's running values."""
    inner = inner_optimizer(optimizer)
    return inner.optim if is_zero(inner) else inner


def inner_scheduler(value: Any) -> Any:
    is_wrapper = kinds.is_instance(value, "accelerate.scheduler", "AcceleratedScheduler")
    return value.scheduler if is_wrapper else value


def _wrapped_name(value: Any) -> str | None:
    if not kinds.is_module(value):
        return None
    if "module" in value._modules and any(
        kinds.is_instance(value, "torch.nn.parallel", name)
        for name in ("DistributedDataParallel", "DataParallel")
    ):
        return "module"
    is_compiled = "_orig_mod" in value._modules and kinds.is_instance(
        value, "torch._dynamo.eval_frame", "OptimizedModule"
    )
    return "_orig_mod" if is_compiled else None
