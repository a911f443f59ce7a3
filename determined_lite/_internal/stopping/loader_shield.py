"""Protects the workers of every stock `DataLoader` from stop signals while a context is open."""

import functools
import sys
from collections.abc import Callable
from typing import Any


class LoaderShield:
    """Wraps `DataLoader.__iter__`, where workers start. It never imports torch."""

    def __init__(self) -> None:
        self._is_wanted = False
        self._undo: Callable[[], None] | None = None

    def install(self) -> None:
        self._is_wanted = True
        self.refresh()

    def refresh(self) -> None:
        """The script may have imported torch since the last call."""
        if self._is_wanted and (loader := getattr(sys.modules.get("torch.utils.data"), "DataLoader", None)):
            self._is_wanted, self._undo = False, _wrap(loader)

    def remove(self) -> None:
        undo, self._undo, self._is_wanted = self._undo, None, False
        if undo:
            undo()


def _wrap(loader_type: Any) -> Callable[[], None]:
    original = loader_type.__iter__

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        if not loader.num_workers:
            return original(loader)
        from determined_lite._internal.stopping import loader_workers

        own = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(loader_workers.shield_then, own)
        try:
            with loader_workers.stop_signals_blocked(loader):
                return original(loader)
        finally:
            loader.worker_init_fn = own

    def undo() -> None:
        if loader_type.__iter__ is iterate:  # Another library may have wrapped ours.
            loader_type.__iter__ = original

    loader_type.__iter__ = iterate
    return undo
