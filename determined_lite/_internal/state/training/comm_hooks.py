"""The running values of torch's DDP communication hooks, such as the errors that PowerSGD feeds back."""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import generators, kinds
from determined_lite._internal.state.training import ddp, first_seen, wrappers

_TENSORS = ("error_dict", "p_memory_dict", "q_memory_dict")  # each by the number of a bucket
_TOPIC = "communication hooks"


def running_values(root: Any) -> dict[str, dict[str, Any]]:
    """By the name of the first parameter of each DDP."""
    found = dict(first_seen.recall(root, _TOPIC) or {})
    for name, (state, _) in _states(root).items():
        if state.iter:
            found[name] = {key: dict(getattr(state, key)) for key in _TENSORS if hasattr(state, key)}
            found[name]["iter"] = state.iter
            if hasattr(state, "rng"):
                found[name]["rng"] = generators.plain(state.rng.get_state(legacy=False))
    return found


def restore(root: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """If the script has yet to wrap its model or register the hook, wait for the next forward pass."""
    if not saved:
        return
    waiting: dict[str, Mapping[str, Any]] = first_seen.remember(root, {}, _TOPIC)
    waiting.update(saved)
    _load(root, waiting)

    def before_forward(*_: Any) -> None:
        _load(root, waiting)
        if kinds.import_torch().is_grad_enabled():  # Training has begun, so no hook comes any more.
            waiting.clear()
            for handle in handles:
                handle.remove()

    modules = wrappers.submodules(root) if waiting else []
    handles = [each.module.register_forward_pre_hook(before_forward) for each in modules]


def _load(root: Any, waiting: dict[str, Mapping[str, Any]]) -> None:
    for name, (state, device) in _states(root).items():
        for key, value in waiting.pop(name, {}).items():
            if key == "iter":
                state.iter = value
            elif key == "rng" and hasattr(state, key):
                state.rng.set_state(value)
            elif key in _TENSORS and hasattr(state, key):
                setattr(state, key, {bucket: tensor.to(device) for bucket, tensor in value.items()})


def _states(root: Any) -> dict[str, tuple[Any, Any]]:
    if not (states := ddp.hook_states()):
        return {}
    names = {id(parameter): name for name, parameter in wrappers.named_parameters(root).items()}
    return {names[id(first)]: (state, first.device) for first, state in states if id(first) in names}
