"""The part of a save that the training loop waits for."""

import collections
import functools
import sys
from typing import Any, NamedTuple

from determined_lite._internal.state import generators as state_generators, gradients, kinds, shards, tree
from determined_lite._internal.state.staging import Description, Slot, Staging
from determined_lite._internal.state.tree import Unsupported

_dtype_name = functools.cache(str)


class Snapshot(NamedTuple):
    """One rank's state. It shares nothing with the user's objects."""

    entries: dict[str, dict[str, Any]]
    generators: Any
    slots: list[Slot]  # a tree's {"tensor": n} means slots[n]
    memory: memoryview
    frozen: set[int]  # the slots that training is not expected to change


def capture(state: object, staging: Staging, *, find_frozen: bool) -> Snapshot:
    targets = {name: target for name, target in kinds.targets(state).items() if target is not None}
    # state_dict() may import torch, so the collector comes after it.
    values = {name: _value(target) for name, target in targets.items()}
    tensors = _Collector()
    encoder = tree.Encoder(kinds.tensor_types(), tensors.add)
    entries = {}
    for name, target in targets.items():
        tensors.entry = name
        try:
            entries[name] = {"value": encoder.encode(values[name]), **_identity(target)}
        except Unsupported as error:
            path = tree.show((name, *error.path))
            raise TypeError(f"Cannot save {path}: it is {error.what}. {error.advice}") from None
        except RecursionError:
            raise TypeError(f"Cannot save {tree.show((name,))}: it contains itself.") from None
    generators = encoder.encode(state_generators.capture())
    staging.fill(tensors.descriptions, tensors.values)
    frozen = _frozen(list(targets.values()), tensors.values) if find_frozen else set()
    return Snapshot(entries, generators, staging.slots, staging.memory, frozen)


def class_name(target: Any) -> str | None:
    """The name of an optimizer's or scheduler's class. Both accept the state of another kind."""
    if kinds.is_optimizer(target) and kinds.is_optimizer(inner := vars(target).get("optimizer")):
        return class_name(inner)  # A wrapper, such as Accelerate's.
    return type(target).__name__ if kinds.is_optimizer(target) or kinds.is_scheduler(target) else None


def _identity(target: Any) -> dict[str, Any]:
    """What `load_state_dict` takes on trust, recorded so that `resume` can check it."""
    identity: dict[str, Any] = {"class": name} if (name := class_name(target)) else {}
    if kinds.is_optimizer(target):
        identity["parameters"] = [
            [None if kinds.is_lazy(parameter) else parameter.shape for parameter in group["params"]]
            for group in target.param_groups
        ]
        identity |= gradients.describe(target)
    return identity


def _value(target: Any) -> Any:
    if tree.is_stateful(target):
        return target.state_dict()
    # resume() refills the user's own container, so its exact class does not matter.
    if isinstance(target, collections.deque):
        return collections.deque(target, target.maxlen)
    if type(target) is not collections.OrderedDict:
        for kind in (dict, list, set):
            if isinstance(target, kind):
                return kind(target)
    return target


class _Collector:
    """Gathers the tensors and arrays of a state, each tied one once."""

    def __init__(self) -> None:
        self.entry = ""
        self.descriptions: list[Description] = []
        self.values: list[Any] = []
        self._indices: dict[object, int] = {}
        self._torch: Any = sys.modules.get("torch")
        self._ordinary = (self._torch.Tensor, self._torch.nn.Parameter) if self._torch else ()

    def add(self, value: Any, name: str) -> dict[str, Any]:
        if type(value) in self._ordinary:
            return self._add_tensor(value, name)
        if kinds.is_array(value):
            return self._add_array(value, name)
        if kinds.is_dtensor(value):
            shard = shards.describe(value)
            return self.add(shards.local(value), name) | {"shard": shard}
        if kinds.is_lazy(value):
            raise Unsupported("not initialised", "Run the lazy module once before saving.")
        if type(value).__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__:
            raise Unsupported(f"a {type(value).__name__}", "Convert it to a plain tensor.")
        return self._add_tensor(value.as_subclass(self._torch.Tensor), name)

    def _add_tensor(self, tensor: Any, name: str) -> dict[str, Any]:
        if tensor.layout is not self._torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported("a sparse, nested or quantized tensor", "Store its parts as dense tensors.")
        if tensor.is_meta:
            raise Unsupported("a meta tensor, which has no data", "Move it to a real device.")
        dtype, shape, device = _dtype_name(tensor.dtype), tensor.shape, tensor.device
        address = tensor.data_ptr() or id(tensor)  # empty tensors all have address 0
        key = (address, device, dtype, shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        index = self._index(key, tensor, (self.entry, name, dtype, shape, device))
        return {"tensor": index} if tensor.is_cpu else {"tensor": index, "device": device.type}

    def _add_array(self, array: Any, name: str) -> dict[str, Any]:
        if array.dtype.kind not in "biufcmMSU" or hasattr(array, "mask"):
            raise Unsupported(
                "an array of objects or records, or a masked one", "Store its parts as plain arrays or lists."
            )
        return {
            "tensor": self._index(id(array), array, (self.entry, name, array.dtype.str, array.shape, None))
        }

    def _index(self, key: object, value: Any, description: Description) -> int:
        index = self._indices.setdefault(key, len(self.values))
        if index == len(self.values):
            self.values.append(value)
            self.descriptions.append(description)
        return index


def _frozen(targets: list[Any], values: list[Any]) -> set[int]:
    """The tensors that are parameters with no gradient, or in none of the state's optimizers."""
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
