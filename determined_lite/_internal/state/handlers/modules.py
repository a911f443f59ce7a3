"""Restores torch modules."""

import collections
import sys
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import arrays, kinds, tree
from determined_lite._internal.state.handlers.restore import Aliases, Restore, listed, load_into
from determined_lite._internal.state.handlers.stateful import StatefulRestore
from determined_lite._internal.state.saved import SavedEntry, TensorLoad
from determined_lite._internal.state.training import left_out, wrappers


def value(module: Any) -> Any:
    """The module's state, with the keys that it would have without wrappers."""
    state, prefixes = module.state_dict(), _wrapped_prefixes(module)
    return _renamed(state, prefixes) if prefixes and isinstance(state, dict) else state


def is_plain(target: Any) -> bool:
    """Whether `target` is a module whose `value` is made by torch's own code alone."""
    if not kinds.is_module(target):
        return False
    members = [target]
    for member in members:
        if member._state_dict_hooks or member._state_dict_pre_hooks or "state_dict" in vars(member):
            return False
        if children := member._modules:
            members += [child for child in children.values() if child is not None]
    usual = sys.modules["torch"].nn.Module
    return not _wrapped_prefixes(target) and all(
        getattr(kind, method) is getattr(usual, method)
        for kind in set(map(type, members))
        for method in ("state_dict", "_save_to_state_dict", "get_extra_state")
    )


def describe(module: Any) -> dict[str, Any]:
    return {"format": 2} if _wrapped_prefixes(module) else {}


def restore(target: Any, saved: SavedEntry, exact: bool, aliases: Aliases) -> Restore:
    # A module's own load_state_dict may exist to adapt other models' keys, which a warm start needs.
    is_usual = _loads_as_usual(target) or (exact and isinstance(saved.preview, dict))
    return (ModuleRestore if is_usual else AdaptingRestore)(target, saved, exact, aliases)


class ModuleRestore(Restore):
    def _plan(self) -> list[TensorLoad]:
        live, saved = self.target.state_dict(), self.saved.preview
        self._check_kind((), live, saved)
        self._prefixes = _wrapped_prefixes(self.target)
        if live.keys() == saved.keys():  # Format 1 kept the prefixes of inner wrappers.
            self._prefixes = {}
        live = _renamed(live, self._prefixes) if self._prefixes else live
        if self._exact:
            self._other_loads = self._extra_loads(None for _ in self.saved.extra.tensors)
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
            if arrays.has_elements(like) and len(tensor.path) == 1 and not _is_extra_state(tensor.path[0]):
                if like.shape == tensor.shape or not _resizes_on_load(self.target, tensor.path[0]):
                    self._check_tensor(like, tensor, dtype=self._exact)
                self._claim(like, tensor, required=self._exact)
                # torch copies parameters and buffers, so it can read straight from the file's memory.
                if copies:
                    self._borrowing.add(loads[-1])
        return loads

    def apply(self) -> None:
        self.target.load_state_dict(_wrapped(self._value(), self._prefixes))
        if self._exact and self.saved.extra.preview:
            left_out.restore_module(self.target, load_into(self.saved.extra, self._other_loads))

    def _run(self, load: TensorLoad) -> Any:
        return load.run(borrow=load in self._borrowing)


class AdaptingRestore(StatefulRestore):
    def apply(self) -> None:
        self.target.load_state_dict(_wrapped(self._value(), _wrapped_prefixes(self.target)))


def _wrapped_prefixes(module: Any) -> dict[str, str]:
    """For each module inside a wrapper, the prefix of its keys without wrappers, by the one with them."""
    return {wrapped: plain for _, plain, wrapped in wrappers.submodules(module) if wrapped != plain}


def _wrapped(state: Any, prefixes: Mapping[str, str]) -> Any:
    if not prefixes or not isinstance(state, dict):
        return state
    return _renamed(state, {plain: wrapped for wrapped, plain in prefixes.items()})


def _renamed(state: Mapping[str, Any], prefixes: Mapping[str, str]) -> Any:
    def rename(key: str) -> str:
        prefix = key
        while (prefix := prefix[: prefix.rfind(".", 0, -1) + 1]) and prefix not in prefixes:
            pass
        return prefixes.get(prefix, "") + key[len(prefix) :]

    renamed: Any = collections.OrderedDict((rename(key), value) for key, value in state.items())
    # This has the version of each module's state. A module comes after its wrapper, and so replaces it.
    versions = getattr(state, "_metadata", {}).items()
    renamed._metadata = collections.OrderedDict(
        (prefixes.get(f"{name}.", f"{name}.")[:-1], version) for name, version in versions
    )
    return renamed


def _loads_as_usual(module: Any) -> bool:
    usual = sys.modules["torch"].nn.Module.load_state_dict
    return getattr(module.load_state_dict, "__func__", None) is usual


def _resizes_on_load(module: Any, key: str) -> bool:
    """Recognise quantization observers, which take their shape from the first batch or a saved state."""
    prefix = key[: key.rfind(".") + 1]
    owner = next((each for each, *prefixes in wrappers.submodules(module) if prefix in prefixes), None)
    return any(kind.__module__.startswith(("torch.ao.quantization", "torchao")) for kind in type(owner).mro())


def _is_extra_state(key: object) -> bool:
    return str(key).endswith("_extra_state")
