"""The kinds of object that a state can hold, with one handler each. `arrays.py` handles their tensors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.state import generators, kinds, tree
from determined_lite._internal.state.classes import Classes
from determined_lite._internal.state.handlers import modules, optimizers, plain
from determined_lite._internal.state.handlers.restore import Aliases, Restore, class_name
from determined_lite._internal.state.handlers.stateful import StatefulRestore, current_value
from determined_lite._internal.state.saved import SavedEntry
from determined_lite._internal.state.training import left_out, names, wrappers


class Handler(NamedTuple):
    accepts: Callable[[Any], bool]
    restore: Callable[[Any, SavedEntry, bool, Aliases], Restore]
    value: Callable[[Any], Any] = operator.methodcaller("state_dict")
    describe: Callable[[Any], dict[str, Any]] = lambda target: {}
    # What `value` leaves out. It may hold tensors, and makes the save format 2 unless it is empty.
    extra: Callable[[Any], dict[str, Any]] = lambda target: {}


# The first handler that accepts an object handles it.
HANDLERS = (
    Handler(
        kinds.is_optimizer,
        optimizers.OptimizerRestore,
        optimizers.value,
        optimizers.describe,
        optimizers.extra,
    ),
    Handler(kinds.is_module, modules.restore, modules.value, modules.describe, left_out.of_module),
    Handler(kinds.is_stateful, StatefulRestore, extra=left_out.of_owner),
    Handler(
        plain.accepts, plain.PlainRestore, value=plain.value, describe=plain.describe, extra=plain.attributes
    ),
)


def for_target(target: Any) -> Handler:
    return next(handler for handler in HANDLERS if handler.accepts(target))


def targets(state: object) -> dict[str, Any]:
    """The object to read or fill for each name of a user's state. None stands for an unused entry."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must map names to objects, as in {{'model': model}}, and is a {type(state).__name__}."
        )
    return {name: _target(name, value) for name, value in state.items()}


def describe(target: Any) -> dict[str, Any]:
    """What is stored beside an entry's value."""
    return ({"class": name} if (name := class_name(target)) else {}) | for_target(target).describe(target)


def prepare(entries: Sequence[tuple[Any, SavedEntry]], *, exact: bool) -> list[Restore]:
    """Check the entries without changing them. Unless `exact` is set, element types may be converted."""
    by_name = {saved.name: target for target, saved in entries}
    aliases, restores = Aliases(names.parameters_in(by_name)), {}
    live = functools.cache(lambda name: current_value(by_name[name]))
    # Containers come last, because a tensor inside one can be replaced if another entry uses its memory.
    for target, saved in sorted(entries, key=lambda entry: plain.is_container(entry[0])):
        classes = Classes(live, list(by_name), saved.name, saved.reader.name)
        restore = for_target(target).restore
        restores[saved.name] = restore(target, saved.with_classes(classes.build), exact, aliases)
    plain.keep_apart([restore for restore in restores.values() if isinstance(restore, plain.PlainRestore)])
    return [restores[saved.name] for _, saved in entries]


def _target(name: object, value: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"The names in state must be strings, and one is {name!r}.")
    # Accelerate's loaders have a state_dict() even if the loader inside them has none.
    if kinds.is_data_loader(value) and not kinds.is_stateful(getattr(value, "base_dataloader", value)):
        raise TypeError(
            f"{tree.show((name,))} is a DataLoader, which cannot save its position. Use "
            "determined_lite.data.ResumableLoader(dataset, batch_size=...), or leave it out of the state."
        )
    if value is None or any(handler.accepts(value) for handler in HANDLERS):
        return wrappers.inner_module(value)
    if adapter := generators.adapt(value):
        return adapter
    raise TypeError(
        f"{tree.show((name,))} is of type {type(value).__name__}, which resume() cannot refill in place. "
        f"Put numbers, tuples, enums and JAX arrays in a dict or list, as in state['train'] = {{{name!r}: "
        "...}, and read them from there. Other objects need state_dict() and load_state_dict()."
    )
