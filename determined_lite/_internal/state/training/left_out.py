"""Gathers the tensors that `state_dict()` leaves out, for a module or for an object that holds some."""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import kinds
from determined_lite._internal.state.training import (
    buffers,
    comm_hooks,
    fsdp,
    gradients,
    metrics,
    settings,
    wrappers,
)

_MOST_ITEMS = 16
_IN_MODULES = {
    "metrics": (metrics.running_values, metrics.restore),
    "gradients": (fsdp.unreduced_gradients, fsdp.restore),
    "buffers": (buffers.changed, buffers.restore),
    "comm_hooks": (comm_hooks.running_values, comm_hooks.restore),
}


def of_module(module: Any) -> dict[str, Any]:
    return {name: values for name, (read, _) in _IN_MODULES.items() if (values := read(module))}


def restore_module(module: Any, saved: Mapping[str, Any]) -> None:
    for name, (_, restore) in _IN_MODULES.items():
        restore(module, saved.get(name, {}))


def attributes(owner: Any) -> dict[str, Any]:
    """What an object of the script's own holds, such as a trainer's model and optimizer."""
    if not kinds.is_stateful(owner) or kinds.is_module(owner) or settings.has_settings(owner):
        return {}
    found: dict[str, Any] = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, list | tuple):
            found |= {f"{name}[{place}]": each for place, each in enumerate(value[:_MOST_ITEMS])}
        else:
            found[name] = value
    return found


def parts(owner: Any) -> dict[str, Any]:
    """The modules and optimizers among the `attributes`."""
    found = attributes(owner).items()
    return {
        name: wrappers.inner_module(each)
        for name, each in found
        if kinds.is_module(each) or kinds.is_optimizer(each)
    }


def of_owner(owner: Any) -> dict[str, Any]:
    found = {}
    for name, part in parts(owner).items():
        if values := of_module(part) if kinds.is_module(part) else gradients.accumulated(part):
            found[name] = values
    return {"parts": found} if found else {}


def restore_owner(owner: Any, saved: Mapping[str, Any]) -> None:
    for name, part in parts(owner).items():
        if (values := saved.get("parts", {}).get(name)) is None:
            continue
        if kinds.is_module(part):
            restore_module(part, values)
        else:
            parameters = gradients.parameters_of(part)
            moved = {
                place: values[place].to(each.device)
                for place, each in enumerate(parameters)
                if place in values
            }
            gradients.restore(parameters, moved, ())
