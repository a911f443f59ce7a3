"""What an attempt printed, kept with its run so that any machine can read or follow it.

Each machine's stream is cut into chunks of one size. Only the last chunk is ever rewritten, and only to
grow, so a byte offset leads straight to a key. A chunk gets a checksum beside it once it is final.
"""

import collections
import logging
import threading
import time
from collections.abc import Iterator

import xxhash

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

CHUNK = 64 << 10

# Beyond these limits the oldest unsent bytes are dropped, because the latest output matters most.
_MOST_WAITING = 4 << 20
_FIRST_ALLOWANCE = 64 << 20
_ALLOWANCE_PER_SECOND = 4 << 10
_FINAL_ALLOWANCE = 256 << 10


def _folder(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/output"


def _checksum(chunk: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(chunk).encode()


class OutputBuffer:
    """Holds output until it can be stored. Adding never waits for storage."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting = bytearray()
        self._left_out = 0

    def add(self, data: bytes) -> None:
        with self._lock:
            self._waiting += data
            self._keep_last(_MOST_WAITING)

    def take(self, limit: int) -> bytes:
        with self._lock:
            self._keep_last(limit)
            data, left_out = bytes(self._waiting), self._left_out
            self._waiting.clear()
            self._left_out = 0
        return b"\n[det-lite: %d bytes of output were left out]\n%s" % (left_out, data) if left_out else data

    def _keep_last(self, count: int) -> None:
        if (excess := len(self._waiting) - count) > 0:
            del self._waiting[:excess]
            self._left_out += excess


class OutputWriter:
    """Stores one machine's output of one attempt. After a failure, the next call retries the same bytes."""

    def __init__(self, store: ObjectStore | Spool, run: str, attempt: int, node: int) -> None:
        self._store = store
        self._prefix = f"{_folder(run, attempt)}/{node}"
        self._began = time.monotonic()
        self._full_chunks = 0
        self._rest = b""  # from the start of the last chunk
        self._is_stored = True

    def flush(self, buffer: OutputBuffer, least_allowance: int = 1024) -> None:
        self._store_rest()
        earned = _FIRST_ALLOWANCE + int((time.monotonic() - self._began) * _ALLOWANCE_PER_SECOND)
        if data := buffer.take(max(earned - self._full_chunks * CHUNK - len(self._rest), least_allowance)):
            self._rest += data
            self._is_stored = False
            self._store_rest()

    def flush_last(self, buffer: OutputBuffer) -> None:
        self.flush(buffer, _FINAL_ALLOWANCE)

    def close(self, buffer: OutputBuffer) -> None:
        self.flush_last(buffer)
        if self._rest:
            self._store_checksum()
        self._store.put(f"{self._prefix}/end", b"")

    def _store_rest(self) -> None:
        while not self._is_stored:
            self._store.put(f"{self._prefix}/{self._full_chunks:08d}.txt", self._rest[:CHUNK])
            if len(self._rest) < CHUNK:
                self._is_stored = True
            else:
                self._store_checksum()
                self._full_chunks += 1
                self._rest = self._rest[CHUNK:]
                self._is_stored = not self._rest

    def _store_checksum(self) -> None:
        self._store.put(f"{self._prefix}/{self._full_chunks:08d}.xxh", _checksum(self._rest[:CHUNK]))


def output_nodes(store: ObjectStore, run: str, attempt: int) -> list[int]:
    """The machines that have stored output of this attempt. An unsupervised attempt has none."""
    return sorted(int(name) for name in store.list_names(_folder(run, attempt)) if name.isdecimal())


def last_chunk_offset(store: ObjectStore, run: str, attempt: int, node: int) -> int:
    stems = (name.removesuffix(".txt") for name in store.list_names(f"{_folder(run, attempt)}/{node}"))
    return CHUNK * max((int(stem) for stem in stems if stem.isdecimal()), default=0)


def damaged_chunks(store: ObjectStore, run: str, attempt: int, node: int) -> list[str]:
    reader = OutputReader(store, run, attempt, node, warns=False)
    collections.deque(reader.read(), maxlen=0)
    return reader.damaged


class OutputReader:
    """Reads one machine's output of one attempt. To follow it, call `read()` until `finished`.

    A supervisor that was killed never finishes its stream, so a follower also watches the attempt's state.
    """

    def __init__(
        self, store: ObjectStore, run: str, attempt: int, node: int = 0, *, warns: bool = True
    ) -> None:
        self._store = store
        self._warns = warns
        self.damaged: list[str] = []  # the keys of the chunks that were found damaged
        self._prefix = f"{_folder(run, attempt)}/{node}"
        self.offset = 0
        self.finished = False

    def read(self) -> Iterator[bytes]:
        """Yield the bytes that have been stored since the last call."""
        closed = self._get("end") is not None
        while True:
            number, start = divmod(self.offset, CHUNK)
            chunk = self._get(name := f"{number:08d}.txt")
            is_last = len(chunk or b"") < CHUNK and not self._has_chunk_after(number)
            if not is_last and len(chunk or b"") < CHUNK:
                chunk = self._get(name)  # It may have been filled since it was read.
            if self._is_damaged(number, chunk, is_last=is_last, is_closed=closed):
                self._note_damage(f"{self._prefix}/{name}")
            if data := (chunk or b"")[start:]:
                self.offset += len(data)
                if any(chunk or b""):
                    yield data
            if is_last:
                self.finished = closed
                return
            self.offset = (number + 1) * CHUNK

    def _is_damaged(self, number: int, chunk: bytes | None, *, is_last: bool, is_closed: bool) -> bool:
        if (is_closed or not is_last) and (checksum := self._get(f"{number:08d}.xxh")):
            return checksum != _checksum(chunk or b"")
        if chunk is None:
            return not is_last
        return not any(chunk) or (len(chunk) < CHUNK and not is_last)

    def _note_damage(self, key: str) -> None:
        if key not in self.damaged:
            self.damaged.append(key)
            if self._warns:
                logger.warning("Some output is missing or wrong: %s/%s is damaged.", self._store.url, key)

    def _has_chunk_after(self, number: int) -> bool:
        stems = (name.removesuffix(".txt") for name in self._store.list_names(self._prefix))
        return any(stem.isdecimal() and int(stem) > number for stem in stems)

    def _get(self, name: str) -> bytes | None:
        try:
            return self._store.get(f"{self._prefix}/{name}")
        except errors.ObjectNotFound:
            return None
