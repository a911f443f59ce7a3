"""Copying objects from one store to another, verified, and skipping those that are there already."""

import contextlib
import functools
from collections.abc import Iterable

from determined_lite import errors
from determined_lite._internal.storage.parallel import DISK_WORKERS, Task, run_all
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores.parts import StoredContent
from determined_lite._internal.storage.transfer.content import FileEntry, Source
from determined_lite._internal.storage.transfer.downloads import RANGE_SIZE, verify
from determined_lite._internal.storage.transfer.uploads import describe, upload


def copy_files(source: ObjectStore, target: ObjectStore, prefix: str, entries: Iterable[FileEntry]) -> int:
    """Copy files that never change, and return the bytes sent. Source damage is `CheckpointCorrupt`."""
    sizes, wanted = dict(target.list(prefix)), {entry.path: entry for entry in entries}

    def skip_if_there(entry: FileEntry) -> None:
        if describe(entry.path, StoredContent(target, f"{prefix}/{entry.path}", entry.size)) == entry:
            del wanted[entry.path]

    present = [it for it in wanted.values() if it.digest and sizes.get(f"{prefix}/{it.path}") == it.size]
    checks = [Task(functools.partial(skip_if_there, it), min(it.size, RANGE_SIZE)) for it in present]
    run_all(checks, DISK_WORKERS)
    sources: dict[str, Source] = {
        path: source.local_path(f"{prefix}/{path}") or StoredContent(source, f"{prefix}/{path}", entry.size)
        for path, entry in wanted.items()
    }
    try:
        sent = upload(target, prefix, sources)
        if wrong := next((it for it in sent if wanted[it.path].digest not in (None, it.digest)), None):
            raise errors.StorageError(
                f"{source.url}/{prefix}/{wrong.path} was not read correctly. Try again."
            )
    except errors.StorageError:
        verify(source, prefix, wanted.values())
        raise
    _read_back(target, prefix, sent)
    return sum(entry.size for entry in sent)


def copy_objects(source: ObjectStore, target: ObjectStore, prefix: str, sizes: dict[str, int]) -> int:
    """Copy listed objects that may be replaced, grow or vanish meanwhile, and return the bytes sent."""
    present, sent = dict(target.list(prefix)), []

    def copy_small(key: str) -> None:
        try:
            data = source.get(key)
        except errors.ObjectNotFound:
            return
        if present.get(key) != len(data) or target.get(key) != data:
            target.put(key, data)
            if target.get(key) != data:
                raise errors.StorageError(f"{target.url}/{key} differs from what was sent. Try again.")
            sent.append(len(data))

    files = {key: size for key, size in sizes.items() if not key.endswith("/")}
    small = [key for key, size in files.items() if size <= RANGE_SIZE]
    workers = max(source.parallel_requests, target.parallel_requests)
    run_all([Task(functools.partial(copy_small, key), files[key]) for key in small], workers)
    for key in files.keys() - small:
        with contextlib.suppress(errors.ObjectNotFound):
            path, content = key.removeprefix(f"{prefix}/"), StoredContent(source, key, files[key])
            there = StoredContent(target, key, content.size)
            if present.get(key) != content.size or describe(path, there) != describe(path, content):
                _read_back(target, prefix, upload(target, prefix, {path: content}))
                sent.append(content.size)
    return sum(sent)


def _read_back(target: ObjectStore, prefix: str, sent: list[FileEntry]) -> None:
    try:
        verify(target, prefix, sent)
    except errors.CheckpointCorrupt as error:
        raise errors.StorageError(f"{target.url} did not keep what was sent: {error}. Try again.") from error
