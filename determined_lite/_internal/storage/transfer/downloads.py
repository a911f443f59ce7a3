"""Reading a checkpoint's files back, in parallel, checked against their entries."""

import contextlib
import functools
import os
import pathlib
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import xxhash

from determined_lite import errors
from determined_lite._internal.storage import memory
from determined_lite._internal.storage.access import allowed_access
from determined_lite._internal.storage.parallel import DISK_WORKERS, NETWORK_WORKERS, Task
from determined_lite._internal.storage.paths import parents_of
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.stores.filesystem import explained
from determined_lite._internal.storage.stores.parts import PartsDigest, read_chunks, split
from determined_lite._internal.storage.transfer.content import FileEntry, entry_for
from determined_lite._internal.storage.transfer.local_files import scan
from determined_lite._internal.storage.transfer.progress import Progress

RANGE_SIZE = 8 << 20


def list_files(store: ObjectStore, prefix: str) -> list[FileEntry]:
    """What is stored under `prefix`, for a checkpoint that has no manifest."""
    folder = store.local_path(prefix)
    with explained("list", pathlib.Path(store.url, prefix)):
        if folder is not None and folder.is_dir():
            # Determined leaves links in the folders that it writes.
            found = scan(folder)
            sizes = {path: 0 if path.endswith("/") else found[path].stat().st_size for path in found}
        else:
            sizes = {item.key[len(prefix) + 1 :]: item.size for item in store.list(prefix)}
    return [FileEntry(path, size, None) for path, size in sorted(sizes.items()) if path]


def verify(store: ObjectStore, prefix: str, entries: Iterable[FileEntry]) -> None:
    """Raise `CheckpointCorrupt`, naming the file, if one is missing or differs from its entry."""
    files = [entry for entry in _contained(prefix, entries) if not entry.path.endswith("/")]
    root = store.local_path(prefix)
    if root is not None:
        _check_local_sizes(root, prefix, files)
    elif files:
        sizes = dict(store.list(prefix))
        for entry in files:
            _check_size(prefix, entry, sizes.get(f"{prefix}/{entry.path}"))
    _read(store, prefix, [entry for entry in files if entry.digest is not None], None)


def download(store: ObjectStore, prefix: str, entries: Iterable[FileEntry], folder: pathlib.Path) -> None:
    """Copy the entries into `folder`, checked as by `verify`. A bad file never takes its final name."""
    entries = _contained(prefix, entries)
    files = [entry for entry in entries if not entry.path.endswith("/")]
    root = store.local_path(prefix)
    if root is not None:
        _check_local_sizes(root, prefix, files)
    paths = [entry.path for entry in entries]
    _make_folders(folder, parents_of(paths) | {path for path in paths if path.endswith("/")}, root)
    _read(store, prefix, files, folder)


def read_verified(store: ObjectStore, prefix: str, entry: FileEntry) -> bytes:
    """One small file, checked as by `verify`."""
    try:
        data = store.get(f"{prefix}/{entry.path}")
    except errors.ObjectNotFound:
        raise _corrupt(prefix, entry, "is missing") from None
    verify_content(prefix, entry, data)
    return data


def read_all_verified(store: ObjectStore, prefix: str, entries: Sequence[FileEntry]) -> list[memoryview]:
    """A bucket's files, in memory, checked as by `verify`."""
    progress = Progress(f"Downloading {prefix}", sum(entry.size for entry in entries))
    contents = [memory.allocate(entry.size + 1) for entry in entries]
    downloads = [
        _FileDownload(store, prefix, entry, None, progress, content)
        for entry, content in sorted(zip(entries, contents, strict=True), key=lambda pair: -pair[0].size)
    ]
    progress.run([task for each in downloads for task in each.tasks()], NETWORK_WORKERS)
    return [content[:-1] for content in contents]


def verify_content(prefix: str, entry: FileEntry, data: bytes | memoryview) -> None:
    _check_size(prefix, entry, len(data))
    if entry.digest is not None:
        _check_digest(prefix, entry, xxhash.xxh3_128_hexdigest(data))


def versions_if_known(store: ObjectStore, prefix: str) -> dict[str, str]:
    """Without the versions, files are uploaded again instead of copied. That is no reason to fail."""
    try:
        return store.versions(prefix)
    except errors.StorageError:
        return {}


def _corrupt(prefix: str, entry: FileEntry, problem: str) -> errors.CheckpointCorrupt:
    return errors.CheckpointCorrupt(f"{entry.path} of checkpoint {prefix} {problem}")


def _contained(prefix: str, entries: Iterable[FileEntry]) -> list[FileEntry]:
    entries = [*entries]
    for entry in entries:
        try:
            check_key(entry.path)
        except ValueError:
            raise _corrupt(
                prefix, entry, "is not a path inside the checkpoint, so nothing was read"
            ) from None
    return entries


def _check_size(prefix: str, entry: FileEntry, size: int | None) -> None:
    if size is None:
        raise _corrupt(prefix, entry, "is missing")
    if size != entry.size:
        raise _corrupt(
            prefix, entry, f"differs from what was committed: it has {size} bytes, not {entry.size}"
        )


def _check_digest(prefix: str, entry: FileEntry, digest: str | None) -> None:
    if entry.digest not in (None, digest):
        raise _corrupt(prefix, entry, "differs from what was committed: its checksum does not match")


def _check_local_sizes(root: pathlib.Path, prefix: str, files: Iterable[FileEntry]) -> None:
    for entry in files:
        size = None
        with explained("read", root / entry.path), contextlib.suppress(*filesystem.MISSING):
            status = (root / entry.path).stat()
            size = status.st_size if stat.S_ISREG(status.st_mode) else None
        _check_size(prefix, entry, size)


def _make_folders(root: pathlib.Path, folders: Iterable[str], originals: pathlib.Path | None) -> None:
    with explained("write", root):
        root.mkdir(parents=True, exist_ok=True)
    for path in sorted(folders):
        folder = root / path
        with explained("write", folder):
            if folder.is_symlink() and not folder.resolve().is_relative_to(root.resolve()):
                raise errors.StorageError(
                    f"Cannot download into {folder}: it is a link that leads out of {root}. "
                    "Remove the link, or choose another folder."
                )
            folder.mkdir(allowed_access(originals and originals / path, folder), exist_ok=True)


def _read(store: ObjectStore, prefix: str, files: Sequence[FileEntry], folder: pathlib.Path | None) -> None:
    progress = Progress(f"{'Downloading' if folder else 'Checking'} {prefix}", sum(f.size for f in files))
    files = sorted(files, key=lambda entry: -entry.size)
    root = store.local_path(prefix)
    if root is not None:
        read = functools.partial(_read_local, root, prefix, folder, progress)
        progress.run([Task(functools.partial(read, entry)) for entry in files], DISK_WORKERS)
        return
    downloads = [_FileDownload(store, prefix, entry, folder, progress) for entry in files]
    try:
        progress.run([task for each in downloads for task in each.tasks()], NETWORK_WORKERS)
    except BaseException:
        for each in downloads:
            each.discard()
        raise


def _read_local(
    root: pathlib.Path, prefix: str, folder: pathlib.Path | None, progress: Progress, entry: FileEntry
) -> None:
    def chunks(source: BinaryIO, copy: BinaryIO | None) -> Iterator[bytes]:
        for chunk in read_chunks(source, path):
            if copy is not None:
                copy.write(chunk)
            progress.advance(len(chunk))
            yield chunk

    path = root / entry.path
    with contextlib.ExitStack() as stack:
        with explained("read", path):
            try:
                source = stack.enter_context(path.open("rb"))
            except filesystem.MISSING:
                raise _corrupt(prefix, entry, "is missing") from None
        copy = None
        if folder is not None:
            stack.enter_context(explained("write", folder / entry.path))
            copy = stack.enter_context(filesystem.swapping(folder / entry.path, sync=False, copy_of=path))
        found = entry_for(entry.path, chunks(source, copy))
        _check_size(prefix, entry, found.size)
        _check_digest(prefix, entry, found.digest)


class _FileDownload:
    def __init__(
        self,
        store: ObjectStore,
        prefix: str,
        entry: FileEntry,
        folder: pathlib.Path | None,
        progress: Progress,
        content: memoryview | None = None,
    ) -> None:
        """The file goes into `folder` or into `content`, which has a byte to spare, or is only checked."""
        self._content = content
        self._store = store
        self._prefix = prefix
        self._entry = entry
        self._progress = progress
        self._parts = split(entry.size, RANGE_SIZE)
        self._digest = PartsDigest()
        self._target = folder and folder / entry.path
        self._temporary = self._target and filesystem.temporary_beside(self._target)

    def tasks(self) -> Iterator[Task]:
        for index, (start, end) in enumerate(self._parts):
            yield Task(functools.partial(self._receive, index), end - start)

    def discard(self) -> None:
        if self._temporary:
            with contextlib.suppress(OSError):
                self._temporary.unlink()

    def _receive(self, index: int) -> None:
        start, end = self._parts[index]
        with self._digest.guarded():
            data = self._fetch(start, end)
            self._write(start, data)
            if not self._digest.add(index, [data]):
                return
        self._progress.advance(end - start)
        if end == self._entry.size:
            _check_digest(self._prefix, self._entry, self._digest.hexdigest())
            if self._target and self._temporary:
                with explained("write", self._target):
                    self._temporary.replace(self._target)

    def _fetch(self, start: int, end: int) -> bytes | memoryview:
        # Asking for one byte past the end shows an object that is too long, at no further request.
        beyond = end + 1 if end == self._entry.size else end
        key = f"{self._prefix}/{self._entry.path}"
        try:
            if self._content is None:
                data: bytes | memoryview = self._store.get(key, start, beyond)
            else:
                data = self._store.get_into(key, start, self._content[start:beyond])
        except errors.ObjectNotFound:
            raise _corrupt(self._prefix, self._entry, "is missing") from None
        if len(data) != end - start:
            problem = f"differs from what was committed: it does not have {self._entry.size} bytes"
            raise _corrupt(self._prefix, self._entry, problem)
        return data

    def _write(self, start: int, data: bytes | memoryview) -> None:
        if self._content is not None and isinstance(data, bytes):
            self._content[start : start + len(data)] = data
        elif self._target and self._temporary:
            with explained("write", self._target):
                descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    view = memoryview(data)
                    while view:
                        written = os.pwrite(descriptor, view, start)
                        view, start = view[written:], start + written
                finally:
                    os.close(descriptor)
