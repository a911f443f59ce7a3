"""Helpers for testing code that uses determined_lite."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from determined_lite.testing._dummy_env import get_dummy_env
    from determined_lite.testing._fake_master import FakeMaster
    from determined_lite.testing._ranks import Outcome, Ranks, run_ranks
    from determined_lite.testing._scratch import ScratchRun

__all__ = ["FakeMaster", "Outcome", "Ranks", "ScratchRun", "get_dummy_env", "run_ranks"]

# pytest imports this package for its plugin in every session, so nothing is loaded until it is used.
_HOMES = {
    "FakeMaster": "_fake_master",
    "Outcome": "_ranks",
    "Ranks": "_ranks",
    "ScratchRun": "_scratch",
    "get_dummy_env": "_dummy_env",
    "run_ranks": "_ranks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
