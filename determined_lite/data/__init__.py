"""Data loading that can stop anywhere and continue exactly."""

from determined_lite._internal.stopping.loader_workers import worker_init_fn as worker_init_fn
from determined_lite.data._loader import ResumableLoader as ResumableLoader
from determined_lite.data._stream import ResumableStream as ResumableStream
