"""Helpers for testing code that uses determined_lite."""

from determined_lite.testing._dummy_env import get_dummy_env as get_dummy_env
from determined_lite.testing._fake_master import FakeMaster as FakeMaster
from determined_lite.testing._ranks import Outcome as Outcome, Ranks as Ranks, run_ranks as run_ranks
from determined_lite.testing._scratch import ScratchRun as ScratchRun
