"""Echoing a child's output, and storing it with the child's current attempt."""

import contextlib
import logging
import os
import select
import threading
from collections.abc import Callable, Sequence
from typing import IO

from determined_lite import errors
from determined_lite._internal.backends.supervision import AttemptRef, LaunchConfig
from determined_lite._internal.record.output import OutputBuffer, OutputWriter
from determined_lite._internal.storage.backlog_folder import BacklogFolder
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.util import secrets
from determined_lite._internal.util.background import Periodic
from determined_lite._internal.util.redaction import StreamMasker

logger = logging.getLogger(__name__)

_STORE_INTERVAL = 2.0
_TAIL = 4096
_DRAIN_SECONDS = 5.0


class _MaskingBuffer(OutputBuffer):
    """Hides the secrets that the script reports. It may print them before that, so this is done last."""

    def __init__(self, launch_config: LaunchConfig) -> None:
        super().__init__()
        self.is_complete = False
        self._launch_config = launch_config
        self._masker = StreamMasker(())

    def take(self, limit: int) -> bytes:
        data = super().take(limit)
        secrets.remember(self._launch_config.read_reports().secrets)
        self._masker.use(secrets.known())
        masked = self._masker.feed(data) if data else b""
        return masked + self._masker.feed(b"") if self.is_complete else masked


class Capture:
    def __init__(self, launch_config: LaunchConfig, node: int, given_secrets: Sequence[str]) -> None:
        self._tail = b""
        self._tail_lock = threading.Lock()
        self._launch_config = launch_config
        self._node = node
        self._secrets = given_secrets
        self._buffer = _MaskingBuffer(launch_config)
        self._attempt: AttemptRef | None = None
        self._writer: OutputWriter | None = None
        self._has_failed = False  # to store the end
        self._pumps: list[threading.Thread] = []
        self._storing = Periodic("Storing the output", self._flush, _STORE_INTERVAL)
        self._spools: list[Spool] = []  # one for each attempt
        self._sending = Periodic("Uploading the output", self._send, _STORE_INTERVAL)
        self._storing.start()
        self._sending.start()

    @property
    def tail(self) -> bytes:
        """The end of the output, with secrets hidden."""
        secrets.remember(self._launch_config.read_reports().secrets)
        masker = StreamMasker(secrets.known())
        return (masker.feed(self._tail) + masker.feed(b""))[-_TAIL:]

    def read(self, pipe: IO[bytes], echo_to: int | None) -> None:
        pump = threading.Thread(target=self._pump, args=(pipe, echo_to), name="det-lite: output", daemon=True)
        self._pumps.append(pump)
        pump.start()

    def drain(self) -> None:
        """The wait is bounded, because a process that escaped the tree can keep the pipes open."""
        for pump in self._pumps:
            pump.join(_DRAIN_SECONDS)

    def finish(self, last_line: str) -> None:
        """Store the rest of the output. `close()` then marks its end."""
        self._storing.stop()
        masker = StreamMasker(self._secrets)
        self._buffer.add(masker.feed(last_line.encode(errors="replace")) + masker.feed(b""))
        self._buffer.is_complete = True
        self._store_end(OutputWriter.flush_last)

    def close(self) -> None:
        self._store_end(OutputWriter.close)
        self._sending.stop()
        for spool in self._spools:
            spool.close()

    def _store_end(self, write: Callable[[OutputWriter, OutputBuffer], None]) -> None:
        try:
            self._switch_to_current_attempt()
            if self._writer:
                write(self._writer, self._buffer)
            if not self._has_failed:
                self._send()
        except errors.StorageError as error:
            if not self._has_failed:
                logger.warning("The end of the output could not be stored: %s", error)
            self._has_failed = True

    def _pump(self, pipe: IO[bytes], echo_to: int | None) -> None:
        masker = StreamMasker(self._secrets)
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._keep(masker.feed(data))
                if echo_to is not None:
                    _echo(echo_to, data)
        self._keep(masker.feed(b""))

    def _keep(self, data: bytes) -> None:
        self._buffer.add(data)
        with self._tail_lock:
            # Keep more than is shown, so that no secret is cut before it is hidden.
            self._tail = (self._tail + data[-2 * _TAIL :])[-2 * _TAIL :]

    def _flush(self) -> None:
        self._switch_to_current_attempt()
        if self._writer:
            self._writer.flush(self._buffer)
            self._sending.wake()

    def _send(self) -> None:
        for spool in list(self._spools):
            spool.send()

    def _switch_to_current_attempt(self) -> None:
        reports = self._launch_config.read_reports()
        attempts = reports.attempts
        if attempts and attempts[-1] != self._attempt:
            if self._writer:
                self._writer.close(OutputBuffer())
            last = attempts[-1]
            store, folder = open_store(last.storage), None
            if store.outages and (backlog_id := reports.backlog_ids[last]):
                folder = BacklogFolder.of(store.temp_dir, backlog_id, f"output-{self._node}")
            self._spools.append(Spool(store, folder))
            self._writer = OutputWriter(self._spools[-1], last.run, last.attempt, self._node)
            self._attempt = last


def _echo(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # A closed terminal or full disk must not end training.
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
