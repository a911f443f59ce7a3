"""The part of a save that the training loop waits for."""

from typing import Any, NamedTuple

from determined_lite._internal.state import arrays, generators, handlers, kinds, shards, tree
from determined_lite._internal.state.staging import Description, Slot, Staging
from determined_lite._internal.state.tree import Unsupported


class Snapshot(NamedTuple):
    """One rank's state. It shares nothing with the user's objects."""

    entries: dict[str, dict[str, Any]]
    generators: Any
    slots: list[Slot]  # a tree's {"tensor": n} means slots[n]
    memory: memoryview
    frozen: set[int]  # the slots that training is not expected to change


def capture(state: object, staging: Staging, *, find_frozen: bool) -> Snapshot:
    targets = {name: target for name, target in handlers.targets(state).items() if target is not None}
    # Call state_dict() before arrays.types(), because it may import torch.
    values = {name: handlers.for_target(target).value(target) for name, target in targets.items()}
    tensors = _Collector()
    encoder = tree.Encoder(arrays.types(), tensors.add)
    entries = {}
    for name, target in targets.items():
        tensors.entry = name
        try:
            entries[name] = {"value": encoder.encode(values[name]), **handlers.describe(target)}
            if extra := handlers.for_target(target).extra(target):
                entries[name] |= {"extra": encoder.encode(extra), "format": 2}
        except Unsupported as error:
            path = tree.show((name, *error.path))
            raise TypeError(f"Cannot save {path}: it is {error.what}. {error.advice}") from None
        except RecursionError:
            raise TypeError(f"Cannot save {tree.show((name,))}: it contains itself.") from None
    random_state = encoder.encode(generators.capture())
    staging.fill(tensors.descriptions, tensors.values)
    frozen = _frozen(list(targets.values()), tensors.values) if find_frozen else set()
    return Snapshot(entries, random_state, staging.slots, staging.memory, frozen)


class _Collector:
    """Gathers the tensors and arrays of a state. Tied ones are gathered once."""

    def __init__(self) -> None:
        self.entry = ""
        self.descriptions: list[Description] = []
        self.values: list[Any] = []
        self._indices: dict[object, int] = {}
        self._handlers: dict[type, Any] = {}

    def add(self, value: Any, name: str) -> dict[str, Any]:
        if (kind := type(value)) not in self._handlers:
            self._handlers[kind] = arrays.for_value(value)
        data, memory, dtype, shape, device, details = self._handlers[kind].source(value)
        index = self._indices.setdefault(memory, len(self.values))
        if index == len(self.values):
            self.values.append(data)
            self.descriptions.append((self.entry, name, dtype, shape, device))
        return {"tensor": index, **details}


def _frozen(targets: list[Any], values: list[Any]) -> set[int]:
    """Return the indices of parameters that need no gradient or belong to none of the optimizers."""
    optimized = {
        id(parameter)
        for optimizer in filter(kinds.is_optimizer, targets)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    addresses = {
        shards.local(parameter).data_ptr()
        for module in filter(kinds.is_module, targets)
        for parameter in module.parameters()
        if not parameter.requires_grad or (optimized and id(parameter) not in optimized)
    }
    return {i for i, value in enumerate(values) if kinds.is_tensor(value) and value.data_ptr() in addresses}
