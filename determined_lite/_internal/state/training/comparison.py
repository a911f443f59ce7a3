"""Compares and merges nested settings."""

import collections
from collections.abc import Collection, Iterator
from typing import Any

from determined_lite._internal.state.tree import Path


def plain(value: Any) -> Any:
    """`value` as numbers, strings and containers of them, with None in the place of anything else."""
    if type(value) in (bool, int, float, str):
        return value if value == value else None  # NaN would count as a change at every start.
    if isinstance(value, dict):
        items = {key: plain(item) for key, item in value.items() if isinstance(key, int | float | str)}
        return collections.Counter(items) if isinstance(value, collections.Counter) else items
    if isinstance(value, list | tuple):
        return [*map(plain, value)] if isinstance(value, list) else tuple(map(plain, value))
    is_scalar = getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item")
    return plain(value.item()) if is_scalar else None


def _keys(old: Any, new: Any) -> list[Any] | None:
    """The places at which two containers are compared. None means that they are compared as a whole."""
    if isinstance(old, dict) and isinstance(new, dict) and not isinstance(new, collections.Counter):
        return [key for key in new if key in old]  # Another version of torch has other keys.
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        are_groups = all(isinstance(item, dict) for item in (*old, *new))
        return list(range(min(len(old), len(new)))) if are_groups or len(old) == len(new) else None
    return None


def merged(old: Any, new: Any, base: Any) -> Any:
    """`base`, with the value of `new` wherever that differs from the plain value `old`."""
    if (keys := _keys(old, new)) is None or (shared := _keys(base, new)) is None:
        return base if old == plain(new) else new
    found = {key: merged(old[key], new[key], base[key]) for key in keys if key in shared}
    if isinstance(base, dict):
        return base | found
    items = [found.get(index, item) for index, item in enumerate(base)]
    return tuple(items) if isinstance(base, tuple) else items


def differences(old: Any, new: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    if (keys := _keys(old, new)) is not None and not isinstance(new, tuple):
        for key in keys:
            yield from differences(old[key], new[key], (*path, key))
    elif _comparable(old) != _comparable(new):
        yield path, plain(old), plain(new)


def _comparable(value: Any) -> Any:
    return plain(list(value) if isinstance(value, tuple) else value)


def describe(name: str | None, old: Any, new: Any, ignored: Collection[str] = ()) -> list[str]:
    found: dict[str, str] = {}
    for path, before, after in differences(old, new):
        setting = next((key for key in reversed(path) if isinstance(key, str)), "")
        if setting not in ignored:
            found.setdefault(setting, f"{setting} of {name} from {_shown(before)} to {_shown(after)}")
    if "total_steps" in found:
        found.pop("end_step", None)
    if "initial_lr" in found:
        found.pop("lr", None)
    return list(found.values())


def _shown(value: Any) -> str:
    return repr(sorted(value.elements()) if isinstance(value, collections.Counter) else value)
