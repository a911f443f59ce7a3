"""Finds the `ResumableLoader`s and `ResumableStream`s of a state, however deep in an object they are."""

import contextlib
import contextvars
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import kinds

_asked: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("loaders asked for their state")


def note_asked(loader: object) -> None:
    """Our loaders and streams call this in `state_dict()`."""
    _asked.get([]).append(loader)


def loaders_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """Name each after its entry. All ranks call this together, as an entry's `state_dict()` may require."""
    found = {name: each for name, each in state.items() if hasattr(type(each), "_division_among_ranks")}
    for name, entry in state.items():
        if name not in found and _may_hold_loaders(entry):
            for number, loader in enumerate(_saved_by(entry), 1):
                if loader not in found.values():
                    found[name if number == 1 else f"{name} (loader {number})"] = loader
    return found


def _may_hold_loaders(entry: object) -> bool:
    is_torch = kinds.is_module(entry) or kinds.is_optimizer(entry) or kinds.is_data_loader(entry)
    return kinds.is_stateful(entry) and not is_torch


def _saved_by(entry: Any) -> list[Any]:
    """A loader that an object has but does not save begins anew at each start, so it is left out."""
    token = _asked.set([])
    try:
        with contextlib.suppress(Exception):  # Some objects have no state before they are first used.
            entry.state_dict()
        return _asked.get()
    finally:
        _asked.reset(token)
