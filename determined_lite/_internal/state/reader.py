"""Reading a saved state's files. Nothing leaves here unverified."""

import contextlib
import functools
import math
import mmap
import os
import pathlib
import resource
import time
from collections.abc import Iterable
from typing import Any

import xxhash

from determined_lite import errors
from determined_lite._internal.state import dtypes, file_format, safetensors
from determined_lite._internal.state.file_format import Index, RankState, TensorRecord
from determined_lite._internal.storage import staging, transfer
from determined_lite._internal.storage.parallel import Task, run_all
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.transfer import FileEntry

# How long a rank waits for a file that the chief already sees on a shared filesystem.
VISIBILITY_SECONDS = 60.0

_THREADS = min(os.cpu_count() or 1, 16)


def read_index(store: ObjectStore, prefix: str, entry: FileEntry) -> Index:
    """The chief's first look at a checkpoint."""
    index = file_format.parse_index(_read_small(store, prefix, entry), prefix)
    if (folder := store.local_path(prefix)) is not None:
        # From here on, a file that another rank cannot find is late and not lost.
        for path in index.files:
            with filesystem.explained("read", folder / path):
                if not (folder / path).exists():
                    raise _missing(path, prefix)
    return index


def versions_if_known(store: ObjectStore, prefix: str) -> dict[str, str]:
    """Without them files are only uploaded again, which is no reason to fail."""
    try:
        return store.versions(prefix)
    except errors.StorageError:
        return {}


class Reader:
    """One checkpoint, from one rank. What `view` returns is valid until `close`."""

    def __init__(self, store: ObjectStore, prefix: str, index: Index) -> None:
        self.index = index
        self.name = prefix
        self.verified: dict[str, str] = {}  # the version of each object in a bucket that was found whole
        self._store = store
        self._folder = store.local_path(prefix)
        self._downloads: pathlib.Path | None = None
        self._ranks: dict[int, RankState] = {}
        self._files: dict[str, tuple[memoryview, dict[str, tuple[int, int]]]] = {}

    def rank(self, rank: int) -> RankState:
        if rank not in self._ranks:
            path = file_format.rank_file(rank)
            self._await(path)
            data = _read_small(self._store, self.name, self.index.files[path])
            with file_format.parsing(path, self.name):
                self._ranks[rank] = file_format.parse_rank(data, self.index)
        return self._ranks[rank]

    def fetch(self, records: Iterable[TensorRecord]) -> None:
        """Read and verify the files that hold `records`."""
        records = list(records)
        entries = [self.index.files[path] for path in dict.fromkeys(record.file for record in records)]
        if not entries:
            return
        folder = self._folder
        if folder is None:
            folder = self._downloads = staging.make_folder(self._store.temp_dir)
            before = versions_if_known(self._store, self.name)
            transfer.download(self._store, self.name, entries, folder)
            self.verified = {key: before[key] for e in entries if (key := f"{self.name}/{e.path}") in before}
        # Each mapping holds a file descriptor.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        mappings = len(entries) if limit == resource.RLIM_INFINITY else limit // 2

        def open_file(number: int) -> None:
            entry = entries[number]
            self._await(entry.path)
            with filesystem.explained("read", folder / entry.path):
                content = _content(folder / entry.path, mapped=number < mappings)
            if self._downloads is None:
                _check(content, entry, self.name)
            with file_format.parsing(entry.path, self.name):
                self._files[entry.path] = (content, safetensors.locate(content))

        run_all([Task(functools.partial(open_file, number)) for number in range(len(entries))], _THREADS)
        with file_format.parsing("A tensor file", self.name):
            for file, name, dtype, shape, _ in records:
                if self._files[file][1][name][1] != math.prod(shape) * dtypes.item_size(dtype):
                    raise ValueError(f"{name} in {file} has the wrong size")

    def view(self, record: TensorRecord) -> Any:
        content, places = self._files[record.file]
        offset, size = places[record.name]
        return dtypes.view(content, offset, record.dtype, record.shape, size)

    def close(self) -> None:
        self._files.clear()
        if self._downloads is not None:
            staging.discard(self._downloads)

    def _await(self, path: str) -> None:
        if self._folder is None:
            return
        deadline = time.monotonic() + VISIBILITY_SECONDS
        while not os.path.exists(self._folder / path):
            if time.monotonic() > deadline:
                raise errors.StorageError(
                    f"Rank 0 sees {self._folder / path}, and this rank still does not after "
                    f"{VISIBILITY_SECONDS:.0f} s. Use a folder that all machines share, or a bucket."
                )
            time.sleep(0.1)


def _content(path: pathlib.Path, *, mapped: bool) -> memoryview:
    """A private mapping, so that the checksum and the load share one read and need no memory of their own."""
    with path.open("rb") as file:
        if mapped:
            # Empty files cannot be mapped, nor any on some FUSE filesystems.
            with contextlib.suppress(OSError, ValueError):
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        content = memoryview(bytearray(os.fstat(file.fileno()).st_size))
        return content[: file.readinto(content)]


def _read_small(store: ObjectStore, prefix: str, entry: FileEntry) -> bytes:
    try:
        data = store.get(f"{prefix}/{entry.path}")
    except errors.ObjectNotFound:
        raise _missing(entry.path, prefix) from None
    _check(data, entry, prefix)
    return data


def _check(content: bytes | memoryview, entry: FileEntry, checkpoint: str) -> None:
    if len(content) != entry.size or entry.digest not in (None, xxhash.xxh3_128_hexdigest(content)):
        raise errors.CheckpointCorrupt(f"{entry.path} of checkpoint {checkpoint} differs from what was saved")


def _missing(path: str, checkpoint: str) -> errors.CheckpointCorrupt:
    return errors.CheckpointCorrupt(f"{path} of checkpoint {checkpoint} is missing")
