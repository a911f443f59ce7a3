"""Tensors, arrays and containers, which are refilled in place."""

import collections
from typing import Any

from determined_lite._internal.state import arrays, tree
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.handlers.restore import (
    CONTAINERS,
    MISMATCH_ADVICE,
    Restore,
    dtype_of,
    kind_of,
)
from determined_lite._internal.state.saved import SavedTensor, TensorLoad


def accepts(value: object) -> bool:
    return isinstance(value, CONTAINERS + arrays.types())


def value(target: Any) -> Any:
    """Convert a container to its base type, since resume() refills the user's own object anyway."""
    if isinstance(target, collections.deque):
        return collections.deque(target, target.maxlen)
    if type(target) is not collections.OrderedDict:
        for kind in (dict, list, set):
            if isinstance(target, kind):
                return kind(target)
    return target


class PlainRestore(Restore):
    """Restores a tensor or a container in place, keeping its inner tensors and containers."""

    def _plan(self) -> list[TensorLoad]:
        self._check_kind((), self.target, self.saved.preview)
        advice = f"{MISMATCH_ADVICE} Inside a dict or list, a tensor whose shape varies can start as None."
        loads: dict[tuple[TensorRecord, int | None], TensorLoad] = {}
        keys = []
        for tensor in self.saved.tensors:
            live = tree.find(self.target, tensor.path)
            in_place = not tensor.path or (arrays.has_elements(live) and not _is_placeholder(live, tensor))
            if in_place:
                self._check_tensor(live, tensor, dtype=self._exact, advice=advice)
                in_place = arrays.for_dtype(tensor.record.dtype).is_writable(live)
                in_place = in_place and self._claim(live, tensor, required=not tensor.path)
            if not in_place and not tensor.path:
                raise self._mismatch((), "cannot be written to", "has to be loaded into it", "Pass a copy.")
            keys.append((tensor.record, id(live) if in_place else None))
            if keys[-1] not in loads:
                loads[keys[-1]] = TensorLoad(self.saved, tensor, into=live if in_place else None, like=live)
        return [loads[key] for key in keys]

    def apply(self) -> None:
        _refill(self.target, self._value(), set())


def _refill(live: Any, value: Any, filled: set[int]) -> Any:
    """Return `value`, reusing the containers of `live` wherever their types match."""
    if not isinstance(live, (*CONTAINERS, tuple)) or kind_of(live) != kind_of(value) or id(live) in filled:
        return value
    filled.add(id(live))
    if isinstance(live, set):
        live.clear()
        live.update(value)
    elif isinstance(live, dict):
        items = [(key, _refill(live.get(key), item, filled)) for key, item in value.items()]
        live.clear()
        for key, item in items:
            live[key] = item
        if hasattr(value, "_metadata") and isinstance(live, collections.OrderedDict):
            vars(live)["_metadata"] = value._metadata
    else:
        items = [*(_refill(old, new, filled) for old, new in zip(live, value, strict=False))]
        items += list(value)[len(items) :]
        if isinstance(live, tuple):
            return tuple(items) if type(value) is tuple else value
        live.clear()
        live.extend(items)
    return live


def _is_placeholder(live: Any, saved: SavedTensor) -> bool:
    """Recognise an initial scalar such as `tensor(0)` that training replaced with another shape or type."""
    differs = (live.shape, dtype_of(live)) != (saved.shape, saved.record.dtype)
    return differs and not live.shape and not getattr(live, "requires_grad", False)
