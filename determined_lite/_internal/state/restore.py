"""Loading each kind of object in two phases: check everything, then change."""

import abc
import collections
import contextlib
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.state import capture, dtypes, kinds, tree
from determined_lite._internal.state.aliases import Aliases
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.saved import SavedEntry, SavedTensor, TensorLoad
from determined_lite._internal.state.tree import Path

_WAY_OUT = "Build it as the saving script did, or start a new run and take what fits with warm_start."


def prepare(entries: Sequence[tuple[Any, SavedEntry]], *, exact: bool) -> list["Restore"]:
    """Raises `StateMismatch` and changes nothing. Unless `exact`, element types may be converted."""
    aliases, restores = Aliases(), {}
    # What is inside a container can be replaced, so it has the last claim to memory that is shared.
    for target, saved in sorted(entries, key=lambda entry: isinstance(entry[0], kinds.CONTAINERS)):
        restores[saved.name] = _restore_type(target, saved, exact)(target, saved, exact, aliases)
    return [restores[saved.name] for _, saved in entries]


def _restore_type(target: Any, saved: SavedEntry, exact: bool) -> type["Restore"]:
    if kinds.is_optimizer(target):
        return _Optimizer
    # A module's own load_state_dict may exist to adapt other models' keys, which a warm start needs.
    if kinds.is_module(target) and (_loads_as_usual(target) or (exact and isinstance(saved.preview, dict))):
        return _Module
    return _Stateful if tree.is_stateful(target) else _Plain


def listed(names: Iterable[Any]) -> str:
    shown = sorted(map(repr, names))
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


class Restore(abc.ABC):
    def __init__(self, target: Any, saved: SavedEntry, exact: bool, aliases: Aliases) -> None:
        self.target, self.saved, self._exact, self._aliases = target, saved, exact, aliases
        self._check_class()
        self._loads = self._plan()

    def records(self) -> Iterable[TensorRecord]:
        return (record for load in self._loads for record in load.records())

    @abc.abstractmethod
    def _plan(self) -> list[TensorLoad]:
        """Check the fit, and say how each of `saved.tensors` is loaded."""

    def apply(self) -> None:
        self.target.load_state_dict(self._value())

    def _value(self) -> Any:
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else contextlib.nullcontext():
            results: dict[TensorLoad, Any] = {}
            for load in self._loads:
                if load not in results:
                    results[load] = self._run(load)
        return self.saved.value([results[load] for load in self._loads])

    def _run(self, load: TensorLoad) -> Any:
        return load.run()

    def _copies(self, likes: Iterable[Any]) -> list[TensorLoad]:
        """New tensors, tied where the saved ones were."""
        loads: dict[TensorRecord, TensorLoad] = {}
        for tensor, like in zip(self.saved.tensors, likes, strict=True):
            if tensor.record not in loads:
                loads[tensor.record] = TensorLoad(self.saved, tensor, like=like)
        return [loads[tensor.record] for tensor in self.saved.tensors]

    def _mismatch(self, path: Path, here: str, there: str, advice: str = _WAY_OUT) -> errors.StateMismatch:
        return errors.StateMismatch(
            f"{tree.show((self.saved.name, *path))} {here}, but checkpoint {self.saved.reader.name} "
            f"{there}. {advice}"
        )

    def _claim(self, live: Any, saved: SavedTensor, *, required: bool) -> bool:
        """Whether `saved` can be loaded into `live` without overwriting another value of the state."""
        rival = self._aliases.claim(live, saved.record, (self.saved.name, *saved.path))
        if rival and required:
            here = f"shares its memory with {tree.show(rival)}"
            raise self._mismatch(saved.path, here, "holds the two apart", "Give each a tensor of its own.")
        return rival is None

    def _check_class(self) -> None:
        live, saved = capture.class_name(self.target), self.saved.content.get("class")
        if live and saved and live != saved:
            raise self._mismatch((), f"is of type {live}", f"holds the state of {saved}")

    def _check_kind(self, path: Path, live: Any, saved: Any) -> None:
        if _kind(live) != _kind(saved):
            raise self._mismatch(path, f"needs {_kind(live)}", f"holds {_kind(saved)} there")

    def _check_tensor(self, live: Any, saved: SavedTensor, *, dtype: bool, advice: str = _WAY_OUT) -> None:
        self._check_kind(saved.path, live, saved)
        if live.shape != saved.shape:
            raise self._mismatch(saved.path, f"has shape {tuple(live.shape)}", f"has {saved.shape}", advice)
        if dtype and _dtype(live) != saved.record.dtype:
            raise self._mismatch(saved.path, f"is {_dtype(live)}", f"has {saved.record.dtype}", advice)


class _Module(Restore):
    def _plan(self) -> list[TensorLoad]:
        live, saved = self.target.state_dict(), self.saved.preview
        self._check_kind((), live, saved)
        if missing := live.keys() - saved.keys():
            raise self._mismatch((), f"has {listed(missing)}", "does not")
        if unexpected := saved.keys() - live.keys():
            raise self._mismatch((), f"lacks {listed(unexpected)}", "has that")
        loads, copies = [], _loads_as_usual(self.target)
        self._borrowing = set()
        for key, value in live.items():
            if kinds.is_tensor(value) and not _is_extra_state(key):
                self._check_kind((key,), value, saved[key])
        for tensor in self.saved.tensors:
            like = tree.find(live, tensor.path)
            loads.append(TensorLoad(self.saved, tensor, like=like))
            if _is_settled(like) and len(tensor.path) == 1 and not _is_extra_state(tensor.path[0]):
                if like.shape == tensor.shape or not _resizes_on_load(self.target, tensor.path[0]):
                    self._check_tensor(like, tensor, dtype=self._exact)
                self._check_has_data(like, tensor)
                self._claim(like, tensor, required=self._exact)
                # torch copies parameters and buffers, so the file's own memory will do.
                if copies:
                    self._borrowing.add(loads[-1])
        return loads

    def _check_has_data(self, live: Any, saved: SavedTensor) -> None:
        if getattr(live, "is_meta", False):
            raise self._mismatch(
                saved.path, "is a meta tensor", "has data", "Call to_empty() before resume()."
            )

    def _run(self, load: TensorLoad) -> Any:
        return load.run(borrow=load in self._borrowing)


class _Optimizer(Restore):
    def _plan(self) -> list[TensorLoad]:
        saved, groups = self.saved.preview, self.target.param_groups
        self._parameters: dict[Any, Any] = {}
        if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
            if "class" not in self.saved.content:
                raise self._mismatch((), "is an optimizer", "holds something else")
            return self._copies(None for _ in self.saved.tensors)  # a layout of the optimizer's own
        try:
            saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
            self._parameters = {key: None for group in saved["param_groups"] for key in group["params"]}
        except (TypeError, LookupError):
            raise self._mismatch(("param_groups",), "lists parameters", "holds something else") from None
        if (sizes := [len(group["params"]) for group in groups]) != saved_sizes:
            raise self._mismatch(("param_groups",), f"has groups of {sizes} parameters", f"has {saved_sizes}")
        for group, saved_group in zip(groups, saved["param_groups"], strict=True):
            self._parameters.update(zip(saved_group["params"], group["params"], strict=True))
        likes = [self._parameter(tensor.path) for tensor in self.saved.tensors]
        self._check_shapes(likes)
        return self._copies(likes)

    def _parameter(self, path: Path) -> Any:
        return self._parameters.get(path[1]) if len(path) > 2 and path[0] == "state" else None

    def _check_shapes(self, likes: list[Any]) -> None:
        recorded = self.saved.content.get("parameters")
        if recorded is None:
            # Saved as a plain dict, so only the state itself tells of its parameters.
            for tensor, like in zip(self.saved.tensors, likes, strict=True):
                if tensor.shape and _is_settled(like):
                    self._check_tensor(like, tensor, dtype=False)
            return
        shapes = (shape for group in recorded for shape in group)
        for (key, parameter), shape in zip(self._parameters.items(), shapes, strict=False):
            if shape is not None and not kinds.is_lazy(parameter) and list(parameter.shape) != shape:
                here = f"belongs to a parameter of shape {tuple(parameter.shape)}"
                raise self._mismatch(("state", key), here, f"has {tuple(shape)}")

    def apply(self) -> None:
        value = self._value()
        self.target.load_state_dict(value)
        if not self._exact:
            return
        # torch converts all state to its parameter's type, which rounds float32 state of bfloat16 weights.
        for key, parameter in self._parameters.items():
            loaded = self.target.state.get(parameter)
            for name, tensor in loaded.items() if isinstance(loaded, dict) else ():
                saved = tree.find(value, ("state", key, name))
                if kinds.is_tensor(tensor) and kinds.is_tensor(saved) and tensor.dtype != saved.dtype:
                    loaded[name] = saved.to(tensor.device)


class _Stateful(Restore):
    def _plan(self) -> list[TensorLoad]:
        if check := getattr(self.target, "check_state_dict", None):
            try:
                check(self.saved.preview)
            except errors.StateMismatch as error:
                raise errors.StateMismatch(f"{tree.show((self.saved.name,))}: {error}") from None
        live = current_value(self.target) if self.saved.tensors else None
        likes = [tree.find(live, tensor.path) for tensor in self.saved.tensors]
        for tensor, like in zip(self.saved.tensors, likes, strict=True):
            if _is_settled(like):
                self._check_tensor(like, tensor, dtype=False)
        return self._copies(likes)


class _Plain(Restore):
    """A tensor, or a container whose tensors and inner containers keep their identity."""

    def _plan(self) -> list[TensorLoad]:
        self._check_kind((), self.target, self.saved.preview)
        advice = f"{_WAY_OUT} Inside a dict or list, a tensor whose shape varies can start as None."
        loads: dict[tuple[TensorRecord, int | None], TensorLoad] = {}
        keys = []
        for tensor in self.saved.tensors:
            live = tree.find(self.target, tensor.path)
            in_place = not tensor.path or (_is_settled(live) and not _is_placeholder(live, tensor))
            if in_place:
                self._check_tensor(live, tensor, dtype=self._exact, advice=advice)
                in_place = _is_writable(live) and self._claim(live, tensor, required=not tensor.path)
            if not in_place and not tensor.path:
                raise self._mismatch((), "cannot be written to", "has to be loaded into it", "Pass a copy.")
            keys.append((tensor.record, id(live) if in_place else None))
            if keys[-1] not in loads:
                loads[keys[-1]] = TensorLoad(self.saved, tensor, into=live if in_place else None, like=live)
        return [loads[key] for key in keys]

    def apply(self) -> None:
        _refill(self.target, self._value(), set())


def current_value(target: Any) -> Any:
    """The value to compare a saved one with. Some objects have none before they are first used."""
    if not tree.is_stateful(target):
        return target
    try:
        return target.state_dict()
    except Exception:
        return None


def _refill(live: Any, value: Any, filled: set[int]) -> Any:
    """`value`, held in `live`'s own containers wherever they match."""
    if not isinstance(live, (*kinds.CONTAINERS, tuple)) or _kind(live) != _kind(value) or id(live) in filled:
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


def _kind(value: Any) -> str:
    if isinstance(value, SavedTensor):
        return "a tensor" if dtypes.is_torch(value.record.dtype) else "an array"
    if kinds.is_tensor(value):
        return "a tensor"
    if kinds.is_array(value):
        return "an array"
    kind = next((kind for kind in (*kinds.CONTAINERS, tuple) if isinstance(value, kind)), type(value))
    return f"a {kind.__name__}"


def _dtype(live: Any) -> str:
    return str(live.dtype) if kinds.is_tensor(live) else str(live.dtype.str)


def _loads_as_usual(module: Any) -> bool:
    usual = sys.modules["torch"].nn.Module.load_state_dict
    return getattr(module.load_state_dict, "__func__", None) is usual


def _resizes_on_load(module: Any, key: str) -> bool:
    """Quantization's observers learn the number of channels from the first batch, or from a saved state."""
    owner = dict(module.named_modules(remove_duplicate=False)).get(key.rpartition(".")[0])
    return any(kind.__module__.startswith(("torch.ao.quantization", "torchao")) for kind in type(owner).mro())


def _is_extra_state(key: object) -> bool:
    return str(key).endswith("_extra_state")


def _is_settled(live: Any) -> bool:
    """A tensor or array with a shape to hold a saved one to. Empty ones usually grow."""
    if kinds.is_tensor(live):
        return not kinds.is_lazy(live) and live.numel() > 0
    return kinds.is_array(live) and math.prod(live.shape) > 0


def _is_placeholder(live: Any, saved: SavedTensor) -> bool:
    """A start value such as `tensor(0)`, which arithmetic has since replaced with another type."""
    differs = (live.shape, _dtype(live)) != (saved.shape, saved.record.dtype)
    return differs and not live.shape and not getattr(live, "requires_grad", False)


def _is_writable(live: Any) -> bool:
    if kinds.is_array(live):
        return bool(live.flags.writeable)
    expanded = any(stride == 0 and size > 1 for stride, size in zip(live.stride(), live.shape, strict=True))
    return not (expanded and live.numel()) and not live.is_meta and not live.is_inference()
