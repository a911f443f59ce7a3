"""`ctx.checkpoint`: storing and restoring checkpoints."""

import contextlib
import enum
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from determined_lite import errors
from determined_lite._internal.backends.base import Backend
from determined_lite._internal.checkpoint.catalog import Located
from determined_lite._internal.checkpoint.files import CheckpointWriter
from determined_lite._internal.checkpoint.registry import patiently
from determined_lite._internal.checkpoint.save_handle import SaveHandle
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage.transfer import FileEntry, Selector

if TYPE_CHECKING:
    from determined_lite._internal.checkpoint.state_checkpoints import StateCheckpoints

T = TypeVar("T")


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

    A `selector` is given each relative path, a folder's with a final `/`, and says whether to take it.
    """

    def __init__(
        self,
        backend: Backend,
        groups: ProcessGroups,
        interruptions: Interruptions,
        check: Callable[[], None],
        on_saved: Callable[[float], None],
    ) -> None:
        self._backend = backend
        self._registry = backend.registry
        self._groups = groups
        self._check = check
        self._on_saved = on_saved
        self._interruptions = interruptions
        self._last_save = time.monotonic()
        self._states: StateCheckpoints | None = None

    def save(
        self, state: Mapping[str, Any], steps_completed: int, metadata: Mapping[str, Any] | None = None
    ) -> SaveHandle:
        """Copy `state` and the random generators, and commit the copy behind the loop. All ranks call this.

        It first waits for the save before it. A failure is raised at a later call, or at exit.

        Args:
            state: Names for objects with `state_dict` and `load_state_dict`, tensors, dicts and lists.
            steps_completed: What `resume()` will return.
            metadata: Plain data for `get_metadata()`.
        """
        self._backend.reader.forget()
        began = time.monotonic()
        handle = self._state_checkpoints().save(state, steps_completed, metadata)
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

        Returns its step, or 0 after a warm start or with nothing to resume.

        Args:
            state: As for `save()`. Nothing is changed until all of it has been checked.
            reshard: The names to carry over if the number of ranks has changed.
            warm: The names that a warm start loads. By default, all.
        """
        self._backend.reader.forget()
        return self._state_checkpoints().resume(state, reshard=reshard, warm=warm)

    def wait(self) -> None:
        """Block until every `save()` is committed. Raises if one could not be."""
        if self._states is not None:
            self._states.wait()

    def _state_checkpoints(self) -> "StateCheckpoints":
        if self._states is None:
            self._check()
            from determined_lite._internal.checkpoint.state_checkpoints import StateCheckpoints

            self._states = StateCheckpoints(
                self._backend.store,
                self._registry,
                self._groups,
                changed_hparams=self._backend.changed_hparams,
                on_saved=self._on_saved,
                on_resumed=self._on_resumed,
            )
            self._interruptions.checks.append(self._states.raise_pending)
        return self._states

    def _on_resumed(self, step: int | None) -> None:
        if self._groups.world.rank != 0:  # the chief's ledger sees to its own
            self._backend.events.resume_after(step)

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
        """
        with self._writing("upload", shard) as writer:
            return writer.upload(ckpt_dir, metadata, selector)

    @contextlib.contextmanager
    def store_path(
        self, metadata: Mapping[str, Any] | None = None, *, shard: bool = False
    ) -> Iterator[tuple[pathlib.Path, str]]:
        """Yield an empty folder and an id, and commit the folder if the block ends without an exception.

        Only the chief calls this, unless `shard` is set: then all ranks do, and write into one checkpoint.
        """
        with self._writing("store_path", shard) as writer, writer.store_path(metadata) as place:
            yield place

    @contextlib.contextmanager
    def _writing(self, method: str, shard: bool) -> Iterator[CheckpointWriter]:
        self._check()
        writer = CheckpointWriter(
            self._backend.store, self._registry, self._groups, self._interruptions, method, shard
        )
        self.wait()  # checkpoints are committed in the order in which they were asked for
        self._backend.reader.forget()
        began = time.monotonic()
        yield writer
        self._on_saved(self._note_saved(began))

    def _note_saved(self, began: float) -> float:
        self._last_save = time.monotonic()
        self._registry.note_blocked(self._last_save - began)
        return self._last_save - began

    def download(
        self,
        storage_id: str,
        ckpt_dir: str | os.PathLike[str],
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> None:
        """Copy a checkpoint's files into `ckpt_dir`. Raises `CheckpointCorrupt` if one is damaged."""
        call, target = "checkpoint.download()", pathlib.Path(os.path.abspath(ckpt_dir))
        with self._reading(call, storage_id, download_mode, selector) as (group, checkpoint, entries):
            # Ranks that name the same folder share one download.
            targets = group.allgather(call, target)

            def fetch() -> None:
                for folder in dict.fromkeys(targets):
                    self._patiently(lambda: self._backend.reader.download(checkpoint, entries, folder))  # noqa: B023

            group.run_on_chief(call, fetch)
            self._registry.note_restored(storage_id)

    @contextlib.contextmanager
    def restore_path(
        self,
        storage_id: str,
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector | None = None,
    ) -> Iterator[pathlib.Path]:
        """Yield a folder to read a checkpoint's files from. Raises `CheckpointCorrupt` if one is damaged.

        On a filesystem it is the stored folder itself, and `selector` only limits what is verified.
        """
        call = "checkpoint.restore_path()"
        with (
            self._reading(call, storage_id, download_mode, selector) as (group, checkpoint, entries),
            contextlib.ExitStack() as stack,
        ):

            def open_folder() -> pathlib.Path:
                return stack.enter_context(self._backend.reader.opened(checkpoint, entries))

            folder = group.run_on_chief(call, lambda: self._patiently(open_folder))
            self._registry.note_restored(storage_id)
            yield folder
            group.allgather(call, None)  # nobody reads the folder when it is removed

    @contextlib.contextmanager
    def _reading(
        self, call: str, storage_id: str, mode: DownloadMode, selector: Selector | None
    ) -> Iterator[tuple[Group, Located, list[FileEntry]]]:
        """The ranks that read together, the checkpoint, and the files that any of them selects."""
        self._check()
        self.wait()
        group = self._groups.local if DownloadMode(mode) is DownloadMode.LocalWorkersShareDownload else Solo()
        with self._registry.holding(storage_id):
            checkpoint = self._patiently(lambda: self._registry.locate(storage_id))
            files = checkpoint.manifest.files
            chosen = {entry.path for entry in files if selector is None or selector(entry.path)}
            wishes = group.allgather(call, (storage_id, chosen))
            if others := {other for other, _ in wishes} - {storage_id}:
                raise errors.CollectiveMismatch(
                    f"The ranks of one machine called {call} for different checkpoints ({storage_id} and "
                    f"{others.pop()}). Pass DownloadMode.NoSharedDownload to let each have its own."
                )
            wanted = set().union(*(paths for _, paths in wishes))
            yield group, checkpoint, [entry for entry in files if entry.path in wanted]

    def _patiently(self, read: Callable[[], T]) -> T:
        return patiently(read, self._backend.reader.lag)

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        """The metadata that a checkpoint was stored with. Any rank may call this alone."""
        self.wait()
        return self._patiently(lambda: self._registry.metadata(storage_id))

    def delete(self, storage_id: str) -> None:
        """Delete a checkpoint, even a pinned one. Deleting it again is no error. Call it on one rank."""
        self._check()
        self.wait()  # its successor may still be on its way
        self._registry.delete(storage_id)

    def is_due(self, seconds: float) -> bool:
        """Whether `seconds` have passed since the last save, or since the start.

        All ranks call this together, and get the answer of the chief's clock.
        """
        if not seconds >= 0:
            raise ValueError(f"is_due() takes a number of seconds that is 0 or more, not {seconds!r}")
        self._check()
        due = self._groups.world.rank == 0 and time.monotonic() - self._last_save >= seconds
        return bool(self._groups.world.maximum("checkpoint.is_due()", int(due)))

    def _finish_saves(self) -> None:
        self._backend.reader.forget()
        if self._states is not None:
            self._states.close()
