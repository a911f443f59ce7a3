"""Reading checkpoints' files, verified, without reading the resume point twice."""

import contextlib
import os
import pathlib
import shutil
from collections.abc import Iterator, Sequence

from determined_lite._internal.checkpoint.catalog import Located
from determined_lite._internal.storage import staging, transfer
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.storage.transfer import FileEntry


class VerifiedReader:
    def __init__(self, lag: float = 0) -> None:
        self.lag = lag  # how long a checkpoint that seems absent or incomplete may just be late
        # What check() last saw: the files' stat results in a folder, or their download from a bucket.
        self._checked: str | None = None
        self._fingerprint: object = None
        self._download: pathlib.Path | None = None

    def check(self, checkpoint: Located) -> None:
        """Verify a whole checkpoint that is likely to be restored next."""
        self.forget()
        store, manifest = checkpoint
        if (folder := store.local_path(manifest.uuid)) is not None:
            self._fingerprint = _fingerprint(folder, manifest.files)
            transfer.verify(store, manifest.uuid, manifest.files)
        elif _fits_in_staging(checkpoint):
            self._download = self._stage(checkpoint, manifest.files)
        else:
            transfer.verify(store, manifest.uuid, manifest.files)
        self._checked = manifest.uuid

    def forget(self) -> None:
        if self._download is not None:
            staging.discard(self._download)
        self._checked = self._download = None

    def download(self, checkpoint: Located, entries: Sequence[FileEntry], target: pathlib.Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        if downloaded := self._take_download(checkpoint):
            checkpoint = Located(
                FilesystemStore(downloaded.parent), checkpoint.manifest._replace(uuid=downloaded.name)
            )
        try:
            transfer.download(checkpoint.store, checkpoint.manifest.uuid, entries, target)
        finally:
            if downloaded:
                staging.discard(downloaded)

    @contextlib.contextmanager
    def opened(self, checkpoint: Located, entries: Sequence[FileEntry]) -> Iterator[pathlib.Path]:
        """A local folder with at least these entries: the stored folder itself, where there is one."""
        store, manifest = checkpoint
        if (folder := store.local_path(manifest.uuid)) is not None:
            if self._checked != manifest.uuid or self._fingerprint != _fingerprint(folder, manifest.files):
                transfer.verify(store, manifest.uuid, entries)
            yield folder
            return
        downloaded = self._take_download(checkpoint) or self._stage(checkpoint, entries)
        owner = os.getpid()
        try:
            _remove_unselected(downloaded, manifest.files, entries)
            yield downloaded
        finally:
            if os.getpid() == owner:  # a forked child leaves the block too
                staging.discard(downloaded)

    def _take_download(self, checkpoint: Located) -> pathlib.Path | None:
        if self._checked != checkpoint.manifest.uuid or self._download is None:
            return None
        downloaded, self._download, self._checked = self._download, None, None
        return downloaded

    def _stage(self, checkpoint: Located, entries: Sequence[FileEntry]) -> pathlib.Path:
        folder = staging.make_folder(checkpoint.store.temp_dir)
        try:
            transfer.download(checkpoint.store, checkpoint.manifest.uuid, entries, folder)
        except BaseException:
            staging.discard(folder)
            raise
        return folder


def _fits_in_staging(checkpoint: Located) -> bool:
    """The script may want only a part of it, so a download in advance must leave room to spare."""
    folder = staging.make_folder(checkpoint.store.temp_dir)
    free = shutil.disk_usage(folder).free
    staging.discard(folder)
    return sum(entry.size for entry in checkpoint.manifest.files) <= free // 4


def _fingerprint(folder: pathlib.Path, entries: Sequence[FileEntry]) -> object:
    try:
        stats = [(folder / entry.path).stat() for entry in entries]
    except OSError:
        return object()
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _remove_unselected(
    folder: pathlib.Path, entries: Sequence[FileEntry], selected: Sequence[FileEntry]
) -> None:
    # In reverse order a folder comes after all that it holds; one that holds a selected file stays.
    for entry in sorted(set(entries) - set(selected), reverse=True):
        with contextlib.suppress(OSError):
            (pathlib.Path.rmdir if entry.path.endswith("/") else pathlib.Path.unlink)(folder / entry.path)
