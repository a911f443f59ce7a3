"""Finds weights that have turned NaN or infinite, in the copy that a save has made of them.

A state also holds masks, placeholders and an overflowed step's gradients, which are not finite on purpose.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from determined_lite._internal.state import arrays, handlers, kinds, shards, tree
from determined_lite._internal.state.capture import Snapshot
from determined_lite._internal.state.handlers.stateful import current_value
from determined_lite._internal.state.staging import Slot
from determined_lite._internal.state.training import wrappers

_LIBRARY = re.compile(r"^(torch|jax|ml_dtypes)\.")
# For each type, the NumPy type to read it as. NumPy lacks bfloat16, and is slow with float16.
_READ_AS = {
    **dict.fromkeys(["float32", "complex64", "<f4", "<c8"], "<f4"),
    **dict.fromkeys(["float64", "complex128", "<f8", "<c16"], "<f8"),
    **dict.fromkeys(["float16", "<f2"], "float16"),
    "bfloat16": "bfloat16",
}
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SIGN_BIT = 0x8000


class _Entry(NamedTuple):
    identity: int
    trained: set[str]  # the names of a module's parameters that need gradients
    is_torch: bool  # a module or an optimizer, whose other tensors may hold infinities
    is_container: bool


class WeightCheck:
    """The training thread calls `begin` and `follow`. The save thread calls `problem`."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._as_built: dict[tuple[str, str], float] = {}  # the largest value of those that were not finite

    def begin(self, targets: Mapping[str, Any]) -> None:
        """Note the placeholders among the tensors that the script has built."""
        self.follow(targets)
        for name, target in targets.items():
            if name in self._entries and self._holds_weights(name) and not kinds.is_data_loader(target):
                self._note_placeholders(name, target)

    def follow(self, state: Mapping[str, Any]) -> None:
        entries = {}
        for name, target in handlers.targets(state).items():
            if (known := self._entries.get(name)) and known.identity == id(target):
                entries[name] = known
            elif target is not None:
                is_module = kinds.is_module(target)
                parameters = wrappers.named_parameters(target) if is_module else {}
                trained = {key for key, parameter in parameters.items() if parameter.requires_grad}
                is_torch = is_module or kinds.is_optimizer(target)
                entries[name] = _Entry(id(target), trained, is_torch, not kinds.is_stateful(target))
        self._entries = entries

    def problem(self, snapshot: Snapshot) -> str | None:
        if not (largest := dict(_non_finite(snapshot))):
            return None
        for name, entry in snapshot.entries.items():
            for node in _tensor_nodes(entry["value"]):
                slot, value = snapshot.slots[node["tensor"]], largest.get(node["tensor"])
                if value is not None and self._has_turned(name, slot, value, "trained" in node):
                    return describe(name if slot.name == name else f"{name}.{slot.name}", value)
        return None

    def _has_turned(self, name: str, slot: Slot, largest: float, needs_gradient: bool) -> bool:
        entry, as_built = self._entries[name], self._as_built.get((name, slot.name), 0.0)
        if needs_gradient or slot.name in entry.trained:
            return True
        if not slot.shape or math.isnan(as_built) or not self._holds_weights(name):
            return False
        return math.isnan(largest) or (math.isfinite(as_built) and not entry.is_torch)

    def _holds_weights(self, name: str) -> bool:
        """Beside a module, containers hold counters and records. Without one, they hold the model."""
        return not (self._entries[name].is_container and any(it.trained for it in self._entries.values()))

    def _note_placeholders(self, name: str, target: Any) -> None:
        def note(value: Any, key: str) -> None:
            if key not in self._entries[name].trained and not (largest := largest_of(value)) < math.inf:
                self._as_built[name, key or name] = largest

        with contextlib.suppress(tree.Unsupported):
            value = handlers.for_target(target).value(target) if kinds.is_module(target) else None
            tree.Encoder(arrays.types(), note).encode(current_value(target) if value is None else value)


def describe(name: str, largest: float) -> str:
    return f"{name} holds {'NaN' if math.isnan(largest) else 'infinities'}"


def largest_of(value: Any) -> float:
    """The largest element of a live tensor or array, which is NaN if any is. It is 0 if there is none."""
    # Lazy, meta, sparse and empty tensors have no maximum, and each library has its own error for that.
    with contextlib.suppress(Exception):
        if kinds.is_tensor(value):
            return float(shards.local(value).detach().max()) if value.is_floating_point() else 0.0
        import numpy

        return float(numpy.asarray(value).real.max())
    return 0.0


def problem_in(model: Any) -> str | None:
    """Check a live module, for a trainer that writes its own files."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not (largest := largest_of(parameter)) < math.inf:
            return describe(name, largest)
    return None


def _non_finite(snapshot: Snapshot) -> Iterator[tuple[int, float]]:
    """Yield the slots whose largest value is NaN or infinity. Minus infinity, as in a mask, never is."""
    slots = sorted(enumerate(snapshot.slots), key=lambda item: item[1].offset)
    # One call for many neighbours, because each call waits for the training thread to release the GIL.
    for dtype, run in itertools.groupby((item for item in slots if item[1].size), lambda item: item[1].dtype):
        if _LIBRARY.sub("", dtype) in _READ_AS:
            members = list(run)
            first, last = members[0][1], members[-1][1]
            memory = snapshot.memory[first.offset : last.offset + last.size]
            if not _largest(memory, dtype) < math.inf:
                yield from _each_non_finite(snapshot.memory, members)


def _each_non_finite(memory: memoryview, slots: Iterable[tuple[int, Slot]]) -> Iterator[tuple[int, float]]:
    for index, slot in slots:
        if not (largest := _largest(memory[slot.offset : slot.offset + slot.size], slot.dtype)) < math.inf:
            yield index, largest


def _largest(memory: memoryview, dtype: str) -> float:
    """NaN or infinity if that is the largest value, and otherwise some smaller number."""
    try:
        import numpy
    except ImportError:  # torch does not need it.
        return largest_of(arrays.view(memory, 0, dtype, (-1,), len(memory)))
    read_as = _READ_AS[_LIBRARY.sub("", dtype)]
    if (infinity := _INFINITY_BITS.get(read_as)) is None:
        return float(numpy.frombuffer(memory, read_as).max())
    positive, negative = (int(numpy.frombuffer(memory, bits).max()) for bits in ("<i2", "<u2"))
    if positive > infinity or negative > _SIGN_BIT | infinity:
        return math.nan
    return math.inf if positive == infinity else 0.0


def _tensor_nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and isinstance(node.get("tensor"), int):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _tensor_nodes(child)
