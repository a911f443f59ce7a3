"""Helpers for testing code that uses determined_lite."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if TYPE_CHECKING:
    from determined_lite.testing._dummy_env import get_dummy_env
    from determined_lite.testing._fake_master import FakeMaster
    from determined_lite.testing._ranks import Outcome, Ranks, run_ranks
    from determined_lite.testing._scratch import ScratchRun
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "._dummy_env": ["get_dummy_env"],
            "._fake_master": ["FakeMaster"],
            "._ranks": ["Outcome", "Ranks", "run_ranks"],
            "._scratch": ["ScratchRun"],
        },
    )

__all__ = ["FakeMaster", "Outcome", "Ranks", "ScratchRun", "get_dummy_env", "run_ranks"]
