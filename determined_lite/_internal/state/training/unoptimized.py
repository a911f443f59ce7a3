"""The accumulated gradients of parameters that are in no optimizer of the state, as with hand-written SGD.

No step marks these gradients as used. They count as used once a parameter has changed since the last backward
pass. Those of layers that nothing updates count as used after a step of any optimizer.
"""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

from determined_lite._internal.state import kinds
from determined_lite._internal.state.training import gradients


class Unoptimized:
    """Follows one model, through the first of its parameters that gets a gradient after `watch()`."""

    def __init__(self) -> None:
        self._parameters: dict[str, Any] = {}
        self._hooks: dict[int, Any] = {}  # by the id of their parameter
        self._witness: Any = None
        self._version = 0  # of the witness, in the last backward pass
        self._is_updated = False  # The script has changed the witness between two backward passes.
        self._is_used = False

    def watch(self, parameters: Mapping[str, Any], optimized: Container[int]) -> None:
        hooks = self._hooks
        self._parameters = {
            name: each
            for name, each in parameters.items()
            if (key := id(each)) not in optimized
            and each.requires_grad
            and (key in hooks or _takes_hook(each))
        }
        if hooks.keys() == set(map(id, self._parameters.values())):
            return
        by_id = {id(each): each for each in self._parameters.values()}
        self._keep_hooks(by_id)
        for key in by_id.keys() - self._hooks.keys():
            each = by_id[key]
            hook = functools.partial(self._in_backward, each)
            self._hooks[key] = each.register_hook(kinds.import_torch().utils.hooks.unserializable_hook(hook))

    def note_step(self) -> None:
        self._is_used = not self._is_updated

    def accumulated(self) -> dict[str, Any]:
        if self._witness is None or self._is_used or self._witness._version != self._version:
            return {}
        found = {name: each.grad for name, each in self._parameters.items() if each.grad is not None}
        return {} if all(map(gradients.is_zero, found.values())) else found

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name, each in self._parameters.items():
            if name in saved and saved[name].shape == each.shape:
                gradients.restore([each], {0: saved[name].to(each.device)}, ())
                self._witness, self._version, self._is_used = each, each._version, False

    def close(self) -> None:
        self._keep_hooks(())

    def _keep_hooks(self, ids: Iterable[int]) -> None:
        for key in self._hooks.keys() - ids:
            self._hooks.pop(key).remove()

    def _in_backward(self, parameter: Any, _gradient: Any) -> None:
        if len(self._hooks) > 1:
            self._keep_hooks([id(parameter)])
        self._is_updated |= parameter is self._witness and parameter._version != self._version
        self._witness, self._version, self._is_used = parameter, parameter._version, False


def _takes_hook(tensor: Any) -> bool:
    """Subclasses are left out, because a lazy parameter takes no hook and a sharded one never runs it."""
    return type(tensor) in kinds.plain_tensor_types() and tensor.is_leaf and not tensor.is_inference()
