"""A checkpoint file's bytes, wherever they lie, and their digest."""

import bisect
import contextlib
import itertools
import pathlib
import threading
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import xxhash

from determined_lite import errors
from determined_lite._internal.storage.store import Pieces
from determined_lite._internal.storage.stores.filesystem import explained

# A local file or folder, or the pieces of a file that exists only in memory.
Source = pathlib.Path | Pieces

# Small enough to still be in the processor's cache when it is written after being hashed.
CHUNK_SIZE = 1 << 20


class FileEntry(NamedTuple):
    """One file of a checkpoint. A folder's path ends in `/`; it has size 0 and no digest."""

    path: str
    size: int
    digest: str | None  # xxh3-128 in hex; None where no manifest gives it


def read_chunks(file: BinaryIO, path: pathlib.Path) -> Iterator[bytes]:
    with explained("read", path):
        while chunk := file.read(CHUNK_SIZE):
            yield chunk


def entry_for(path: str, chunks: Iterable[bytes | memoryview]) -> FileEntry:
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return FileEntry(path, size, digest.hexdigest())


class FileContent:
    """A local file. Reading it takes memory."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        with explained("read", path):
            self.size = path.stat().st_size

    def chunks(self) -> Iterator[bytes]:
        with explained("read", self._path), self._path.open("rb") as file:
            yield from read_chunks(file, self._path)

    def read(self, start: int, end: int) -> Pieces:
        with explained("read", self._path), self._path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        if len(data) != end - start:
            raise errors.StorageError(
                f"{self._path} shrank while it was being stored. Finish writing it first."
            )
        return [data]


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


Content = FileContent | MemoryContent


def content_of(source: Source) -> Content:
    return FileContent(source) if isinstance(source, pathlib.Path) else MemoryContent(source)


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
