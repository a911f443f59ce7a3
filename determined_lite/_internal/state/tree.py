"""Nested Python values as JSON. Every JSON object in a tree is a tag that names a type."""

import base64
import collections
import math
import pathlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from determined_lite._internal.state import instances, kinds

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


class Instance(NamedTuple):
    """A saved dataclass, named tuple or enum member, without its class."""

    tag: str
    module: str
    name: str
    content: Any  # the attributes by name, or the key of an enum's member
    fields: list[str]  # those that the class declared
    static: list[str]  # the fields that were not stored, because they hold functions


class _Attributes(dict[str, Any]):
    """Stands for an instance whose class is not at hand. It can be a key, as the instance may have been."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


def without_class(saved: Instance, path: Path) -> Any:
    return f"{saved.name}.{saved.content}" if saved.tag == "enum" else _Attributes(saved.content)


def show(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def children(value: Any) -> dict[Any, Any]:
    """What a container or instance holds, by the keys that paths use."""
    if isinstance(value, dict):
        return value
    if instances.tag_of(type(value)) in ("dataclass", "namedtuple"):
        return instances.attributes(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple | collections.deque) else {}


def find(value: Any, path: Path) -> Any:
    """What `value` holds at `path`, or None."""
    for key in path:
        if isinstance(value, list | tuple | collections.deque) and type(key) is int:
            value = value[key] if 0 <= key < len(value) else None
        else:
            value = children(value).get(key)
    return value


class Encoder:
    """Copies values into trees. `on_tensor(value, name)` gives the node of a tensor or array."""

    def __init__(self, tensor_types: tuple[type, ...], on_tensor: Callable[[Any, str], Any]) -> None:
        self.format = 1  # the oldest one that has all the tags used so far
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
            return self.mapping(value, self._children(value.items(), name), name)
        if _COLLECTIONS.get(tag) is kind:
            return {tag: self._items(value, name) if kind is tuple else self._keys(value)}
        if kind is collections.deque:
            return {"deque": self._items(value, name), "maxlen": value.maxlen}
        if (instance_tag := instances.tag_of(kind)) and not kinds.is_stateful(value):
            return self._instance(instance_tag, value, name)
        node = _encode_leaf(value)
        if node.get("dtype", "").startswith(kinds.ML_DTYPES):
            self.format = 2
        return node

    def _instance(self, tag: str, value: Any, name: str) -> dict[str, Any]:
        self.format, kind = 2, type(value)
        origin = {"module": kind.__module__, "class": kind.__qualname__}
        if tag == "enum":
            return {tag: instances.member_key(value), **origin}
        static, fields = instances.static_functions(value), instances.field_names(kind)
        stored = {key: item for key, item in instances.attributes(value).items() if key not in static}
        node = {tag: self._children(stored.items(), name), "keys": [*stored], **origin}
        return node if node["keys"] == fields else node | {"fields": fields, "static": [*static]}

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
        encoder = Encoder(self._tensor_types, _refuse_tensor)
        try:
            nodes = encoder._items(keys, "")
        except Unsupported as error:
            raise Unsupported(f"keyed by {error.what}", "Use strings, numbers or tuples of them.") from None
        self.format = max(self.format, encoder.format)
        return nodes

    def mapping(self, mapping: Any, nodes: list[Any], name: str = "") -> dict[str, Any]:
        """The node of a mapping, given those of its values."""
        tag = type(mapping).__name__
        node = {tag: nodes, "keys": self._keys(mapping)}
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
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and kind is not numpy.void:
        data = base64.b64encode(value.tobytes()).decode()
        return {"numpy_scalar": data, "dtype": kinds.numpy_dtype_name(value.dtype)}
    if torch := sys.modules.get("torch"):
        if kind is torch.Size:
            return {"torch_size": list(value)}
        if kind in (torch.dtype, torch.device):
            return {f"torch_{kind.__name__}": str(value)}
    if kinds.is_stateful(value):
        advice = "Give it a name of its own at the top of the state."
    else:
        advice = "Convert it to tensors, arrays, numbers, strings, or containers and dataclasses of these."
    raise Unsupported(f"an object of type {kind.__module__}.{kind.__qualname__}", advice)


OnTensor = Callable[[dict[str, Any], Path], Any]
OnInstance = Callable[[Instance, Path], Any]


def decode(node: Any, on_tensor: OnTensor, on_instance: OnInstance = without_class, path: Path = ()) -> Any:
    """The value of a tree, with the results of the two functions in the places of tensors and instances."""
    if type(node) is list:
        if set(map(type, node)).isdisjoint((list, dict)):
            return list(node)
        return [decode(item, on_tensor, on_instance, (*path, index)) for index, item in enumerate(node)]
    if type(node) is not dict:
        return node
    tag, content = next(iter(node.items()))
    if tag == "tensor":
        return on_tensor(node, path)
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag]()
        mapping.update(_decode_items(node, tag, on_tensor, on_instance, path))
        if "metadata" in node:
            mapping._metadata = decode(node["metadata"], on_tensor, on_instance, (*path, "_metadata"))
        if "factory" in node:
            mapping.default_factory = _FACTORIES[node["factory"]]
        return mapping
    if tag in instances.TAGS:
        if tag != "enum":
            content = _decode_items(node, tag, on_tensor, on_instance, path)
        fields, static = node.get("fields") or node.get("keys") or [], node.get("static", [])
        return on_instance(Instance(tag, node["module"], node["class"], content, fields, static), path)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content, on_tensor, on_instance, path))
    if tag == "deque":
        return collections.deque(decode(content, on_tensor, on_instance, path), node["maxlen"])
    return _decode_leaf(tag, content, node)


def _decode_items(
    node: dict[str, Any], tag: str, on_tensor: OnTensor, on_instance: OnInstance, path: Path
) -> dict[Any, Any]:
    pairs = zip(decode(node["keys"], on_tensor, on_instance, path), node[tag], strict=True)
    return {key: decode(item, on_tensor, on_instance, (*path, key)) for key, item in pairs}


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
