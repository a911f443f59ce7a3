"""The buffers with `persistent=False` that training has changed.

The others stay as the script builds them. A module may keep a buffer's length or a pointer into it as a plain
attribute, so its changed numbers and tensors are saved with the buffer.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.state import kinds
from determined_lite._internal.state.training import first_seen, wrappers

_ABSENT = object()
_TOPIC = "buffers"


def note_built(root: Any) -> None:
    """Call this before the first step, and before anything is loaded."""
    for _, module in _owners(root):
        values = {name: _copy(value) for name, value in _values(module).items()}
        tensors = {name: weakref.ref(each) for name, each in module._buffers.items() if each is not None}
        first_seen.remember(module, (values, tensors), _TOPIC)


def changed(root: Any) -> dict[str, dict[str, Any]]:
    """By the prefix of each module. All buffers count if it is not known how the module was built."""
    found = {}
    for prefix, module in _owners(root):
        recalled: tuple[dict[str, Any], dict[str, Any]] = first_seen.recall(module, _TOPIC) or ({}, {})
        built, tensors = recalled
        values = {n: value for n, value in _values(module).items() if _differs(built.get(n, _ABSENT), value)}
        buffers = {name: values.pop(name) for name in list(values) if name in module._buffers}
        if buffers:
            in_place = [
                name for name in buffers if name in tensors and tensors[name]() is module._buffers[name]
            ]
            found[prefix] = {"buffers": buffers, "attributes": values, "in_place": in_place}
    return found


def restore(root: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    for module, prefix, _ in wrappers.submodules(root) if saved else ():
        if prefix not in saved:
            continue
        vars(module).update(saved[prefix]["attributes"])
        for name, value in saved[prefix]["buffers"].items():
            live = module._buffers.get(name)
            if name in saved[prefix]["in_place"] and _fits(live, value):
                live.detach().copy_(value)  # Whatever shares this tensor saw training's changes too.
            elif name in module._non_persistent_buffers_set or not hasattr(module, name):
                moved = value.to(live.device) if live is not None and value is not None else value
                module.register_buffer(name, moved, persistent=False)


def _owners(root: Any) -> Iterator[tuple[str, Any]]:
    for module, prefix, _ in wrappers.submodules(root):
        if getattr(module, "_non_persistent_buffers_set", None):
            yield prefix, module


def _values(module: Any) -> dict[str, Any]:
    buffers = {n: value for n, value in module._buffers.items() if n in module._non_persistent_buffers_set}
    return {
        name: value.detach() if kinds.is_tensor(value) else value
        for name, value in (vars(module) | buffers).items()
        if _is_dense(value)
        or (type(value) in (bool, int, float) and name != "training")
        or (value is None and name in buffers)
    }


def _is_dense(value: Any) -> bool:
    """Leave out the tensors whose comparison fails or takes a collective."""
    torch = kinds.import_torch()
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    return is_plain and not (value.is_meta or value.is_quantized or value.is_nested)


def _copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if kinds.is_tensor(value) else value


def _differs(built: Any, value: Any) -> bool:
    if not kinds.is_tensor(built) or not kinds.is_tensor(value):
        return type(built) is not type(value) or bool(built != value)
    try:
        # A script may move or convert its model after it has resumed.
        return not kinds.import_torch().equal(built.to(value.dtype), value.cpu())
    except RuntimeError:  # An unusual type must not make the save fail.
        return False


def _fits(live: Any, value: Any) -> bool:
    if live is None or value is None or live.is_inference() or not live.is_contiguous():
        return False
    return bool((live.shape, live.dtype) == (value.shape, value.dtype))
