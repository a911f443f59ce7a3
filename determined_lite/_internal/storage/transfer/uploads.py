"""Storing a checkpoint's files, in parallel, and computing their digests in the same pass."""

import contextlib
import functools
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

from determined_lite._internal.storage.access import allowed_access
from determined_lite._internal.storage.parallel import DISK_WORKERS, NETWORK_WORKERS, Task, run_all
from determined_lite._internal.storage.paths import parents_of
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.stores.filesystem import explained
from determined_lite._internal.storage.stores.parts import Content, FileUpload, aborting
from determined_lite._internal.storage.transfer.content import FileEntry, Source, content_of, entry_for
from determined_lite._internal.storage.transfer.progress import Progress

_WRITEBACK_BYTES = 32 << 20


def describe(path: str, source: Source) -> FileEntry:
    """The entry that `source` would get, without storing it."""
    if path.endswith("/"):
        return FileEntry(path, 0, None)
    return entry_for(path, content_of(source).chunks())


def upload(store: ObjectStore, prefix: str, sources: Mapping[str, Source]) -> list[FileEntry]:
    """Store each source at `<prefix>/<path>`, durably."""
    entries = {check_key(path): FileEntry(path, 0, None) for path in sources}
    files = {path: content_of(source) for path, source in sources.items() if not path.endswith("/")}
    progress = Progress(f"Uploading {prefix}", sum(content.size for content in files.values()))
    folder = store.local_path(prefix)
    if folder is None:
        _to_bucket(store, prefix, files, entries, progress)
    else:
        originals = {path: source for path, source in sources.items() if isinstance(source, pathlib.Path)}
        _to_folder(store, prefix, folder, files, originals, entries, progress)
    return [*entries.values()]


def sync_and_describe(folder: pathlib.Path, paths: Iterable[str]) -> list[FileEntry]:
    """Make files that were written straight into a store's folder durable, and describe them."""
    entries = {check_key(path): FileEntry(path, 0, None) for path in paths}

    def digest(path: str) -> None:
        entries[path] = describe(path, folder / path)

    def flush(path: str) -> None:
        with explained("write", folder / path), (folder / path).open("rb") as file:
            os.fsync(file.fileno())

    # The disk and the processor work at the same time, also on a single file.
    files = [path for path in entries if not path.endswith("/")]
    tasks = [Task(functools.partial(step, path)) for path in files for step in (flush, digest)]
    run_all([*tasks, *_syncs([folder.parent, *_folders(folder, entries)])], DISK_WORKERS)
    return [*entries.values()]


def _folders(root: pathlib.Path, paths: Iterable[str]) -> list[pathlib.Path]:
    paths = [*paths]
    return [root / path for path in sorted({"", *parents_of(paths), *(p for p in paths if p.endswith("/"))})]


def _syncs(folders: Iterable[pathlib.Path]) -> list[Task]:
    def sync(folder: pathlib.Path) -> None:
        with explained("write", folder):
            filesystem.sync_folder(folder)

    return [Task(functools.partial(sync, folder)) for folder in folders]


def _to_folder(
    store: ObjectStore,
    prefix: str,
    root: pathlib.Path,
    files: Mapping[str, Content],
    originals: Mapping[str, pathlib.Path],
    entries: dict[str, FileEntry],
    progress: Progress,
) -> None:
    def write(path: str) -> None:
        writing = (
            filesystem.swapping(root / path, sync=True, copy_of=originals[path])
            if path in originals
            else store.open_write(f"{prefix}/{path}")
        )
        with explained("write", root / path), writing as file:
            entries[path] = entry_for(path, _written(file, files[path].chunks(), progress))

    folders = _folders(root, entries)
    with explained("write", root):
        filesystem.make_folder(root)
        for folder in folders:
            original = originals.get(f"{folder.relative_to(root).as_posix()}/")
            folder.mkdir(allowed_access(original, folder), exist_ok=True)
    progress.run([Task(functools.partial(write, path)) for path in files], DISK_WORKERS)
    run_all(_syncs(folders), DISK_WORKERS)


def _written(
    file: BinaryIO, chunks: Iterable[bytes | memoryview], progress: Progress
) -> Iterator[bytes | memoryview]:
    start = end = 0
    for chunk in chunks:
        end += file.write(chunk)
        yield chunk
        progress.advance(len(chunk))
        if end - start >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts writeback early, which shortens the final fsync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
            start = end


def _to_bucket(
    store: ObjectStore,
    prefix: str,
    files: Mapping[str, Content],
    entries: dict[str, FileEntry],
    progress: Progress,
) -> None:
    uploads = {path: FileUpload(store, f"{prefix}/{path}", files[path], progress.advance) for path in files}
    # The largest go first, so that no long request is left running alone at the end.
    tasks = [task for path in sorted(files, key=lambda p: -files[p].size) for task in uploads[path].tasks()]
    for empty_folder in entries.keys() - files.keys() - parents_of(entries):
        tasks.append(Task(functools.partial(store.put, f"{prefix}/{empty_folder}", b"")))
    with aborting(uploads.values()):
        progress.run(tasks, NETWORK_WORKERS)
    for path, finished in uploads.items():
        entries[path] = FileEntry(path, files[path].size, finished.digest.hexdigest())
