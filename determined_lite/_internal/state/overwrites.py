"""Finding hyperparameters that the user changed and a resume would change back."""

from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.state import kinds, tree
from determined_lite._internal.state.handlers.restore import Restore
from determined_lite._internal.state.handlers.stateful import current_value
from determined_lite._internal.state.saved import SavedTensor
from determined_lite._internal.state.tree import Path

_LEARNING_RATE = ("lr", "learning_rate")


def warnings(restores: list[Restore], changed: Mapping[str, tuple[Any, Any]]) -> Iterator[str]:
    """One message for each changed hparam and entry. `changed` maps dotted names to (old, new)."""
    for restore in restores if changed else ():
        if kinds.is_module(restore.target):
            continue
        is_optimizer = kinds.is_optimizer(restore.target)
        differences = list(_differences(current_value(restore.target), restore.saved.preview, ()))
        for hparam, (old, new) in changed.items():
            word = hparam.rpartition(".")[2]
            setting = "lr" if word in _LEARNING_RATE else word
            for path, live, saved in differences:
                # Match by name too, because an optimizer's setting may have been scaled or scheduled.
                by_name = is_optimizer and path[:1] == ("param_groups",) and path[2:3] == (setting,)
                if by_name or (_same(live, new) and _same(saved, old)):
                    yield (
                        f"The hparam {hparam} changed from {old!r} to {new!r}, but resuming overwrites "
                        f"{tree.show((restore.saved.name, *path))}, now {live!r}, with the saved {saved!r}. "
                        "To use the new value, set it after resume()."
                    )
                    break


def warm_start_warnings(restores: list[Restore]) -> Iterator[str]:
    """A new run has no earlier hparams, so any differing optimizer setting counts."""
    for restore in restores:
        if not kinds.is_optimizer(restore.target):
            continue
        saved_groups = tree.find(restore.saved.preview, ("param_groups",))
        for path, live, saved in _differences(restore.target.param_groups, saved_groups, ("param_groups",)):
            if path[2] != "param_names":
                yield (
                    f"The warm start overwrites {tree.show((restore.saved.name, *path))}, now {live!r}, "
                    f"with the saved {saved!r}. To keep yours, set it after resume(), or name only the "
                    "entries to load, as in resume(state, warm=['model'])."
                )
                break


def _same(value: Any, hparam: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(hparam, list | tuple):
        return len(value) == len(hparam) and all(map(_same, value, hparam))
    plain = isinstance(value, int | float | str) and isinstance(hparam, int | float | str)
    return plain and isinstance(value, bool) == isinstance(hparam, bool) and value == hparam


def _differences(live: Any, saved: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if isinstance(live, dict) and isinstance(saved, dict):
        for key in live:
            if key in saved:
                yield from _differences(live[key], saved[key], (*path, key))
    elif isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        if all(isinstance(item, int | float | str) for item in (*live, *saved)) and not _same(live, saved):
            yield path, live, saved
        for index, pair in enumerate(zip(live, saved, strict=False)):
            yield from _differences(*pair, (*path, index))
    elif (
        isinstance(live, int | float | str) and not isinstance(saved, SavedTensor) and not _same(live, saved)
    ):
        yield path, live, saved
