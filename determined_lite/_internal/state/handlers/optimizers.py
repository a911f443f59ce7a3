"""Saves and restores torch optimizers, with the gradients that they have yet to use."""

from typing import Any

from determined_lite._internal.state import arrays, kinds, tree
from determined_lite._internal.state.handlers.restore import Restore, listed, load_into
from determined_lite._internal.state.saved import SavedEntry, TensorLoad
from determined_lite._internal.state.training import gradients, names, wrappers
from determined_lite._internal.state.tree import Path


def value(optimizer: Any) -> Any:
    """Each rank of a `ZeroRedundancyOptimizer` saves its own part, so nothing has to be consolidated."""
    if not wrappers.is_zero(optimizer):
        return optimizer.state_dict()
    local, parameters = optimizer.optim.state, gradients.parameters_of(optimizer)
    state = {place: local[parameter] for place, parameter in enumerate(parameters) if parameter in local}
    return kinds.import_torch().optim.Optimizer.state_dict(optimizer) | {"state": state}


def describe(optimizer: Any) -> dict[str, Any]:
    """Record the parameter shapes so that `resume` can check them, which `load_state_dict` does not."""
    shapes = [
        [None if kinds.is_lazy(parameter) else parameter.shape for parameter in group["params"]]
        for group in optimizer.param_groups
    ]
    sharding = {"sharded": True, "format": 2} if wrappers.is_zero(optimizer) else {}
    return {"parameters": shapes, "zero_gradients": gradients.zeroed(optimizer), **sharding}


def extra(optimizer: Any) -> dict[str, Any]:
    accumulated = gradients.accumulated(optimizer)
    return {"gradients": accumulated} if accumulated else {}


class OptimizerRestore(Restore):
    def _plan(self) -> list[TensorLoad]:
        saved = self.saved.preview
        self._parameters: dict[Any, Any] = {}  # by their keys in the saved value
        self._added_groups: list[list[Any]] = []
        self._from_other_ranks: list[tuple[SavedEntry, list[Any], list[TensorLoad | None]]] = []
        self._in_saved_order = gradients.parameters_of(self.target)
        self._is_usual = isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()
        if self._is_usual:
            self._pair_parameters()
        elif "class" not in self.saved.content:
            raise self._mismatch((), "is an optimizer", "holds something else")
        self._plan_gradients()
        likes = [self._parameter(tensor.path) for tensor in self.saved.tensors]
        if self._is_usual:
            self._check_shapes(likes)
            self._check_same_parameters()
        if self.saved.content.get("sharded"):
            self._plan_other_ranks()
        return self._copies(likes)

    def _pair_parameters(self) -> None:
        try:
            saved_groups = [list(group["params"]) for group in self.saved.preview["param_groups"]]
        except (TypeError, LookupError):
            raise self._mismatch(("param_groups",), "lists parameters", "holds something else") from None
        self._names = self._match_names([len(keys) for keys in saved_groups])
        live = [*self._in_saved_order, *(each for group in self._added_groups for each in group)]
        places = names.match(*self._names) if self._names else None
        by_place = dict(zip(places or range(len(live)), live, strict=True))
        self._in_saved_order = [by_place[place] for place in range(len(live))]
        self._keys = [key for keys in saved_groups for key in keys]
        self._parameters = dict(zip(self._keys, self._in_saved_order, strict=True))

    def _match_names(self, saved_sizes: list[int]) -> tuple[names.Names, names.Names] | None:
        """The saved and the live names if they pair up. Otherwise parameters are matched by position."""
        known, saved = self._aliases.parameters, self.saved.content.get("names")
        live = names.of_optimizer(self.target, known)
        if saved and [len(group) for group in saved] == saved_sizes and len(saved) >= len(live):
            # Training may have added groups, as it does when it unfreezes layers.
            added = saved[len(live) :]
            can_add = all(name in known for group in added for name in group)
            if can_add and names.match(saved, [*live, *added]) is not None:
                self._added_groups = [[known[name] for name in group] for group in added]
                return saved, [*live, *added]
        if (sizes := [len(group) for group in live]) != saved_sizes:
            raise self._mismatch(("param_groups",), f"has groups of {sizes} parameters", f"has {saved_sizes}")
        return None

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
        for key, parameter, shape in zip(self._keys, self._in_saved_order, shapes, strict=False):
            if shape is not None and not kinds.is_lazy(parameter) and list(parameter.shape) != shape:
                here = f"belongs to a parameter of shape {tuple(parameter.shape)}"
                raise self._mismatch(("state", key), here, f"has {tuple(shape)}")

    def _check_same_parameters(self) -> None:
        known, trained = self._aliases.parameters, {id(parameter) for parameter in self._in_saved_order}
        then = [name for group in self.saved.content.get("names", ()) for name in group if name in known]
        if dropped := [name for name in then if id(known[name]) not in trained]:
            raise self._mismatch((), f"does not train {listed(dropped)}", "holds the state for that")

    def _plan_gradients(self) -> None:
        if self._exact:
            likes = (tree.find(self._in_saved_order, tensor.path[1:]) for tensor in self.saved.extra.tensors)
            self._gradient_loads = self._extra_loads(likes)
            self._other_loads += self._gradient_loads

    def _plan_other_ranks(self) -> None:
        """Find the parts that this rank needs and another saved, after the ranks have split them anew."""
        local = {id(each) for each in gradients.parameters_of(wrappers.local_optimizer(self.target))}
        missing = {key for key, parameter in self._parameters.items() if id(parameter) in local}
        missing -= self.saved.preview["state"].keys()
        for entry in self.saved.on_all_ranks if missing else ():
            is_same = entry.content.get("names") == self.saved.content.get("names")
            if is_same and (keys := missing & entry.preview["state"].keys()):
                missing -= keys
                loads = [
                    TensorLoad(entry, tensor, like=self._parameter(tensor.path))
                    if tensor.path[0] == "state" and tensor.path[1] in keys
                    else None
                    for tensor in entry.tensors
                ]
                self._from_other_ranks.append((entry, list(keys), loads))
                self._other_loads += filter(None, loads)

    def apply(self) -> None:
        value = self._value()
        for entry, keys, loads in self._from_other_ranks:
            state = load_into(entry, loads)["state"]
            value["state"].update({key: state[key] for key in keys})
        for parameters in self._added_groups:
            self.target.add_param_group({"params": parameters})
        if self._is_usual and self._names and self._names[0] != self._names[1]:
            value = names.reordered(value, *self._names)
        if wrappers.is_zero(self.target):
            self._load_own_part(value)
        else:
            self.target.load_state_dict(value)
        if self._exact:
            self._keep_types(value)
            self._restore_gradients()

    def _load_own_part(self, value: dict[str, Any]) -> None:
        local = self.target.optim
        keys = {id(parameter): key for key, parameter in self._parameters.items()}
        groups = []
        for group, own, saved in zip(
            self.target.param_groups, local.param_groups, value["param_groups"], strict=True
        ):
            settings = {key: item for key, item in saved.items() if key not in ("params", "param_names")}
            group.update(settings)
            groups.append(settings | {"params": [keys[id(parameter)] for parameter in own["params"]]})
        own_keys = {key for group in groups for key in group["params"]}
        state = {key: item for key, item in value["state"].items() if key in own_keys}
        local.load_state_dict({"state": state, "param_groups": groups})

    def _keep_types(self, value: Any) -> None:
        """torch gives all state its parameter's type, which rounds float32 state of bfloat16 weights."""
        holder = self.target.optim if wrappers.is_zero(self.target) else self.target
        for key, parameter in self._parameters.items():
            loaded = holder.state.get(parameter)
            for name, tensor in loaded.items() if isinstance(loaded, dict) else ():
                saved = tree.find(value, ("state", key, name))
                if kinds.is_tensor(tensor) and kinds.is_tensor(saved) and tensor.dtype != saved.dtype:
                    loaded[name] = saved.to(tensor.device)

    def _restore_gradients(self) -> None:
        if (zeros := self.saved.content.get("zero_gradients")) is not None:
            accumulated = load_into(self.saved.extra, self._gradient_loads) or {}
            gradients.restore(self._in_saved_order, accumulated.get("gradients", {}), zeros)
