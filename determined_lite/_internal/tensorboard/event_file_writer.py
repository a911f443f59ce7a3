"""A writer that needs no training framework."""

import os
import pathlib
import time
from typing import SupportsFloat

from determined_lite._internal.tensorboard import events, paths
from determined_lite._internal.tensorboard.metric_writers import MetricWriter

_BUFFER_SIZE = 1 << 16


class EventFileWriter(MetricWriter):
    """Writes event files in `log_dir`, by default the folder that a manager without `base_path` syncs."""

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        self.log_dir = pathlib.Path(paths.get_base_path({}) if log_dir is None else log_dir).absolute()
        self._path: pathlib.Path | None = None
        self._buffer = bytearray()

    def add_scalar(self, name: str, value: SupportsFloat, step: int) -> None:
        number = value if isinstance(value, int) else float(value)
        self._buffer += events.scalars(time.time(), int(step), [(name, number)])
        if len(self._buffer) >= _BUFFER_SIZE:
            self.flush()

    def flush(self) -> None:
        if not self._buffer:
            return
        if self._path is None:
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.urandom(4).hex()}"
            self._path = self.log_dir / name
        self.log_dir.mkdir(parents=True, exist_ok=True)
        # After a failed write the file may end in half a record, so the retry begins another.
        path, self._path = self._path, None
        with path.open("ab") as file:
            file.write(self._buffer if file.tell() else events.header() + self._buffer)
        self._path = path
        self._buffer.clear()

    def reset(self) -> None:
        self.flush()
        self._path = None


class TFWriter(EventFileWriter):
    """Writes scalars in TensorFlow's event format. It does not import TensorFlow."""
