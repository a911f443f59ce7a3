"""Helpers for testing code that uses determined_lite."""

from determined_lite.testing._dummy_env import get_dummy_env

__all__ = ["get_dummy_env"]
