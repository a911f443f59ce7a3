"""`ctx.checkpoint`: storing and restoring checkpoints."""

import contextlib
import enum
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from determined_lite._internal.backends.base import Backend
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.async_save import SaveHandle
from determined_lite._internal.checkpoint.files import FileWriter
from determined_lite._internal.checkpoint.open_files import OpenFiles
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.stopping import progress
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage.transfer import Selector

if TYPE_CHECKING:
    from determined_lite._internal.checkpoint.save import Saver


class DownloadMode(enum.Enum):
    """Which ranks fetch a checkpoint.

    Attributes:
        LocalWorkersShareDownload: All ranks of a machine call together, and one fetches for them.
        NoSharedDownload: Each rank that calls fetches for itself.
    """

    LocalWorkersShareDownload = "LOCAL_WORKERS_SHARE_DOWNLOAD"
    NoSharedDownload = "NO_SHARED_DOWNLOAD"


class CheckpointContext:
    """Stores and restores checkpoints. One is either committed whole, or never seen.

    Use `save()` and `resume()` for training state. The other calls store and read files of your own. Their
    `selector` is given each relative path, a folder's with a final `/`, and says whether to take it. A
    `storage_id` may be any name of a checkpoint, such as `RUN@STEP`, `RUN@latest`, `RUN@best` or a URL.
    """

    def __init__(
        self,
        backend: Backend,
        groups: ProcessGroups,
        interruptions: Interruptions,
        check_open: Callable[[], None],
        on_saved: Callable[[float], None],
    ) -> None:
        self._backend = backend
        self._registry = backend.registry
        self._reader = backend.registry.reader
        self._groups = groups
        self._check_open = check_open
        self._on_saved = on_saved
        self._interruptions = interruptions
        self._open_files = OpenFiles()
        self._last_save = time.monotonic()
        self._saver: Saver | None = None
        self._on_resumed: Callable[[Mapping[str, Any]], None] = lambda state: None

    def save(
        self,
        state: Mapping[str, Any],
        steps_completed: int,
        metadata: Mapping[str, Any] | None = None,
        *,
        files: Mapping[str, bytes] | None = None,
        overlap: bool = False,
    ) -> SaveHandle:
        """Copy `state` and the random generators, and commit the copy behind the loop. All ranks call this.

        It first waits until the save before it is written, which with a bucket means to the local disk. If
        storing fails, a later call or the end of the `with` block raises the error.

        Args:
            state: Names for objects with `state_dict` and `load_state_dict`, tensors, containers and
                dataclasses.
            steps_completed: What `resume()` will return.
            metadata: Plain data for `get_metadata()`.
            files: Contents to store beside the state, by relative path. Only the chief's are stored.
            overlap: Copy large weights and optimizer state on the CPU during the next forward and backward
                pass, and let the optimizer's step wait for what is left. Do not use it if your code keeps
                their addresses, resizes them, or uses them on another thread.

        Returns:
            A handle with the checkpoint's id, by which you can wait for the commit.

        Raises:
            TypeError: A value in `state` cannot be saved.
            ValueError: A path in `files` leaves the checkpoint, or is one that the state needs.
            CollectiveMismatch: The ranks gave different steps.
            Superseded: A newer attempt has taken the run over.

        Example:
            ```python
            if step % 500 == 0:
                ctx.checkpoint.save({"model": model, "optimizer": optimizer}, step)
            ```
        """
        began = time.monotonic()
        handle = self._ready_saver().save(state, steps_completed, metadata, files or {}, overlap)
        self._note_saved(began)
        return handle

    def resume(
        self,
        state: Mapping[str, Any],
        *,
        reshard: Iterable[str] | None = None,
        warm: Iterable[str] | None = None,
    ) -> int:
        """Load the newest good `save()` into `state` and the random generators. All ranks call this.

        Args:
            state: As for `save()`. Nothing is changed until all of it has been checked.
            reshard: The names to carry over if the number of ranks has changed.
            warm: The names that a warm start loads. By default, all.

        Returns:
            The checkpoint's step, or 0 after a warm start or with nothing to resume.

        Raises:
            TypeError: A value in `state` cannot be saved, or cannot be restored in place.
            StateMismatch: The checkpoint does not fit the objects in `state`.
            CheckpointCorrupt: The run has checkpoints, and all of them are damaged.
            RunNotFound: `resume="must"` was given, and `save()` has made no checkpoint.
            Superseded: A newer attempt has taken the run over.

        Example:
            ```python
            done = ctx.checkpoint.resume({"model": model, "optimizer": optimizer})
            for step in range(done + 1, total + 1):
                ...
            ```
        """
        return self._resume(state, reshard, warm, continues_warm_start=False)

    def _resume(
        self,
        state: Mapping[str, Any],
        reshard: Iterable[str] | None,
        warm: Iterable[str] | None,
        *,
        continues_warm_start: bool,
    ) -> int:
        from determined_lite._internal.checkpoint.resume import resume

        step = resume(
            state,
            reshard,
            warm,
            continues_warm_start=continues_warm_start,
            points=self._registry.resume_points,
            saver=self._ready_saver(),
            world=self._groups.world,
            hparams=self._backend.hparams,
            changed_hparams=self._backend.changed_hparams,
        )
        self._on_resumed(state)
        if self._groups.world.rank != 0:  # On the chief, the registry has already done this.
            self._backend.events.resume_after(step)
        return step or 0

    def wait(self) -> None:
        """Block until every `save()` is committed.

        Raises:
            StorageError: A save could not be stored.
        """
        if self._saver is not None:
            self._saver.wait()

    def upload(
        self,
        ckpt_dir: str | os.PathLike[str] | None,
        metadata: Mapping[str, Any] | None = None,
        *,
        shard: bool = False,
        selector: Selector | None = None,
    ) -> str:
        """Commit a copy of a folder, which is left as it is, and return the checkpoint's id.

        Only the chief calls this, unless `shard` is set: then all ranks do, their files and metadata
        are merged, and a rank with no files may pass None.

        Raises:
            FileNotFoundError: `ckpt_dir` is not a folder.
            StorageError: The files could not be stored.

        Example:
            ```python
            uuid = ctx.checkpoint.upload("exported-model", {"steps_completed": step})
            ```
        """
        with self._writing("upload", shard) as writer:
            return writer.upload(ckpt_dir, metadata, selector)

    @contextlib.contextmanager
    def store_path(
        self, metadata: Mapping[str, Any] | None = None, *, shard: bool = False
    ) -> Iterator[tuple[pathlib.Path, str]]:
        """Yield an empty folder and an id, and commit the folder if the block ends without an exception.

        Only the chief calls this, unless `shard` is set: then all ranks do, and write into one checkpoint.

        Raises:
            StorageError: The files could not be stored. The message says where they are kept.

        Example:
            ```python
            with ctx.checkpoint.store_path({"steps_completed": step}) as (path, uuid):
                torch.save(model.state_dict(), path / "model.pt")
            ```
        """
        with (
            self._writing("store_path", shard) as writer,
            writer.store_path(metadata) as place,
            progress.saving(),
        ):
            yield place

    def download(
        self,
        storage_id: str,
        ckpt_dir: str | os.PathLike[str],
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> None:
        """Copy a checkpoint's files into `ckpt_dir`.

        Raises:
            CheckpointNotFound: No committed checkpoint has this id.
            CheckpointCorrupt: A file is damaged.

        Example:
            ```python
            ctx.checkpoint.download(uuid, "exported-model")
            ```
        """
        target = pathlib.Path(os.path.abspath(ckpt_dir))
        readers = self._readers(download_mode)
        storage_id = self._reader.resolve(storage_id, readers)
        self._reader.download(readers, storage_id, selector, target)
        self._registry.resume_points.note_read(storage_id)

    @contextlib.contextmanager
    def restore_path(
        self,
        storage_id: str,
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> Iterator[pathlib.Path]:
        """Yield a folder to read a checkpoint's files from. Retention spares it until the block ends.

        On a filesystem it is the stored folder itself, and `selector` only limits what is verified.

        Raises:
            CheckpointNotFound: No committed checkpoint has this id.
            CheckpointCorrupt: A file is damaged.

        Example:
            ```python
            if ctx.info.latest_checkpoint is not None:
                with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
                    model.load_state_dict(torch.load(path / "model.pt"))
            ```
        """
        readers = self._readers(download_mode)
        storage_id = self._reader.resolve(storage_id, readers)
        with self._reader.restore(readers, storage_id, selector) as folder:
            self._registry.resume_points.note_read(storage_id)
            yield folder

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        """The metadata that a checkpoint was stored with. Any rank may call this alone.

        Raises:
            CheckpointNotFound: No committed checkpoint has this id.
        """
        self.wait()
        return self._reader.metadata(self._reader.resolve(storage_id))

    def delete(self, storage_id: str) -> None:
        """Delete a checkpoint, even a pinned one. Deleting it again is no error. Call it on one rank.

        A registered version of a model stays, with a warning.

        Raises:
            CheckpointNotFound: There never was a checkpoint with this id.
        """
        self._check()
        self.wait()  # Do not delete a checkpoint before the save that replaces it is committed.
        if len(storage_id) >= names.SHORT_ID or names.is_label(storage_id):  # A few letters fit by chance.
            storage_id = self._reader.resolve(storage_id)
        if names.is_url(storage_id):
            raise ValueError(f"delete() works only in this run's storage, and {storage_id} is in another.")
        self._registry.delete(storage_id)

    def is_due(self, seconds: float) -> bool:
        """Whether `seconds` have passed since the last save, or since the start.

        All ranks call this together, and get the answer of the chief's clock.

        Example:
            ```python
            if ctx.checkpoint.is_due(15 * 60):
                ctx.checkpoint.save(state, step)
            ```
        """
        if not seconds >= 0:
            raise ValueError(f"is_due() takes a number of seconds that is 0 or more, not {seconds!r}")
        self._check()
        due = self._groups.world.rank == 0 and time.monotonic() - self._last_save >= seconds
        return bool(self._groups.world.maximum("checkpoint.is_due()", int(due)))

    def _check(self) -> None:
        self._check_open()
        self._interruptions.raise_pending()

    def _ready_saver(self) -> "Saver":
        self._check_open()
        self._reader.forget()
        if self._saver is None:
            # Scripts that store only their own files do not pay for this import.
            from determined_lite._internal.checkpoint.save import Saver

            self._saver = Saver(self._registry, self._groups, self._interruptions, self._on_saved)
        return self._saver

    @contextlib.contextmanager
    def _writing(self, method: str, shard: bool) -> Iterator[FileWriter]:
        self._check()
        writer = FileWriter(
            self._registry, self._groups, self._interruptions, self._open_files, method, shard
        )
        self.wait()  # Checkpoints are committed in the order in which they were asked for.
        self._reader.forget()
        began = time.monotonic()
        yield writer
        self._on_saved(self._note_saved(began))
        self._open_files.check()

    def _note_saved(self, began: float) -> float:
        progress.note_progress()
        self._last_save = time.monotonic()
        self._backend.note_save_wait(self._last_save - began)
        return self._last_save - began

    def _readers(self, mode: DownloadMode) -> Group:
        """The ranks that read together."""
        self._check()
        self.wait()
        return self._groups.local if DownloadMode(mode) is DownloadMode.LocalWorkersShareDownload else Solo()

    def _finish_saves(self) -> None:
        self._reader.forget()
        if self._saver is not None:
            self._saver.close()
        self._open_files.check(is_last=True)
