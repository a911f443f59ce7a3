"""The part of a save that the training loop waits for."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from determined_lite._internal.state import (
    arrays,
    file_format,
    generators,
    handlers,
    kinds,
    shards,
    sparse,
    tree,
)
from determined_lite._internal.state.handlers import modules
from determined_lite._internal.state.loop import Loop
from determined_lite._internal.state.staging import Description, Slot, Staging
from determined_lite._internal.state.training import wrappers
from determined_lite._internal.state.tree import Unsupported


class Snapshot(NamedTuple):
    """One rank's state. It shares nothing with the user's objects, and is whole after `Overlap.finish`."""

    entries: dict[str, dict[str, Any]]
    generators: Any
    slots: list[Slot]  # a tree's {"tensor": n} means slots[n]
    memory: memoryview
    frozen: set[int]  # the slots that training is not expected to change
    format: int  # the oldest one that describes it


@wrappers.walking_once()
def capture(state: object, staging: Staging, loop: Loop, *, find_frozen: bool, overlap: bool) -> Snapshot:
    targets = {name: target for name, target in handlers.targets(state).items() if target is not None}
    loop.plan_overlap(targets if overlap else {})
    # Call state_dict() before arrays.types(), because it may import torch.
    values = {
        name: handlers.for_target(target).value(target)
        for name, target in targets.items()
        if not modules.is_plain(target)
    }
    tensors = _Collector()
    encoder = tree.Encoder(arrays.types(), tensors.add)
    entries = loop.describe(targets)
    for name, target in targets.items():
        tensors.entry = name
        with _saving(name):
            node = encoder.encode(values[name]) if name in values else _encode_plain(target, tensors, encoder)
            entries[name] |= {"value": node, **handlers.describe(target)}
            if extra := handlers.for_target(target).extra(target):
                entries[name] |= {"extra": encoder.encode(extra), "format": 2}
            if gradients := loop.unoptimized_gradients(name, targets):
                entries[name] |= {"gradients": encoder.encode(gradients), "format": 2}
    random_state = encoder.encode(generators.capture())
    frozen = _frozen(list(targets.values()), tensors.values) if find_frozen else set()
    # This comes last, because asking for a deferred tensor's address would make torch copy it.
    staging.fill(tensors.descriptions, tensors.values, loop.overlap.defer)
    newest = max(file_format.format_of(entries.values()), encoder.format, tensors.format())
    return Snapshot(entries, random_state, staging.slots, staging.memory, frozen, newest)


def check(targets: dict[str, Any]) -> None:
    """Raise at the start what the first save would raise, or what would make a later resume wrong."""

    def check_tensor(value: Any, name: str) -> None:
        with contextlib.suppress(arrays.Uninitialised):
            _Collector().add(value, name)

    for name, target in targets.items():
        if owner := kinds.owner_of_state(target):
            raise TypeError(
                f"{tree.show((name,))} is the result of a state_dict() call, and refilling that dict would "
                f"not restore the {owner}. Put the {owner} itself in the state. If the script calls "
                "load_state_dict() after resume(), put the dict inside another dict."
            )
        if target is None or kinds.is_data_loader(target):  # A loader's state_dict() starts its workers.
            continue
        try:
            value = handlers.for_target(target).value(target)
        except NotImplementedError as error:
            raise TypeError(
                f"Cannot save {tree.show((name,))}: its state_dict() raises {error!r}."
            ) from error
        except Exception:  # Some objects have no state before they are first used.
            continue
        with _saving(name):
            tree.Encoder(arrays.types(), check_tensor).encode(value)


@contextlib.contextmanager
def _saving(name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        path = tree.show((name, *error.path))
        raise TypeError(f"Cannot save {path}: it is {error.what}. {error.advice}") from None
    except RecursionError:
        raise TypeError(f"Cannot save {tree.show((name,))}: it contains itself.") from None


class _Collector:
    """Gathers the tensors and arrays of a state. Tied ones are gathered once."""

    def __init__(self) -> None:
        self.entry = ""
        self.descriptions: list[Description] = []
        self.values: list[Any] = []
        self._indices: dict[Any, int] = {}  # by address, with the interpretation for all but the first
        self._handlers: dict[type, Any] = {}
        self._has_sparse = False

    def format(self) -> int:
        dtypes = {description[2] for description in self.descriptions}
        return 2 if self._has_sparse or any(map(arrays.is_format_2, dtypes)) else 1

    def add(self, value: Any, name: str) -> dict[str, Any]:
        if (kind := type(value)) not in self._handlers:
            self._handlers[kind] = arrays.for_value(value)
        try:
            source = self._handlers[kind].source(value)
        except Unsupported:  # Looking for a sparse tensor only now costs dense ones nothing.
            if not sparse.is_sparse(value):
                raise
            return self._add_sparse(value, name)
        return self._add(source, name)

    def add_all(self, state: Mapping[str, Any]) -> list[dict[str, Any]] | None:
        """Quickly add a module's tensors, as if detached. Return None if any is tied or unusual."""
        values, first = [*state.values()], len(self.values)
        indices = range(first, first + len(values))
        if sources := arrays.TORCH.sources(values):
            addresses, *columns = sources
            by_address = dict(zip(addresses, indices, strict=True))
            is_untied = len(by_address) == len(values) and self._indices.keys().isdisjoint(by_address.keys())
            if is_untied and 0 not in by_address:
                self._indices.update(by_address)
                self.values += values
                self.descriptions += zip(itertools.repeat(self.entry), state, *columns)
                return [{"tensor": index} for index in indices]
        return None

    def _add_sparse(self, value: Any, name: str) -> dict[str, Any]:
        self._has_sparse = True
        values, indices, description = sparse.split(value)
        name, source = name or self.entry, arrays.TORCH.source(values)
        # Sparse tensors can share their values and still differ, so only the same object counts as tied.
        node = self._add((values, id(value), *source[2:]), f"{name}.values")
        rows = [self.add(each, f"{name}.indices.{n}")["tensor"] for n, each in enumerate(indices)]
        return node | arrays.describe_training(value) | {"sparse": description | {"indices": rows}}

    def _add(self, source: arrays.Source, name: str) -> dict[str, Any]:
        data, address, dtype, shape, device, details = source
        new = len(self.values)
        index = self._indices.setdefault(address, new)
        if index != new and (how := arrays.interpretation(data)) != arrays.interpretation(self.values[index]):
            index = self._indices.setdefault((address, how), new)
        if index == new:
            self.values.append(data)
            self.descriptions.append((self.entry, name, dtype, shape, device))
        return {"tensor": index, **details}


def _encode_plain(module: Any, tensors: _Collector, encoder: tree.Encoder) -> Any:
    """Avoid `detach()`, which costs as much as copying a small tensor."""
    state = module.state_dict(keep_vars=True)
    nodes = tensors.add_all(state)
    return encoder.encode(module.state_dict()) if nodes is None else encoder.mapping(state, nodes)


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
        if not sparse.is_sparse(parameter)
    }
    return {i for i, value in enumerate(values) if kinds.is_tensor(value) and value.data_ptr() in addresses}
