"""Reading a file or buffers in parts, and sending the parts to a bucket in parallel."""

import bisect
import contextlib
import functools
import itertools
import mmap
import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import xxhash

from determined_lite import errors
from determined_lite._internal.storage import memory
from determined_lite._internal.storage.parallel import NETWORK_WORKERS, Task, run_all
from determined_lite._internal.storage.store import ObjectStore, PartedUpload, Pieces
from determined_lite._internal.storage.stores.filesystem import explained

# Small enough to still be in the processor's cache when it is written after being hashed.
CHUNK_SIZE = 1 << 20


def read_chunks(file: BinaryIO, path: pathlib.Path) -> Iterator[bytes]:
    with explained("read", path):
        while chunk := file.read(CHUNK_SIZE):
            yield chunk


class FileContent:
    """A local file. Reading it takes memory."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        with explained("read", path):
            self.size = path.stat().st_size

    def chunks(self) -> Iterator[bytes | memoryview]:
        with explained("read", self._path), self._path.open("rb") as file:
            yield from read_chunks(file, self._path)

    def read(self, start: int, end: int) -> Pieces:
        with explained("read", self._path):
            data = self._read(start, end)
        if len(data) != end - start:
            raise errors.StorageError(
                f"{self._path} shrank while it was being stored. Finish writing it first."
            )
        return [data]

    def _read(self, start: int, end: int) -> bytes | memoryview:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


class UncachedContent(FileContent):
    """A file that is read past the page cache, whose filling takes processor time from the training loop."""

    def chunks(self) -> Iterator[bytes | memoryview]:
        for start, end in split(self.size, 8 * CHUNK_SIZE):
            yield from self.read(start, end)

    def _read(self, start: int, end: int) -> bytes | memoryview:
        # A direct read's position and length are whole pages. If it is refused or short, a plain one follows.
        head = start % mmap.PAGESIZE
        buffer = memory.allocate(end + -end % mmap.PAGESIZE - (start - head))
        with contextlib.suppress(OSError), open(self._path, "rb", 0, opener=_open_direct) as file:
            file.seek(start - head)
            if file.readinto(buffer) >= head + end - start:
                return buffer[head : head + end - start]
        return super()._read(start, end)


def _open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_DIRECT", 0))


class MemoryContent:
    """Buffers that follow one another. Reading them copies nothing."""

    def __init__(self, pieces: Pieces) -> None:
        views = (memoryview(piece) for piece in pieces)
        self._views = [view.cast("B") for view in views if view.nbytes]
        self._starts = [0, *itertools.accumulate(map(len, self._views))]
        self.size = self._starts[-1]

    def chunks(self) -> Iterator[memoryview]:
        for view in self._views:
            for start in range(0, len(view), CHUNK_SIZE):
                yield view[start : start + CHUNK_SIZE]

    def read(self, start: int, end: int) -> Pieces:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, end)
        return [
            self._views[i][max(start - self._starts[i], 0) : end - self._starts[i]]
            for i in range(first, last)
        ]


class StoredContent:
    """The first `size` bytes of an object in a store. Reading it takes memory."""

    def __init__(self, store: ObjectStore, key: str, size: int) -> None:
        self._store, self._key, self.size = store, key, size

    def chunks(self) -> Iterator[bytes | memoryview]:
        for start, end in split(self.size, 8 * CHUNK_SIZE):
            yield from self.read(start, end)

    def read(self, start: int, end: int) -> Pieces:
        data = self._store.get(self._key, start, end) if end > start else b""
        if len(data) != end - start:
            raise errors.StorageError(f"{self._store.url}/{self._key} shrank while it was being copied.")
        return [data]


Content = FileContent | MemoryContent | StoredContent


def split(size: int, part_size: int) -> list[tuple[int, int]]:
    """The start and end of each part. An empty file has one."""
    return [(start, min(start + part_size, size)) for start in range(0, size, part_size or 1)] or [(0, 0)]


class PartsDigest:
    """The digest of a file whose parts are on several threads. They must be started in order."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()
        self._next = 0
        self._broken = False
        self._turn = threading.Condition()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Wraps a part's work, so that later parts do not wait for one that failed."""
        try:
            yield
        except BaseException:
            with self._turn:
                self._broken = True
                self._turn.notify_all()
            raise

    def add(self, index: int, pieces: Pieces) -> bool:
        """Wait for the parts before this one, and hash it. False if another part has failed."""
        with self._turn:
            self._turn.wait_for(lambda: self._next == index or self._broken)
            if self._broken:
                return False
            for piece in pieces:
                self._digest.update(piece)
            self._next += 1
            self._turn.notify_all()
            return True

    def hexdigest(self) -> str:
        return self._digest.hexdigest()


def upload_file(store: ObjectStore, key: str, path: pathlib.Path) -> None:
    """Send one file to a bucket."""
    upload = FileUpload(store, key, FileContent(path))
    with aborting([upload]):
        run_all(upload.tasks(), NETWORK_WORKERS)


@contextlib.contextmanager
def aborting(uploads: Iterable["FileUpload"]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        # If aborting fails too, deleting the prefix later removes the parts.
        with contextlib.suppress(errors.StorageError):
            for unfinished in uploads:
                unfinished.abort()
        raise


class FileUpload:
    """One object on its way to a bucket. Each byte is read once, so the digest is that of what was sent."""

    def __init__(
        self,
        store: ObjectStore,
        key: str,
        content: Content,
        on_sent: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._store = store
        self._key = key
        self._content = content
        self._on_sent = on_sent
        self._parts = split(content.size, store.part_size(content.size))
        self._sent = 0
        self._parted: PartedUpload | None = None
        self._lock = threading.Lock()
        self.digest = PartsDigest()

    def tasks(self) -> Iterator[Task]:
        for index, (start, end) in enumerate(self._parts):
            yield Task(functools.partial(self._send, index), end - start)

    def abort(self) -> None:
        if self._parted is not None:
            self._parted.abort()

    def _send(self, index: int) -> None:
        start, end = self._parts[index]
        with self.digest.guarded():
            pieces = self._content.read(start, end)
            if index == 0 and len(self._parts) > 1:
                self._parted = self._store.begin_upload(self._key)
            if not self.digest.add(index, pieces):
                return
        if self._parted is None:
            self._store.put_pieces(self._key, pieces)
        else:
            self._parted.put_part(index, pieces)
            with self._lock:
                self._sent += 1
                last = self._sent == len(self._parts)
            if last:
                self._parted.complete(len(self._parts))
                self._parted = None
        self._on_sent(end - start)
