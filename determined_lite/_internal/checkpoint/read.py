"""Reading checkpoints. Each is held against retention, fetched if it is in a bucket, and verified.

`CheckpointReader` serves `restore_path()` and `download()`, and `StateFiles` serves `resume()`.
"""

import contextlib
import functools
import mmap
import os
import pathlib
import resource
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from determined_lite import errors
from determined_lite._internal.checkpoint import names, warm_start
from determined_lite._internal.checkpoint.catalog import Catalog, Deleted, Located
from determined_lite._internal.checkpoint.holds import Holds
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.record.manifest import is_uuid
from determined_lite._internal.storage import memory, staging, transfer
from determined_lite._internal.storage.parallel import DISK_WORKERS, Task, run_all
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores.filesystem import FilesystemStore, explained
from determined_lite._internal.storage.transfer import FileEntry, Selector, links
from determined_lite._internal.storage.visibility import wait_until_visible

T = TypeVar("T")


class CheckpointReader:
    """One rank's access to the checkpoints of a store, and to the run's warm start."""

    def __init__(self, catalog: Catalog, holds: Holds | None = None, *, machine: int = 0) -> None:
        self.catalog = catalog
        self.holds = holds or Holds()
        self.warm_start: str | None = None  # an id, a URL or a local path
        # The chief's machine makes every commit, so only other machines wait for one to become visible.
        self._lag = catalog.store.visibility_lag if machine else 0
        # Remember the last verified checkpoint, so that restoring it does not read it again.
        self._verified: str | None = None
        self._stats: object = None
        self._download: pathlib.Path | None = None

    def resolve(self, name: str, group: Group | None = None) -> str:
        """Return the id of a named checkpoint, or its URL if it is in another storage.

        The other methods take this result. A name such as `RUN@latest` can change its meaning at any
        moment, so the first rank of `group` answers for all.
        """
        if is_uuid(name) or self._path_of(name):
            return name

        def find() -> str:
            store, uuid = names.find_checkpoint(self.catalog.store, name)
            return uuid if store is self.catalog.store else names.url(store, uuid)

        return (group or Solo()).run_on_chief("finding a checkpoint", lambda: self._when_visible(find))

    def locate(self, storage_id: str) -> Located:
        """Raises `CheckpointNotFound` unless the checkpoint is committed and not deleted."""
        if path := self._path_of(storage_id):
            return warm_start.locate_path(path)
        if names.is_url(storage_id):
            return names.locate(self.catalog, storage_id)
        return Located(self.catalog.store, self._when_visible(lambda: self.catalog.manifest(storage_id)))

    def metadata(self, storage_id: str) -> dict[str, Any]:
        if self._path_of(storage_id) or names.is_url(storage_id):
            return self.locate(storage_id).manifest.metadata
        return self._when_visible(lambda: self.catalog.metadata(storage_id))

    def verify(self, uuid: str) -> None:
        """Read a whole checkpoint that is likely to be restored next."""

        def read() -> None:
            # If the script asks late, retention may have deleted the checkpoint since the attempt began.
            with contextlib.suppress(Deleted):
                self._verify(Located(self.catalog.store, self.catalog.manifest(uuid)))

        with self.holds.holding(uuid):
            self._when_visible(read)

    def forget(self) -> None:
        """Drop the copy that `verify` may have kept."""
        if self._download is not None:
            staging.discard(self._download)
        self._verified = self._download = None

    def download(
        self, group: Group, storage_id: str, selector: Selector | None, target: pathlib.Path
    ) -> None:
        """Copy files into `target`. The ranks of `group` call together, and the first fetches for all."""
        call = "checkpoint.download()"
        with self._selected(group, call, storage_id, selector) as (checkpoint, entries):
            targets = group.allgather(call, target)

            def fetch() -> None:
                for folder in dict.fromkeys(targets):
                    self._when_visible(functools.partial(self._copy, checkpoint, entries, folder))

            group.run_on_chief(call, fetch)

    @contextlib.contextmanager
    def restore(self, group: Group, storage_id: str, selector: Selector | None) -> Iterator[pathlib.Path]:
        """Yield a local folder with the files. The ranks of `group` call together, and share the folder."""
        call = "checkpoint.restore_path()"
        with (
            self._selected(group, call, storage_id, selector) as (checkpoint, entries),
            contextlib.ExitStack() as stack,
        ):

            def open_folder() -> pathlib.Path:
                return stack.enter_context(self._opened(checkpoint, entries))

            yield group.run_on_chief(call, lambda: self._when_visible(open_folder))
            group.allgather(call, None)  # Wait until every rank has finished before removing the folder.

    def state_files(self, storage_id: str) -> "StateFiles":
        if path := self._path_of(storage_id):
            folder = path.resolve()
            return StateFiles(FilesystemStore(folder.parent), folder.name)
        return StateFiles(*names.split_url(self.catalog.store, storage_id))

    def _path_of(self, storage_id: str) -> pathlib.Path | None:
        is_path = storage_id == self.warm_start and os.sep in storage_id
        return warm_start.as_path(self.catalog, storage_id) if is_path else None

    def _when_visible(self, read: Callable[[], T]) -> T:
        return wait_until_visible(read, self._lag, errors.CheckpointNotFound, errors.CheckpointCorrupt)

    @contextlib.contextmanager
    def _selected(
        self, group: Group, call: str, storage_id: str, selector: Selector | None
    ) -> Iterator[tuple[Located, list[FileEntry]]]:
        """Hold the checkpoint, and yield it with the files that any rank of `group` selects."""
        with self.holds.holding(storage_id):
            checkpoint = self.locate(storage_id)
            files = checkpoint.manifest.files
            chosen = {entry.path for entry in files if selector is None or selector(entry.path)}
            requests = group.allgather(call, (storage_id, chosen))
            if others := {other for other, _ in requests} - {storage_id}:
                raise errors.CollectiveMismatch(
                    f"The ranks of one machine called {call} for different checkpoints ({storage_id} and "
                    f"{others.pop()}). Pass DownloadMode.NoSharedDownload to let each have its own."
                )
            wanted = set().union(*(paths for _, paths in requests))
            yield checkpoint, [entry for entry in files if entry.path in wanted]

    def _verify(self, checkpoint: Located) -> None:
        self.forget()
        store, manifest = checkpoint
        if (folder := store.local_path(manifest.uuid)) is None and _fits_in_staging(checkpoint):
            self._download = _stage(store, manifest.uuid, manifest.files)
        else:
            self._stats = folder and _stats(folder, manifest.files)
            transfer.verify(store, manifest.uuid, manifest.files)
        self._verified = manifest.uuid

    def _copy(self, checkpoint: Located, entries: Sequence[FileEntry], target: pathlib.Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        if downloaded := self._take_download(checkpoint):
            try:
                transfer.download(FilesystemStore(downloaded.parent), downloaded.name, entries, target)
            finally:
                staging.discard(downloaded)
        else:
            transfer.download(checkpoint.store, checkpoint.manifest.uuid, entries, target)

    @contextlib.contextmanager
    def _opened(self, checkpoint: Located, entries: Sequence[FileEntry]) -> Iterator[pathlib.Path]:
        """Yield a local folder that has these entries. On a filesystem it is usually the stored folder."""
        store, manifest = checkpoint
        folder = store.local_path(manifest.uuid)
        if folder is not None and not _is_restored_as_copy(checkpoint, folder):
            if self._verified != manifest.uuid or self._stats != _stats(folder, manifest.files):
                transfer.verify(store, manifest.uuid, entries)
            yield folder
            return
        downloaded = self._take_download(checkpoint) or _stage(store, manifest.uuid, entries)
        owner = os.getpid()
        try:
            _remove_unselected(downloaded, manifest.files, entries)
            yield downloaded
        finally:
            if os.getpid() == owner:  # A forked child must not remove its parent's download.
                staging.discard(downloaded)

    def _take_download(self, checkpoint: Located) -> pathlib.Path | None:
        if self._verified != checkpoint.manifest.uuid or self._download is None:
            return None
        downloaded, self._download, self._verified = self._download, None, None
        return downloaded


class StateFiles:
    """Reads the files of a `save()`. A rank reads only those that it needs, and each of them once."""

    def __init__(self, store: ObjectStore, prefix: str, *, alone: bool = False) -> None:
        """A reader that is `alone` has no chief that saw the files first, so it waits for none."""
        self.name = prefix
        self.may_use_memory = False  # for a bucket's files, in place of a staging folder
        self._alone = alone
        self.versions: dict[str, str] = {}  # the version of each verified object in a bucket
        self._store = store
        self._folder = store.local_path(prefix)
        self._download: pathlib.Path | None = None

    def check_present(self, paths: Iterable[str]) -> None:
        """Raise if a file is missing.

        The chief checks first, so other ranks can wait for a file that they do not see yet.
        """
        for path in paths:
            if not self._is_visible(path):
                raise errors.CheckpointCorrupt(f"{path} of checkpoint {self.name} is missing")

    def read(self, entry: FileEntry) -> bytes:
        self._wait_for(entry.path)
        return transfer.read_verified(self._store, self.name, entry)

    def map(self, entries: Sequence[FileEntry]) -> list[memoryview]:
        if not entries:
            return []
        folder = self._folder
        if folder is None:
            self._note_versions(entries)
            if self.may_use_memory:
                return transfer.read_all_verified(self._store, self.name, entries)
            folder = self._download = _stage(self._store, self.name, entries)
        contents: dict[int, memoryview] = {}
        # Each mapping holds a file descriptor.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        mappings = len(entries) if limit == resource.RLIM_INFINITY else limit // 2

        def open_file(number: int) -> None:
            entry = entries[number]
            self._wait_for(entry.path)
            with explained("read", folder / entry.path):
                contents[number] = _content(folder / entry.path, mapped=number < mappings)
            if self._download is None:  # A download was verified as it arrived.
                transfer.verify_content(self.name, entry, contents[number])

        run_all([Task(functools.partial(open_file, number)) for number in range(len(entries))], DISK_WORKERS)
        return [contents[number] for number in range(len(entries))]

    def close(self) -> None:
        if self._download is not None:
            staging.discard(self._download)

    def _note_versions(self, entries: Sequence[FileEntry]) -> None:
        before = transfer.versions_if_known(self._store, self.name)
        self.versions = {key: before[key] for e in entries if (key := f"{self.name}/{e.path}") in before}

    def _is_visible(self, path: str) -> bool:
        if self._folder is None:
            return True
        with explained("read", self._folder / path):
            return (self._folder / path).exists()

    def _wait_for(self, path: str) -> None:
        if self._alone:
            return
        lag = self._store.visibility_lag

        def look() -> None:
            if not self._is_visible(path):
                raise errors.ObjectNotFound(
                    f"Rank 0 sees {self._store.url}/{self.name}/{path}, and this rank still does not after "
                    f"{lag:.0f} s. Use a folder that all machines share, or a bucket."
                )

        wait_until_visible(look, lag, errors.ObjectNotFound)


def _stage(store: ObjectStore, prefix: str, entries: Sequence[FileEntry]) -> pathlib.Path:
    folder = staging.make_folder(store.temp_dir)
    try:
        transfer.download(store, prefix, entries, folder)
    except BaseException:
        staging.discard(folder)
        raise
    return folder


def _content(path: pathlib.Path, *, mapped: bool) -> memoryview:
    """Map the file privately, so that the checksum and the load share one read and need no copy."""
    with path.open("rb") as file:
        if mapped:
            # Mapping fails for empty files and on some FUSE filesystems.
            with contextlib.suppress(OSError, ValueError):
                return memory.with_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        content = memoryview(bytearray(os.fstat(file.fileno()).st_size))
        return content[: file.readinto(content)]


def _is_restored_as_copy(checkpoint: Located, folder: pathlib.Path) -> bool:
    """An edit to a shared file would damage other saves. With no room for a copy, its mode guards it."""
    with contextlib.suppress(errors.StorageError):
        return (
            checkpoint.manifest.kind == "state" and links.has_links(folder) and _fits_in_staging(checkpoint)
        )
    return False


def _fits_in_staging(checkpoint: Located) -> bool:
    """Allow an early download only if it takes little of the free space, since it may go unused."""
    folder = staging.make_folder(checkpoint.store.temp_dir)
    free = shutil.disk_usage(folder).free
    staging.discard(folder)
    return sum(entry.size for entry in checkpoint.manifest.files) <= free // 4


def _stats(folder: pathlib.Path, entries: Sequence[FileEntry]) -> object:
    try:
        stats = [(folder / entry.path).stat() for entry in entries]
    except OSError:
        return object()
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _remove_unselected(
    folder: pathlib.Path, entries: Sequence[FileEntry], selected: Sequence[FileEntry]
) -> None:
    # Reverse order visits a folder after its contents. rmdir fails on one that holds a selected file.
    for entry in sorted(set(entries) - set(selected), reverse=True):
        with contextlib.suppress(OSError):
            (pathlib.Path.rmdir if entry.path.endswith("/") else pathlib.Path.unlink)(folder / entry.path)
