"""Restores torch optimizers."""

from typing import Any

from determined_lite._internal.state import arrays, gradients, kinds, tree
from determined_lite._internal.state.handlers.restore import Restore
from determined_lite._internal.state.saved import TensorLoad
from determined_lite._internal.state.tree import Path


def describe(optimizer: Any) -> dict[str, Any]:
    """Record the parameter shapes so that `resume` can check them, which `load_state_dict` does not."""
    shapes = [
        [None if kinds.is_lazy(parameter) else parameter.shape for parameter in group["params"]]
        for group in optimizer.param_groups
    ]
    return {"parameters": shapes, **gradients.describe(optimizer)}


class OptimizerRestore(Restore):
    def _plan(self) -> list[TensorLoad]:
        saved, groups = self.saved.preview, self.target.param_groups
        self._parameters: dict[Any, Any] = {}
        if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
            if "class" not in self.saved.content:
                raise self._mismatch((), "is an optimizer", "holds something else")
            return self._copies(None for _ in self.saved.tensors)  # This optimizer has a custom layout.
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
            # The optimizer was saved as a plain dict, so only its state shows the parameter shapes.
            for tensor, like in zip(self.saved.tensors, likes, strict=True):
                if tensor.shape and arrays.has_elements(like):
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
