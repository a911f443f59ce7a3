"""Restores torch modules."""

import sys
from typing import Any

from determined_lite._internal.state import arrays, kinds, tree
from determined_lite._internal.state.handlers.restore import Aliases, Restore, listed
from determined_lite._internal.state.handlers.stateful import StatefulRestore
from determined_lite._internal.state.saved import SavedEntry, SavedTensor, TensorLoad


def unwrapped(value: Any) -> Any:
    """The module inside wrappers that only prefix its keys, so that it loads with or without them."""
    if any(
        kinds.is_instance(value, "torch.nn.parallel", name)
        for name in ("DistributedDataParallel", "DataParallel")
    ):
        return unwrapped(value.module)
    if kinds.is_instance(value, "torch._dynamo.eval_frame", "OptimizedModule") and kinds.is_module(
        value._orig_mod
    ):
        return unwrapped(value._orig_mod)
    return value


def restore(target: Any, saved: SavedEntry, exact: bool, aliases: Aliases) -> Restore:
    # A module's own load_state_dict may exist to adapt other models' keys, which a warm start needs.
    is_usual = _loads_as_usual(target) or (exact and isinstance(saved.preview, dict))
    return (ModuleRestore if is_usual else StatefulRestore)(target, saved, exact, aliases)


class ModuleRestore(Restore):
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
            if arrays.has_elements(like) and len(tensor.path) == 1 and not _is_extra_state(tensor.path[0]):
                if like.shape == tensor.shape or not _resizes_on_load(self.target, tensor.path[0]):
                    self._check_tensor(like, tensor, dtype=self._exact)
                self._check_has_data(like, tensor)
                self._claim(like, tensor, required=self._exact)
                # torch copies parameters and buffers, so it can read straight from the file's memory.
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


def _loads_as_usual(module: Any) -> bool:
    usual = sys.modules["torch"].nn.Module.load_state_dict
    return getattr(module.load_state_dict, "__func__", None) is usual


def _resizes_on_load(module: Any, key: str) -> bool:
    """Recognise quantization observers, which take their shape from the first batch or a saved state."""
    owner = dict(module.named_modules(remove_duplicate=False)).get(key.rpartition(".")[0])
    return any(kind.__module__.startswith(("torch.ao.quantization", "torchao")) for kind in type(owner).mro())


def _is_extra_state(key: object) -> bool:
    return str(key).endswith("_extra_state")
