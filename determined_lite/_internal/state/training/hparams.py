"""Keeps a changed hparam that an entry of the state holds a copy of, such as a moving average's decay."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.state import tree
from determined_lite._internal.state.tree import Path

_DEPTH = 4

Copies = list[tuple[Path, str, Any]]  # a place in an entry's value, an hparam, and the number that both hold


def find_copies(value: Any, hparams: Mapping[str, Any]) -> Copies:
    names: dict[Any, list[str]] = {}
    for path, number in _numbers(hparams):
        names.setdefault(number, []).append(".".join(path))
    return [(path, name, number) for path, number in _numbers(value) for name in names.get(number, ())]


def assume_copies(now: Copies, changed: Mapping[str, tuple[Any, Any]]) -> Copies:
    """What a checkpoint that lists no copies would have listed. A counter may equal an hparam by chance."""
    return [
        (path, name, changed[name][0])
        for path, name, number in now
        if name in changed and (number not in (-1, 0, 1) or path[-1] == name.rpartition(".")[2])
    ]


def changed_copies(earlier: Copies, now: Copies, saved: Any) -> dict[Path, tuple[Any, Any]]:
    """The old and new value of each copy that followed its hparam, and that training has left alone."""
    before = {(tuple(path), name): number for path, name, number in earlier}
    return {
        path: (old, number)
        for path, name, number in now
        if (old := before.get((path, name), number)) != number
        and _is_number(found := tree.find(saved, path))
        and found == old
    }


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
