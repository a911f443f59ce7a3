"""Keeps a changed hparam that an entry of the state holds a copy of, such as a moving average's decay."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.state import kinds, tree
from determined_lite._internal.state.saved import SavedEntry, SavedTensor
from determined_lite._internal.state.tree import Path

_DEPTH = 4
_INJECTED = ""  # It stands for the hparam where a number is known to be a setting, whatever it came from.

Copies = list[tuple[Path, str, Any]]  # a place in an entry's value, an hparam, and the number that both hold


def may_have_copies(hparams: Mapping[str, Any]) -> bool:
    return bool(hparams) or "optax" in sys.modules


def find_copies(value: Any, hparams: Mapping[str, Any]) -> Copies:
    names: dict[Any, list[str]] = {}
    for path, number in _numbers(hparams):
        names.setdefault(number, []).append(".".join(path))
    copies = [(path, name, number) for path, number in _numbers(value) for name in names.get(number, ())]
    for path, scalar in _injected(value) if "optax" in sys.modules else ():
        copies.append((path, _INJECTED, scalar.item()))
        copies += [(path, name, n) for n in names if _rounds_to(n, scalar) for name in names[n]]
    return copies


def assume_copies(now: Copies, changed: Mapping[str, tuple[Any, Any]]) -> Copies:
    """What a checkpoint that lists no copies would have listed. A counter may equal an hparam by chance."""
    return [
        (path, name, changed[name][0])
        for path, name, number in now
        if name in changed and (number not in (-1, 0, 1) or path[-1] == name.rpartition(".")[2])
    ]


def changed_copies(earlier: Copies, now: Copies, saved: SavedEntry) -> dict[Path, tuple[Any, Any]]:
    """The old and new value of each copy that followed its hparam, and that training has left alone."""
    before = {(tuple(path), name): number for path, name, number in earlier}
    changed = {}
    for path, name, number in now:
        if (old := before.get((path, name), number)) == number:
            continue
        if _holds(saved, path, old):
            changed[path] = old, number
        elif name == _INJECTED and path[-1] == "learning_rate" and old and (rate := _jax_scalar(saved, path)):
            changed[path] = rate.item(), rate.item() * number / old  # The loop or a schedule has moved it.
    return changed


def _jax_scalar(saved: SavedEntry, path: Path) -> Any:
    found = tree.find(saved.preview, path)
    is_scalar = isinstance(found, SavedTensor) and found.record.dtype.startswith("jax.") and not found.shape
    return saved.reader.view(found.record) if is_scalar else None


def _holds(saved: SavedEntry, path: Path, number: Any) -> bool:
    if (scalar := _jax_scalar(saved, path)) is not None:
        return _rounds_to(number, scalar)
    found = tree.find(saved.preview, path)
    return _is_number(found) and bool(found == number)


def _injected(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The settings that `optax.inject_hyperparams` has moved into an optimizer's state."""
    is_setting = path[-2:-1] == ("hyperparams",) and kinds.is_jax_array(value) and not value.shape
    if is_setting and _is_number(value.item()):
        yield path, value
    for key, child in tree.children(value).items():
        if type(key) in (str, int):
            yield from _injected(child, (*path, key))


def _rounds_to(number: Any, scalar: Any) -> bool:
    found = scalar.item()
    is_float = isinstance(found, float) and _is_number(number)
    return bool(found == (scalar.dtype.type(float(number)).item() if is_float else number))


def _numbers(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if _is_number(value):
        yield path, value
    elif len(path) < _DEPTH:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        for key, item in value.items() if isinstance(value, dict) else ():
            if isinstance(key, str):
                yield from _numbers(item, (*path, key))


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
