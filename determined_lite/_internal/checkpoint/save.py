"""`checkpoint.save()`: copy the state while the loop waits, then store the copy on a thread.

With `overlap`, that thread also makes most of the copy. See `state/overlap.py`.

With a bucket, the copy goes to the local disk, and `local/upload_queue.py` takes it from there. With a
folder, or if the local disk has no room, the thread commits it directly.
"""

import functools
import logging
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint.async_save import AsyncSave, Outcome, SaveHandle
from determined_lite._internal.checkpoint.local.upload_queue import CALL, UploadQueue
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.health.monitor import with_weights
from determined_lite._internal.health.weights import WeightCheck
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.state import capture, file_format, file_plan
from determined_lite._internal.state.capture import Snapshot
from determined_lite._internal.state.loop import Loop
from determined_lite._internal.state.staging import Staging
from determined_lite._internal.state.writer import Previous, Writer
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage import paths, transfer
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.util.collector import collector_paused
from determined_lite.constants import GUARD_FILE, METADATA_FILE

logger = logging.getLogger(__name__)

_STATE_FILE = re.compile(r"rank-\d+\.json|\w*-\d{5}\.safetensors")

# Runs work that stores files on every rank, and returns the files of all.
Step = Callable[[Callable[[], Sequence[FileEntry]]], list[FileEntry]]
Write = Callable[[ObjectStore, Step, transfer.Original | None], tuple[list[FileEntry], list[FileEntry]]]
Beside = Mapping[str, list[bytes]]  # the script's own files


class Saver:
    """Runs one rank's saves, in order. Only the training thread may call its methods."""

    def __init__(
        self,
        registry: CheckpointRegistry,
        groups: ProcessGroups,
        interruptions: Interruptions,
        on_committed: Callable[[float], None],
    ) -> None:
        """`on_committed` receives the total seconds that each save took."""
        self.previous: Previous | None = None
        self.is_partly_loaded = False  # resume() failed while it changed the state
        self.loop = Loop()
        self.weights = WeightCheck()
        self._registry = registry
        self._store = registry.store
        self._groups = groups
        self._interruptions = interruptions
        self._pid = os.getpid()
        self._staging = Staging()
        self._running: AsyncSave | None = None
        self.uploads = UploadQueue(registry, groups, on_committed)
        self._unreported: list[BaseException] = []
        self._has_warned_of_disk = False
        interruptions.checks += [self._raise_failure, lambda: self.loop.overlap.release()]

    def save(
        self,
        state: Mapping[str, Any],
        steps_completed: int,
        metadata: Mapping[str, Any] | None,
        files: Mapping[str, bytes],
        overlap: bool,
    ) -> SaveHandle:
        outcome = Outcome(self._unreported.append)
        # A stop's last save has no step to overlap with, and nothing may put it at risk.
        overlap = overlap and not self._interruptions.reason
        pending, snapshot, beside = self._snapshot(state, steps_completed, metadata, files, overlap)
        self._running = AsyncSave(
            lambda: self._store_snapshot(self._with_health(pending, snapshot), snapshot, beside, outcome),
            "save",
            outcome.end,
        )
        self._running.start()
        return SaveHandle(pending.uuid, functools.partial(self._wait_for, self._running, outcome))

    def wait(self) -> None:
        """Wait until every save is committed, and raise an error that nothing has raised yet."""
        self._finish()
        self._raise_failure()

    def check_ready(self) -> None:
        """Wait until the last copy of the state has left the memory, and check for errors.

        Call this inside a collective step, so that all ranks raise when the chief does.
        """
        if self._running is not None:
            self._running.finish()
        self._raise_failure()
        self._interruptions.raise_if_superseded()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._finish()
        self._staging.release()
        self.loop.close()
        self.previous = None
        self._raise_failure()

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._running is not None:
            self._running.finish()
            self.uploads.wait()
        self.loop.overlap.close()

    def _snapshot(
        self,
        state: Mapping[str, Any],
        steps_completed: int,
        metadata: Mapping[str, Any] | None,
        files: Mapping[str, bytes],
        overlap: bool,
    ) -> tuple[PendingCheckpoint, Snapshot, Beside]:
        """Copy the state while the training loop waits. All ranks use the chief's checkpoint id."""
        taken: list[tuple[PendingCheckpoint, Snapshot, Beside]] = []

        def take() -> tuple[str, int]:
            self.check_ready()
            if self.is_partly_loaded:
                raise errors.StateMismatch(
                    "resume() failed after it had begun to change the state, so the state mixes old and new "
                    "values and is not saved. Correct the cause and start again."
                )
            beside = _checked_files(files) if self._groups.world.rank == 0 else {}
            pending = self._registry.new("state", _with_step(metadata, steps_completed))
            find_frozen = self.previous is None
            with collector_paused():
                snapshot = capture.capture(
                    state, self._staging, self.loop, find_frozen=find_frozen, overlap=overlap
                )
            self.weights.follow(state)
            taken.append((pending, snapshot, beside))
            return pending.uuid, pending.metadata["steps_completed"]

        uuids, steps = zip(*run_and_allgather(self._groups.world, CALL, take), strict=True)
        if len(set(steps)) > 1:
            raise errors.CollectiveMismatch(
                f"The ranks called checkpoint.save() with different steps_completed: {list(steps)}. "
                "Save at the same step on every rank; checkpoint.is_due() gives all the same answer."
            )
        pending, snapshot, beside = taken[0]
        return pending._replace(uuid=uuids[0]), snapshot, beside

    def _with_health(self, pending: PendingCheckpoint, snapshot: Snapshot) -> PendingCheckpoint:
        def finish_and_check() -> str | None:
            self.loop.overlap.finish()
            return self.weights.problem(snapshot)

        group = self._groups.background
        problem = run_on_all(group, CALL, finish_and_check)
        findings = group.gather(CALL, with_weights(pending.finding, problem))
        return self._registry.with_findings(pending, findings)

    def _store_snapshot(
        self,
        pending: PendingCheckpoint,
        snapshot: Snapshot,
        beside: Beside,
        outcome: Outcome,
    ) -> None:
        """Store the copy in the background. A tensor that several ranks have is stored only once."""
        group = self._groups.background
        writer = Writer(snapshot, group.rank, self.previous)
        offer = run_on_all(group, CALL, writer.offer)
        offers = group.gather(CALL, offer) or []
        is_first, in_folder = self.previous is None, self._store.local_root is not None
        plan = group.run_on_chief(
            CALL, lambda: file_plan.plan(offers, is_first=is_first, in_folder=in_folder)
        )
        size = run_on_all(group, CALL, lambda: writer.accept(plan))
        size += sum(len(content) for (content,) in beside.values())
        newest_format = max((offer.format for offer in offers), default=0)

        def write(
            store: ObjectStore, step: Step, original: transfer.Original | None
        ) -> tuple[list[FileEntry], list[FileEntry]]:
            """Return all ranks' files, and this rank's."""
            own: list[FileEntry] = []

            def keep(entries: list[FileEntry]) -> list[FileEntry]:
                own.extend(entries)
                return entries

            def write_own() -> list[FileEntry]:
                entries = writer.write(store, pending.uuid, original)
                return [*entries, *transfer.upload(store, pending.uuid, beside)] if beside else entries

            files = step(lambda: keep(write_own()))
            by_path = {entry.path: entry for entry in files}
            index = file_format.Index(pending.metadata["steps_completed"], group.size, by_path, newest_format)
            files += step(lambda: keep(_write_index(store, pending.uuid, index)) if group.rank == 0 else [])
            self.previous = Previous(writer.records, by_path)
            return files, own

        if self._store.outages and self._queue_locally(pending, size, write, outcome):
            self.uploads.keep_pace()
            return
        self.uploads.wait()  # Checkpoints are committed in the order in which they were asked for.
        with Transaction(self._registry, group, CALL, pending) as transaction:
            _, own = write(self._store, transaction.write, transaction.choose_original(self.uploads.original))
            original = transaction.as_original(own)
            transaction.commit()
        self.uploads.note_committed(original, outcome)
        outcome.end()

    def _queue_locally(self, pending: PendingCheckpoint, size: int, write: Write, outcome: Outcome) -> bool:
        """Write the save to the local disks, and queue it. False on all ranks if any disk cannot take it."""
        group, folder = self._groups.background, self._registry.backlog.folder

        def step(work: Callable[[], Sequence[FileEntry]]) -> list[FileEntry]:
            return [entry for entries in run_and_allgather(group, CALL, work) for entry in entries]

        if not self.uploads.has_room(size) or folder is None:
            return False
        try:
            run_on_all(group, CALL, folder.make)
            self.uploads.add(pending, *write(FilesystemStore(folder.path), step, None), outcome)
        except errors.StorageError as error:
            folder.remove(pending.uuid)
            if group.rank == 0 and not self._has_warned_of_disk:
                self._has_warned_of_disk = True
                logger.warning("%s Meanwhile saves go straight to the bucket, and the loop may wait.", error)
            return False
        return True

    def _raise_failure(self) -> None:
        if self._unreported and os.getpid() == self._pid:
            error = self._unreported[0]
            self._unreported.clear()
            raise error

    def _wait_for(self, save: AsyncSave, outcome: Outcome) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A forked process cannot wait for a save. Do that where core.init() was called."
            )
        save.finish()
        self.loop.overlap.release()
        outcome.ended.wait()
        if outcome.error is not None:
            while outcome.error in self._unreported:
                self._unreported.remove(outcome.error)
            raise outcome.error


def _write_index(store: ObjectStore, uuid: str, index: file_format.Index) -> list[FileEntry]:
    return transfer.upload(store, uuid, {file_format.INDEX_FILE: [file_format.dump_index(index)]})


def is_reserved(path: str) -> bool:
    """Whether the state's own files may need this path."""
    top = path.partition("/")[0]
    return top in (file_format.INDEX_FILE, METADATA_FILE, GUARD_FILE) or bool(_STATE_FILE.fullmatch(top))


def _checked_files(files: Mapping[str, bytes]) -> dict[str, list[bytes]]:
    if not isinstance(files, Mapping) or not all(isinstance(path, str) for path in files):
        raise TypeError("files must map paths, as strings, to bytes")
    folders = paths.parents_of(files)
    for path, content in files.items():
        # A bucket would take a file and a folder of one name, and nobody could then download the checkpoint.
        if path.endswith("/") or f"{path}/" in folders:
            raise ValueError(f"files[{path!r}] names a folder. Give the file another name.")
        if not isinstance(content, bytes):
            raise TypeError(f"files[{path!r}] must be bytes, not {type(content).__name__}")
        if is_reserved(check_key(path)):
            raise ValueError(f"A checkpoint needs the name {path!r} for its own files. Choose another.")
    return {path: [content] for path, content in files.items()}


def _with_step(metadata: Mapping[str, Any] | None, steps_completed: Any) -> dict[str, Any]:
    try:
        step = operator.index(steps_completed)
    except TypeError:
        step = None
    if step is None or isinstance(steps_completed, bool):
        raise TypeError(f"steps_completed must be an integer, not {steps_completed!r}")
    if step < 0:
        raise ValueError(f"steps_completed must not be negative, and is {step}")
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    if metadata.get("steps_completed", step) != step:
        raise ValueError(
            f"steps_completed is {step}, but metadata says {metadata['steps_completed']!r}. Remove that."
        )
    return {**metadata, "steps_completed": step}
