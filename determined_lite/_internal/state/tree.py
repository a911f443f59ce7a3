"""Nested Python values as JSON. Every JSON object in a tree is a tag that names a type."""

import base64
import collections
import math
import pathlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from determined_lite._internal.state import kinds

Path = tuple[Any, ...]  # the keys and indices that lead to a value

_EXACT_IN_JSON = frozenset({type(None), bool, int, str})
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "defaultdict": collections.defaultdict,
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}


class Unsupported(Exception):
    """A value cannot be stored. Its path grows as the exception travels outwards."""

    def __init__(self, what: str, advice: str) -> None:
        self.what, self.advice = what, advice
        self.path: Path = ()


def show(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def find(value: Any, path: Path) -> Any:
    """What `value` holds at `path`, or None."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list | tuple | collections.deque) and type(key) is int:
            value = value[key] if 0 <= key < len(value) else None
        else:
            return None
    return value


class Encoder:
    """Copies values into trees. `on_tensor(value, name)` gives the node of a tensor or array."""

    def __init__(self, tensor_types: tuple[type, ...], on_tensor: Callable[[Any, str], Any]) -> None:
        self._tensor_types = tensor_types
        self._on_tensor = on_tensor

    def encode(self, value: Any, name: str = "") -> Any:
        kind = type(value)
        if kind in _EXACT_IN_JSON:
            return value
        if isinstance(value, self._tensor_types):
            return self._on_tensor(value, name)
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._items(value, name)
        tag = kind.__name__
        if _MAPPINGS.get(tag) is kind:
            return self._mapping(tag, value, name)
        if _COLLECTIONS.get(tag) is kind:
            return {tag: self._items(value, name) if kind is tuple else self._keys(value)}
        if kind is collections.deque:
            return {"deque": self._items(value, name), "maxlen": value.maxlen}
        return _encode_leaf(value)

    def _items(self, values: Iterable[Any], name: str) -> list[Any]:
        kinds = set(map(type, values))
        if kinds <= _EXACT_IN_JSON or (kinds == {float} and all(map(math.isfinite, values))):
            return list(values)
        return self._children(enumerate(values), name)

    def _children(self, children: Iterable[tuple[Any, Any]], name: str) -> list[Any]:
        prefix = f"{name}." if name else ""
        nodes = []
        for key, value in children:
            try:
                nodes.append(self.encode(value, f"{prefix}{key}"))
            except Unsupported as error:
                error.path = (key, *error.path)
                raise
        return nodes

    def _keys(self, keys: Iterable[Any]) -> list[Any]:
        try:
            return Encoder(self._tensor_types, _refuse_tensor)._items(keys, "")
        except Unsupported as error:
            raise Unsupported(f"keyed by {error.what}", "Use strings, numbers or tuples of them.") from None

    def _mapping(self, tag: str, mapping: Any, name: str) -> dict[str, Any]:
        node = {tag: self._children(mapping.items(), name), "keys": self._keys(mapping)}
        extra: dict[str, Any] = {}
        if tag == "OrderedDict" and hasattr(mapping, "_metadata"):
            # Modules keep the version of each layer's state here.
            extra["metadata"] = self.encode(mapping._metadata, name)
        if tag == "defaultdict" and (factory := mapping.default_factory) is not None:
            if factory not in _FACTORIES.values():
                raise Unsupported("a defaultdict with a factory of its own", "Convert it with dict().")
            extra["factory"] = factory.__name__
        return node | extra


def _refuse_tensor(value: Any, name: str) -> Any:
    raise Unsupported("a tensor", "")


def _encode_leaf(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is pathlib.PosixPath:
        return {"path": str(value)}
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and value.dtype.kind != "V":
        return {"numpy_scalar": base64.b64encode(value.tobytes()).decode(), "dtype": value.dtype.str}
    if torch := sys.modules.get("torch"):
        if kind is torch.Size:
            return {"torch_size": list(value)}
        if kind in (torch.dtype, torch.device):
            return {f"torch_{kind.__name__}": str(value)}
    if kinds.is_stateful(value):
        advice = "Give it a name of its own at the top of the state."
    else:
        advice = (
            "Convert it to tensors, arrays, numbers, strings, bytes, or lists, tuples and dicts of these."
        )
    raise Unsupported(f"an object of type {kind.__module__}.{kind.__qualname__}", advice)


def decode(node: Any, on_tensor: Callable[[dict[str, Any], Path], Any], path: Path = ()) -> Any:
    """The value of a tree, with `on_tensor(node, path)` in the place of each tensor."""
    if type(node) is list:
        if set(map(type, node)).isdisjoint((list, dict)):
            return list(node)
        return [decode(item, on_tensor, (*path, index)) for index, item in enumerate(node)]
    if type(node) is not dict:
        return node
    tag, content = next(iter(node.items()))
    if tag == "tensor":
        return on_tensor(node, path)
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag]()
        for key, item in zip(decode(node["keys"], on_tensor), content, strict=True):
            mapping[key] = decode(item, on_tensor, (*path, key))
        if "metadata" in node:
            mapping._metadata = decode(node["metadata"], on_tensor, (*path, "_metadata"))
        if "factory" in node:
            mapping.default_factory = _FACTORIES[node["factory"]]
        return mapping
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content, on_tensor, path))
    if tag == "deque":
        return collections.deque(decode(content, on_tensor, path), node["maxlen"])
    return _decode_leaf(tag, content, node)


def _decode_leaf(tag: str, content: Any, node: dict[str, Any]) -> Any:
    match tag:
        case "float":
            return float(content)
        case "bytes" | "bytearray":
            return _BYTES[tag](base64.b64decode(content))
        case "complex":
            return complex(*map(float, content))
        case "range":
            return range(*content)
        case "path":
            return pathlib.Path(content)
        case "numpy_scalar":
            import numpy

            return numpy.ndarray((), kinds.numpy_dtype(node["dtype"]), base64.b64decode(content))[()]
        case "torch_size":
            return kinds.import_torch().Size(content)
        case "torch_device":
            return kinds.import_torch().device(content)
        case "torch_dtype":
            return kinds.torch_dtype(content)
    raise ValueError(f"unknown tag {tag!r}")
