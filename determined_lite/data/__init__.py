"""Data loading that can stop anywhere and continue exactly."""

from determined_lite.data._loader import ResumableLoader
from determined_lite.data._workers import worker_init_fn

__all__ = ["ResumableLoader", "worker_init_fn"]
