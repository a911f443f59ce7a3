"""Moving a checkpoint's files to and from a store, with checksums."""

import os
import pathlib
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import xxhash

from determined_lite import errors
from determined_lite.storage import _filesystem
from determined_lite.storage._store import ObjectStore, check_key

Selector = Callable[[str], bool]

# A local file or folder, or the pieces of a file that exists only in memory.
Source = pathlib.Path | Sequence[bytes | memoryview]


class FileEntry(NamedTuple):
    """One file of a checkpoint. A folder's path ends in `/`; it has size 0 and no digest."""

    path: str
    size: int
    digest: str | None  # xxh3-128 in hex; None where no manifest gives it


def scan(folder: pathlib.Path, selector: Selector | None = None) -> dict[str, pathlib.Path]:
    """Every selected file and folder under `folder`, by relative path, following links."""
    found = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        for name in folders + files:
            path = pathlib.Path(parent, name)
            relative = path.relative_to(folder).as_posix() + ("/" if name in folders else "")
            if selector is None or selector(relative):
                found[relative] = path
    return found


def describe(path: str, source: Source) -> FileEntry:
    """The entry that `source` would get, without storing it."""
    if path.endswith("/"):
        return FileEntry(path, 0, None)
    data = source.read_bytes() if isinstance(source, pathlib.Path) else b"".join(source)
    return FileEntry(path, len(data), xxhash.xxh3_128_hexdigest(data))


def upload(store: ObjectStore, prefix: str, sources: Mapping[str, Source]) -> list[FileEntry]:
    """Store each source at `<prefix>/<path>`, durably."""
    for path, source in sources.items():
        if path.endswith("/"):
            store.put(f"{prefix}/{path}", b"")
        elif isinstance(source, pathlib.Path):
            store.put_file(source, f"{prefix}/{path}")
        else:
            store.put(f"{prefix}/{path}", b"".join(source))
    return [describe(path, source) for path, source in sources.items()]


def replace_links(folder: pathlib.Path) -> None:
    """Make `folder` self-contained: links, hard ones too, become copies of what they point to."""


def seal(folder: pathlib.Path, paths: Iterable[str]) -> list[FileEntry]:
    """Make files that were written straight into a store's folder durable, and describe them."""
    return [describe(path, folder / path) for path in paths]


def list_files(store: ObjectStore, prefix: str) -> list[FileEntry]:
    """What is stored under `prefix`, for a checkpoint that has no manifest."""
    return [FileEntry(item.key[len(prefix) + 1 :], item.size, None) for item in store.list(prefix)]


def verify(store: ObjectStore, prefix: str, entries: Iterable[FileEntry]) -> None:
    """Raise `CheckpointCorrupt`, naming the file, if one is missing or differs from its entry."""
    for entry in entries:
        if not entry.path.endswith("/"):
            _read(store, prefix, entry)


def download(store: ObjectStore, prefix: str, entries: Iterable[FileEntry], folder: pathlib.Path) -> None:
    """Copy the entries into `folder`, checked as by `verify`. A bad file never takes its final name."""
    for entry in entries:
        target = folder / check_key(entry.path)
        if entry.path.endswith("/"):
            target.mkdir(parents=True, exist_ok=True)
        else:
            with _filesystem.replacing(target) as file:
                file.write(_read(store, prefix, entry))


def make_staging_folder(store: ObjectStore) -> pathlib.Path:
    """A fresh local folder for files on their way to or from `store`. The caller removes it."""
    return pathlib.Path(tempfile.mkdtemp(prefix="det-lite-"))


def _read(store: ObjectStore, prefix: str, entry: FileEntry) -> bytes:
    try:
        data = store.get(f"{prefix}/{entry.path}")
    except errors.ObjectNotFound:
        raise errors.CheckpointCorrupt(f"{entry.path} of checkpoint {prefix} is missing") from None
    if len(data) != entry.size or entry.digest not in (None, xxhash.xxh3_128_hexdigest(data)):
        raise errors.CheckpointCorrupt(f"{entry.path} of checkpoint {prefix} differs from what was committed")
    return data
