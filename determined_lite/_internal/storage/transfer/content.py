"""What a checkpoint's file is stored from, and how a manifest describes it."""

import pathlib
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from determined_lite._internal.storage.store import Pieces
from determined_lite._internal.storage.stores.parts import Content, FileContent, MemoryContent, StoredContent

# A local file or folder, an object in another store, or the pieces of a file that exists only in memory.
Source = pathlib.Path | FileContent | StoredContent | Pieces


class FileEntry(NamedTuple):
    """One file of a checkpoint. A folder's path ends in `/`; it has size 0 and no digest."""

    path: str
    size: int
    digest: str | None  # xxh3-128 in hex; None where no manifest gives it


def entry_for(path: str, chunks: Iterable[bytes | memoryview]) -> FileEntry:
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return FileEntry(path, size, digest.hexdigest())


def content_of(source: Source) -> Content:
    if isinstance(source, FileContent | StoredContent):
        return source
    return FileContent(source) if isinstance(source, pathlib.Path) else MemoryContent(source)
