"""Syncing a local TensorBoard folder to any store."""

import os
import pathlib
import threading
from typing import TypeVar

from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.tensorboard import events, files, summary_writers
from determined_lite._internal.tensorboard.files import LocalFile, Mangler, Selector
from determined_lite._internal.tensorboard.mirror import Mirror
from determined_lite._internal.util import background

_RETRY_PAUSE = 2.0

_Self = TypeVar("_Self", bound="TensorboardManager")


class TensorboardManager:
    """Copies the files in the local `base_path` to `sync_path` in the storage. `build()` makes one.

    Attributes:
        base_path: The local folder that is synced.
        sync_path: Where its files are stored, relative to the storage's root.
        async_upload: Whether `start()` moves uploads to a background thread.
        sync_on_close: Whether `close()` syncs once more.
    """

    def __init__(
        self,
        base_path: str | os.PathLike[str],
        sync_path: str | os.PathLike[str],
        async_upload: bool = True,
        sync_on_close: bool = True,
        *,
        _store: ObjectStore | None = None,
    ) -> None:
        if _store is None:
            raise TypeError("TensorboardManager is a base class. Make a manager with tensorboard.build().")
        self._store = _store
        self.base_path = pathlib.Path(base_path)
        self.sync_path = pathlib.Path(sync_path)
        self.async_upload = async_upload
        self.sync_on_close = sync_on_close
        self._prefix = check_key(self.sync_path.as_posix())
        self._mirrors: dict[tuple[pathlib.Path, str], Mirror] = {}
        self._waiting: dict[Mirror, LocalFile] = {}
        self._waiting_lock = threading.Lock()
        self._upload_lock = threading.Lock()
        self._thread: background.Periodic | None = None
        self._started_in: int | None = None

    def list_tb_files(self, since: float = 0.0, selector: Selector | None = None) -> list[pathlib.Path]:
        """The selected files under `base_path`, at any depth, that changed after the Unix time `since`."""
        found = files.scan(self.base_path, selector)
        return sorted(file.path for file in found if not since or file.modified > since)

    def list_tfevents(self) -> list[pathlib.Path]:
        """The event files under `base_path`."""
        return self.list_tb_files(selector=events.is_event_file)

    def to_sync(self, selector: Selector | None = None) -> list[pathlib.Path]:
        """The selected files that are not stored as they now are."""
        with self._waiting_lock:
            stored = {mirror.stored for mirror in self._mirrors.values()}
        return sorted(file.path for file in files.scan(self.base_path, selector) if file not in stored)

    def sync(self, selector: Selector | None = None, mangler: Mangler | None = None, rank: int = 0) -> None:
        """Store what is new. `selector` gets full paths; `mangler` renames relative ones, given `rank`.

        After `start()` this returns at once, and failures are logged and retried. Before it, they are
        raised, and the next call tries again.
        """
        if self._is_forked():
            return
        self._queue(selector, mangler, rank)
        if self._thread is None:
            self._upload()
        else:
            self._thread.wake()

    def delete(self) -> None:
        """Remove everything that is stored under `sync_path`. Local files stay."""
        with self._upload_lock, self._waiting_lock:
            self._waiting.clear()
            self._mirrors.clear()
            self._store.delete_tree(self._prefix)

    def start(self) -> None:
        """Move uploads to a background thread, unless `async_upload` is false."""
        if self.async_upload and self._thread is None:
            self._started_in = os.getpid()
            self._thread = background.Periodic(
                "Syncing TensorBoard files", self._upload, _RETRY_PAUSE, rest=1.0
            )
            self._thread.start()

    def close(self) -> None:
        """End the thread and finish the uploads, after a last sync if `sync_on_close`. Failures raise."""
        if self._is_forked():
            return
        if self._thread is not None:
            self._thread.stop()
            self._thread = self._started_in = None
        if self.sync_on_close:
            self._queue(None, None, 0)
        files.retry_upload(self._upload)

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_forked(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def _queue(self, selector: Selector | None, mangler: Mangler | None, rank: int) -> None:
        summary_writers.wait_for_queued_events(self.base_path)
        targets = {
            file: files.mangle(file.path.relative_to(self.base_path), mangler, rank).as_posix()
            for file in files.scan(self.base_path, selector)
        }
        with self._waiting_lock:
            # A sync without a mangler, such as the last one, keeps the names that an earlier one gave.
            renamed = {} if mangler else dict(self._mirrors.keys())
            for file, target in targets.items():
                route = (file.path, renamed.get(file.path, target))
                if route not in self._mirrors:
                    self._mirrors[route] = Mirror(self._store, f"{self._prefix}/{route[1]}")
                self._waiting[self._mirrors[route]] = file

    def _upload(self) -> None:
        with self._upload_lock:
            with self._waiting_lock:
                waiting = list(self._waiting.items())
            for mirror, file in waiting:
                with files.unless_removed(file):
                    mirror.update(file)
                with self._waiting_lock:
                    if self._waiting[mirror] == file:
                        del self._waiting[mirror]
