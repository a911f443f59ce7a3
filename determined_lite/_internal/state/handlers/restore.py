"""The base of all handlers. A restore first checks everything, and only then changes anything."""

import abc
import collections
import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.state import arrays, kinds, tree
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.saved import SavedEntry, SavedTensor, TensorLoad
from determined_lite._internal.state.training import wrappers
from determined_lite._internal.state.tree import Path

CONTAINERS = (dict, list, set, collections.deque)
MISMATCH_ADVICE = "Build it as the saving script did, or start a new run and take what fits with warm_start."


class Aliases:
    """What the entries of a state share, and which saved tensor each piece of live memory is going to hold.

    `best = model.state_dict()` begins as the model's own tensors, and is replaced by a copy later. Loading
    that copy in place would overwrite the model.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.parameters = parameters  # by name, for the optimizers
        # Keep a reference to each tensor, so that its address is not reused.
        self._claims: dict[object, tuple[Any, TensorRecord, Path]] = {}

    def claim(self, live: Any, record: TensorRecord, path: Path) -> Path | None:
        """Reserve the memory of `live` for `record`.

        If it is taken, return the path of the value that has it.
        """
        memory = arrays.for_dtype(record.dtype).memory(live)
        _, holder, place = self._claims.setdefault(memory, (live, record, path))
        return None if holder == record else place


class Restore(abc.ABC):
    def __init__(self, target: Any, saved: SavedEntry, exact: bool, aliases: Aliases) -> None:
        self.target, self.saved, self._exact, self._aliases = target, saved, exact, aliases
        self.kept: dict[Path, Any] = {}  # numbers that replace the saved ones
        self._check_class()
        self._other_loads: list[TensorLoad] = []  # of tensors outside this rank's value
        self._loads = self._plan()
        gradients = saved.gradients.tensors if exact else []
        self._unoptimized_loads = [TensorLoad(saved.gradients, each) for each in gradients]

    def records(self) -> Iterable[TensorRecord]:
        loads = (*self._loads, *self._other_loads, *self._unoptimized_loads)
        return (record for load in loads for record in load.records())

    def unoptimized_gradients(self) -> dict[str, Any]:
        """Load the gradients that no optimizer restores, by the names of their parameters."""
        return load_into(self.saved.gradients, self._unoptimized_loads) if self._unoptimized_loads else {}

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
        value = self.saved.value([results[load] for load in self._loads])
        for path, number in self.kept.items():
            if isinstance(owner := tree.find(value, path[:-1]), dict):
                is_array = kinds.is_jax_array(old := owner[path[-1]])
                owner[path[-1]] = sys.modules["jax"].numpy.full_like(old, number) if is_array else number
            else:
                object.__setattr__(owner, path[-1], number)  # The dataclass may be frozen.
        return value

    def _extra_loads(self, likes: Iterable[Any]) -> list[TensorLoad]:
        extra = self.saved.extra
        return [TensorLoad(extra, each, like=like) for each, like in zip(extra.tensors, likes, strict=True)]

    def _run(self, load: TensorLoad) -> Any:
        return load.run()

    def _copies(self, likes: Iterable[Any]) -> list[TensorLoad]:
        """Plan loads into new tensors. Tensors that were tied when saved stay tied."""
        loads: dict[TensorRecord, TensorLoad] = {}
        for tensor, like in zip(self.saved.tensors, likes, strict=True):
            if tensor.record not in loads:
                loads[tensor.record] = TensorLoad(self.saved, tensor, like=like)
        return [loads[tensor.record] for tensor in self.saved.tensors]

    def _mismatch(
        self, path: Path, here: str, there: str, advice: str = MISMATCH_ADVICE
    ) -> errors.StateMismatch:
        return errors.StateMismatch(
            f"{tree.show((self.saved.name, *path))} {here}, but checkpoint {self.saved.reader.name} "
            f"{there}. {advice}"
        )

    def _claim(self, live: Any, saved: SavedTensor, *, required: bool) -> bool:
        """Whether `saved` can be loaded into `live` without overwriting another value of the state."""
        other = self._aliases.claim(live, saved.record, (self.saved.name, *saved.path))
        if other and required:
            here = f"shares its memory with {tree.show(other)}"
            raise self._mismatch(saved.path, here, "holds the two apart", "Give each a tensor of its own.")
        return other is None

    def _check_class(self) -> None:
        live, saved = class_name(self.target), self.saved.content.get("class")
        if live and saved and saved not in (live, type(self.target).__name__):
            raise self._mismatch((), f"is of type {live}", f"holds the state of {saved}")

    def _check_kind(self, path: Path, live: Any, saved: Any) -> None:
        if kind_of(live) != kind_of(saved):
            raise self._mismatch(path, f"needs {kind_of(live)}", f"holds {kind_of(saved)} there")

    def _check_tensor(
        self, live: Any, saved: SavedTensor, *, dtype: bool, advice: str = MISMATCH_ADVICE
    ) -> None:
        self._check_kind(saved.path, live, saved)
        if live.shape != saved.shape:
            raise self._mismatch(saved.path, f"has shape {tuple(live.shape)}", f"has {saved.shape}", advice)
        if dtype and dtype_of(live) != saved.record.dtype:
            raise self._mismatch(saved.path, f"is {dtype_of(live)}", f"has {saved.record.dtype}", advice)


def load_into(entry: SavedEntry, loads: Iterable[TensorLoad | None]) -> Any:
    """The value of `entry`, with None for each tensor that has no load."""
    with kinds.import_torch().no_grad():
        return entry.value([load and load.run() for load in loads])


def listed(names: Iterable[Any]) -> str:
    shown = sorted(map(repr, names))
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


def class_name(target: Any) -> str | None:
    """Name an optimizer's or scheduler's class, because both silently load another class's state."""
    if kinds.is_optimizer(target):
        return type(wrappers.local_optimizer(target)).__name__
    scheduler = wrappers.inner_scheduler(target)
    return type(scheduler).__name__ if kinds.is_scheduler(scheduler) else None


def kind_of(value: Any) -> str:
    handler = (
        arrays.for_dtype(value.record.dtype) if isinstance(value, SavedTensor) else arrays.for_value(value)
    )
    if handler is not None:
        return handler.noun
    kind = next((kind for kind in (*CONTAINERS, tuple) if isinstance(value, kind)), type(value))
    return f"a {kind.__name__}"


def dtype_of(live: Any) -> str | None:
    return handler.dtype_name(live) if (handler := arrays.for_value(live)) else None
