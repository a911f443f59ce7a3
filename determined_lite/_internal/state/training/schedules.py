"""Works out where learning-rate schedulers would stand if they had been built another way."""

import collections
import functools
import hashlib
import inspect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.state import kinds

_MOST_REDUCTIONS = 200
_FUNCTION_DEPTH = 5


class Values(NamedTuple):
    """The settings of an optimizer's groups, and the state of each of its schedulers."""

    groups: list[dict[str, Any]]
    states: list[dict[str, Any]]


def read(optimizer: Any, schedulers: Sequence[Any]) -> Values:
    return Values(groups_of(optimizer), [copied(scheduler.state_dict()) for scheduler in schedulers])


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {key: copied(value) for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def write(optimizer: Any, schedulers: Sequence[Any], values: Values) -> None:
    for group, settings in zip(optimizer.param_groups, values.groups, strict=False):
        for key, value in settings.items():
            if kinds.is_tensor(live := group.get(key)) and isinstance(value, int | float):
                live.fill_(value)
            else:
                group[key] = copied(value)
    for scheduler, state in zip(schedulers, values.states, strict=True):
        scheduler.load_state_dict(copied(state))


def copied(value: Any) -> Any:
    """Copy containers and tensors. Other objects are shared, because they may be as large as the model."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, collections.Counter):
        return value.copy()
    return value.clone() if kinds.is_tensor(value) else value


def position(scheduler: Any) -> float:
    """How many steps a scheduler has taken. It is 0 for one that does not say."""
    if not hasattr(scheduler, "last_epoch"):
        return max(map(position, getattr(scheduler, "_schedulers", ())), default=0)
    # CosineAnnealingWarmRestarts may be stepped with fractions of an epoch.
    return float(scheduler.last_epoch + getattr(scheduler, "T_cur", 0) % 1)


def advance(scheduler: Any, target: float) -> None:
    """Step a scheduler to the position `target`. For `ReduceLROnPlateau`, that is a number of reductions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch expects an optimizer step before each of these.
        if is_plateau(scheduler):
            for _ in range(int(target)):
                scheduler._reduce_lr(0)
            scheduler._last_lr = [copied(group["lr"]) for group in scheduler.optimizer.param_groups]
        elif target % 1:
            scheduler.step(target)
        else:
            for _ in range(int(target - position(scheduler))):
                scheduler.step()


def count_reductions(plateau: Any, groups: list[dict[str, Any]]) -> int | None:
    """Reduce the rates until they are those of `groups`. None means that they never are."""
    for count in range(_MOST_REDUCTIONS):
        if same_rates(plateau.optimizer.param_groups, groups):
            return count
        plateau._reduce_lr(0)
    return None


def same_rates(groups: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    """Allow for rounding, since a schedule's closed form and its steps differ in the last digits."""
    return all(
        math.isclose(float(group["lr"]), float(other["lr"]), rel_tol=1e-5, abs_tol=1e-15)
        for group, other in zip(groups, others, strict=False)
    )


def is_plateau(scheduler: Any) -> bool:
    return kinds.is_instance(scheduler, "torch.optim.lr_scheduler", "ReduceLROnPlateau")


def parts(scheduler: Any) -> Iterator[Any]:
    """A scheduler, and those that it chains or runs in sequence."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from parts(inner)


def fingerprint(scheduler: Any, hparams: Mapping[str, Any]) -> str:
    """A digest of what a scheduler's state leaves out: the classes of its parts, and their functions."""
    found: list[Any] = []
    for part in parts(scheduler):
        functions = [*getattr(part, "lr_lambdas", ()), getattr(part, "_scale_fn_custom", None)]
        named = [_inputs(hparams, _words(function)) for function in functions]
        found += [type(part).__name__, _inputs(functions), list(filter(None, named))]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def _inputs(value: Any, words: Sequence[str] = (), depth: int = _FUNCTION_DEPTH) -> Any:
    """The code of a function and the numbers that it can reach by the `words` in that code.

    The function is not called, because it may draw random numbers or count its calls.
    """
    if isinstance(value, int | float | str):
        return value
    if depth == 0:
        return None
    if isinstance(value, functools.partial):
        found = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        return _inputs(value.__func__, (), depth), _inputs(value.__self__, _words(value), depth - 1)
    elif inspect.isfunction(value):
        words = _words(value)
        found = [value.__code__.co_code.hex(), *value.__code__.co_consts, *(value.__defaults__ or ())]
        found += [value.__globals__.get(word) for word in words]
        for cell in value.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # The script assigns this variable later.
                continue
    elif isinstance(value, list | tuple):
        found = list(value[:100])
    elif kinds.is_instance(value, "torch.utils.data", "DataLoader"):
        return value.batch_size  # It decides the loader's length.
    else:
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        # A property often returns the attribute whose name is its own with an underscore.
        keys = [] if inspect.ismodule(value) else [key for word in words for key in (word, f"_{word}")]
        found = [members[key] for key in keys if key in members]
    return [_inputs(item, words, depth - 1) for item in found]


def _words(function: Any) -> list[str]:
    code = getattr(function, "__code__", None)
    return [word for word in (*code.co_names, *code.co_consts) if isinstance(word, str)] if code else []
