"""Tensors, arrays, containers and dataclasses, which are refilled in place."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from determined_lite._internal.state import arrays, instances, jax_arrays, kinds, sparse, tree
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.handlers.restore import (
    CONTAINERS,
    MISMATCH_ADVICE,
    Restore,
    dtype_of,
    kind_of,
)
from determined_lite._internal.state.saved import SavedTensor, TensorLoad
from determined_lite._internal.state.tree import Path

_SCALARS = frozenset({type(None), bool, int, float, str})
_ADVICE = f"{MISMATCH_ADVICE} Inside a dict or list, a tensor whose shape varies can start as None."


def accepts(value: object) -> bool:
    return is_container(value) or (isinstance(value, arrays.types()) and not kinds.is_jax_array(value))


def is_container(value: object) -> bool:
    return isinstance(value, CONTAINERS) or (instances.is_dataclass(value) and not kinds.is_stateful(value))


def value(target: Any) -> Any:
    """Convert a container to its base type, since resume() refills the user's own object anyway."""
    if isinstance(target, collections.deque):
        return collections.deque(target, target.maxlen)
    if type(target) is not collections.OrderedDict:
        for kind in (dict, list, set):
            if isinstance(target, kind):
                return kind(target)
    return target


def attributes(target: Any) -> dict[str, Any]:
    """The running values that a subclass of a container keeps beside its items, such as their sum."""
    if not isinstance(target, CONTAINERS):
        return {}
    kinds_of_number = (int, float, *arrays.types())
    return {
        name: item
        for name, item in getattr(target, "__dict__", {}).items()
        if isinstance(item, kinds_of_number) and not (isinstance(target, dict) and name in target)
    }


def describe(target: Any) -> dict[str, Any]:
    """Record the containers that are at several places, which equal contents alone would not show."""
    places: dict[int, list[Path]] = {}
    unvisited: list[tuple[Path, Any]] = [((), target)]
    while unvisited:
        path, found = unvisited.pop()
        if is_container(found):
            places.setdefault(id(found), []).append(path)
            if len(places[id(found)]) > 1:
                continue
        if not (isinstance(found, list) and _SCALARS.issuperset(map(type, found))):
            inside = tree.children(found).items()
            unvisited += [((*path, key), child) for key, child in inside if type(child) not in _SCALARS]
    shared = [[*map(repr, paths)] for paths in places.values() if len(paths) > 1]
    return {"shared": shared} if shared else {}


class PlainRestore(Restore):
    """Restores a tensor or a container in place, keeping its inner tensors and containers."""

    def _plan(self) -> list[TensorLoad]:
        self._check_kind((), self.target, self.saved.preview)
        self.taken: set[int] = set()  # the ids of containers that another entry fills with something else
        self._attributes: PlainRestore | None = None
        if hasattr(self.target, "__dict__") and is_container(self.target) and self.saved.extra.preview:
            live = attributes(self.target)
            self._attributes = PlainRestore(live, self.saved.extra, self._exact, self._aliases)
        loads: dict[tuple[TensorRecord, int | None], TensorLoad] = {}
        keys = []
        for tensor in self.saved.tensors:
            live, dtype, in_place = tree.find(self.target, tensor.path), "", False
            if tensor.path and arrays.for_dtype(tensor.record.dtype) is arrays.JAX:
                dtype = self._check_jax_array(live, tensor)
            else:
                in_place = self._fits_in_place(live, tensor)
            keys.append((tensor.record, id(live) if in_place else None))
            if keys[-1] not in loads:
                into = live if in_place else None
                loads[keys[-1]] = TensorLoad(self.saved, tensor, into=into, like=live, dtype=dtype)
        return [loads[key] for key in keys]

    def records(self) -> Iterable[TensorRecord]:
        return [*super().records(), *(self._attributes.records() if self._attributes else ())]

    def _fits_in_place(self, live: Any, saved: SavedTensor) -> bool:
        if saved.path and (not arrays.has_elements(live) or _is_placeholder(live, saved)):
            return False
        if kinds.is_jax_array(live):
            self._check_shape(live, saved)
            return False
        self._check_tensor(live, saved, dtype=self._exact, advice=_ADVICE)
        layout = saved.node.get("sparse", {}).get("layout")
        fits = layout == (str(live.layout) if sparse.is_sparse(live) else None)
        if not fits and not saved.path:
            raise self._mismatch((), f"has the layout {live.layout}", f"has {layout or 'a dense tensor'}")
        fits = fits and arrays.for_dtype(saved.record.dtype).is_writable(live)
        if not fits and not saved.path:
            raise self._mismatch((), "cannot be written to", "has to be loaded into it", "Pass a copy.")
        return fits and self._claim(live, saved, required=not saved.path)

    def _check_jax_array(self, live: Any, saved: SavedTensor) -> str:
        """Return the element type that a warm start converts to, if any.

        A step may turn a NumPy array into a JAX array or widen its type, so neither is a mismatch.
        """
        if arrays.has_elements(live) and not _is_placeholder(live, saved):
            self._check_shape(live, saved)
        if self._exact or not kinds.is_jax_array(live) or not live.shape:
            return ""
        return "" if "prng" in saved.node or jax_arrays.is_key(live) else arrays.JAX.dtype_name(live)

    def _check_shape(self, live: Any, saved: SavedTensor) -> None:
        if live.shape != saved.shape:
            raise self._mismatch(saved.path, f"has shape {tuple(live.shape)}", f"has {saved.shape}", _ADVICE)

    def yield_to(self, place: Path, live: Any, path: Path) -> None:
        """Leave the container `live` to the entry at `place`, which was separate from it at the save."""
        if not path:
            here = f"is the same object as {tree.show(place)}"
            raise self._mismatch((), here, "holds the two apart", "Give each a copy of its own.")
        self.taken.add(id(live))

    def _still_shared(self) -> set[int]:
        """The ids of live containers whose places also held one and the same container at the save."""
        groups = [set(group) for group in self.saved.content.get("shared", ())]
        places: dict[int, set[str]] = {}
        for path, live, _ in _pairs(self.target, self.saved.preview, ()) if groups else ():
            places.setdefault(id(live), set()).add(repr(path))
        return {key for key, paths in places.items() if any(paths <= group for group in groups)} - self.taken

    def apply(self) -> None:
        loaded = self._value()
        if is_container(self.target):
            _Refill({id(self.target), *self.taken}, self._still_shared()).fill(self.target, loaded)
        if self._attributes:
            self._attributes.apply()
            vars(self.target).update(self._attributes.target)


def keep_apart(restores: list[PlainRestore]) -> None:
    """Keep entries that start out with the same container, such as `ema = params`, from overwriting it."""
    found = [(each, *pair) for each in restores for pair in _pairs(each.target, each.saved.preview, ())]
    owners: dict[int, tuple[PlainRestore, Path, Any]] = {}
    for restore, path, live, saved in sorted(found, key=lambda item: bool(item[1])):  # Entries come first.
        owner, place, owned = owners.setdefault(id(live), (restore, path, saved))
        if owner is not restore and _content(owned) != _content(saved):
            restore.yield_to((owner.saved.name, *place), live, path)


def _pairs(live: Any, saved: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    """Each live container that a saved one would be filled into."""
    if not path or _is_reused(live, saved):
        if is_container(live):
            yield path, live, saved
        inside = tree.children(saved)
        for key, child in tree.children(live).items():
            if key in inside:
                yield from _pairs(child, inside[key], (*path, key))


def _content(saved: Any) -> Any:
    """A form of a preview that can be compared."""
    if isinstance(saved, SavedTensor):
        return saved.record
    return [(key, _content(child)) for key, child in tree.children(saved).items()] or repr(saved)


def _is_reused(live: Any, value: Any) -> bool:
    if not (is_container(live) or isinstance(live, tuple)) or kind_of(live) != kind_of(value):
        return False
    if instances.tag_of(type(live)) or instances.tag_of(type(value)):
        return type(live) is type(value) and not _holds_only_jax_arrays(live)
    return not _holds_only_jax_arrays(live)


def _holds_only_jax_arrays(live: Any) -> bool:
    """JAX code replaces such a tree and never changes it, so the script may still need the first one."""
    inside = tree.children(live).values()
    return bool(inside) and all(kinds.is_jax_array(each) or _holds_only_jax_arrays(each) for each in inside)


class _Refill(NamedTuple):
    filled: set[int]  # the ids of containers that already have their content
    shared: set[int]  # those of them that stay at several places

    def fill(self, live: Any, value: Any) -> Any:
        items = self._children(live, value)
        if instances.is_dataclass(live):
            instances.assign(live, items)
            return live
        live.clear()
        if isinstance(live, set):
            live.update(value)
        elif isinstance(live, dict):
            for key, item in items.items():
                live[key] = item
            if hasattr(value, "_metadata") and isinstance(live, collections.OrderedDict):
                vars(live)["_metadata"] = value._metadata
        else:
            live.extend(items.values())
        return live

    def _children(self, live: Any, value: Any) -> dict[Any, Any]:
        old, new = tree.children(live), tree.children(value)
        return {key: self._reuse(old[key], item) if key in old else item for key, item in new.items()}

    def _reuse(self, live: Any, value: Any) -> Any:
        """Return `value`, reusing the containers of `live` wherever their types match."""
        if not _is_reused(live, value):
            return value
        if type(value) is tuple:
            return tuple(self._children(live, value).values())
        if instances.tag_of(type(value)) == "namedtuple" or instances.is_frozen(value):
            return instances.build(type(value), self._children(live, value))
        if isinstance(live, tuple) or id(live) in self.filled:
            return live if id(live) in self.shared else value
        self.filled.add(id(live))
        return self.fill(live, value)


def _is_placeholder(live: Any, saved: SavedTensor) -> bool:
    """Recognise an initial scalar such as `tensor(0)` that training replaced with another kind of tensor."""
    if live.shape or getattr(live, "requires_grad", False):
        return False
    if (live.shape, dtype_of(live)) != (saved.shape, saved.record.dtype):
        return True
    return "device" in saved.node and live.device.type != arrays.saved_device(saved.node).type
