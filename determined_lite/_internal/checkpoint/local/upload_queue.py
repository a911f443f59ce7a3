"""The saves that wait on the local disks, and the thread that uploads and commits them in order.

Every rank has a queue of the same saves. The chief says which one is uploaded next and which are replaced,
so all ranks keep or drop the same ones.
"""

import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint.async_save import AsyncSave, Outcome
from determined_lite._internal.checkpoint.local import local_save
from determined_lite._internal.checkpoint.local.local_save import LocalSave
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.backlog_folder import BacklogFolder
from determined_lite._internal.storage.transfer import FileEntry

logger = logging.getLogger(__name__)

CALL = "checkpoint.save()"

# With this many saves in the queue, a bucket that answers is waited for.
_LONG_QUEUE = 3
# A stopping job takes an older save only while it has time for this many uploads.
_UPLOADS_IN_RESERVE = 3


class _Waiting:
    def __init__(self, pending: PendingCheckpoint, own: Sequence[FileEntry], outcome: Outcome) -> None:
        self.pending = pending
        self.uuid = pending.uuid
        self.step = pending.metadata["steps_completed"]
        self.own = own  # this rank's files
        self.outcomes = [outcome]  # A save that it has replaced ends as this one does.


class UploadQueue:
    """The save thread calls `has_room`, `add` and `keep_pace`, which are collectives."""

    def __init__(
        self,
        registry: CheckpointRegistry,
        groups: ProcessGroups,
        on_committed: Callable[[float], None],
    ) -> None:
        self.original: transfer.Original | None = None  # the last checkpoint that was committed or resumed
        self._registry = registry
        self._store = registry.store
        self._groups = groups
        self._on_committed = on_committed
        self._changed = threading.Condition()
        self._queue: list[_Waiting] = []
        self._left: list[_Waiting] = []  # failed or skipped, and kept until a newer save is committed
        self._upload_seconds = 0.0  # of the last upload
        self._uploading: _Waiting | None = None
        self._thread: AsyncSave | None = None
        self._is_draining = False
        self._added = 0
        registry.backlog.saves = lambda: [sum(it.size for it in save.own) for save in list(self._queue)]

    @property
    def _folder(self) -> BacklogFolder:
        assert self._registry.backlog.folder is not None
        return self._registry.backlog.folder

    def has_room(self, size: int) -> bool:
        """Whether every machine can take the save, of which this rank writes `size` bytes."""
        group, machine = self._groups.background, self._groups.machine
        with self._changed:
            taken = sum(entry.size for save in (*self._queue, *self._left) for entry in save.own)
        here = [it for it in group.allgather(CALL, (machine, size, taken)) if it[0] == machine]
        folder = self._registry.backlog.folder
        fits = folder is not None and sum(it[1] for it in here) < folder.room(sum(it[2] for it in here))
        return not group.maximum(CALL, not fits)

    def add(
        self, pending: PendingCheckpoint, files: list[FileEntry], own: Sequence[FileEntry], outcome: Outcome
    ) -> None:
        """Queue a save whose files are on disk. After a `StorageError`, no rank has queued it."""
        group, save = self._groups.background, _Waiting(pending, own, outcome)
        self._added += 1
        group.run_on_chief(CALL, lambda: self._describe(pending, files))
        # The chief is last, so every rank has the save by the time that the chief starts on it.
        try:
            if group.rank != 0:
                self._append(save)
            is_away = bool(group.maximum(CALL, self._is_away()))
            if group.rank == 0:
                self._append(save)
            self._drop(group.run_on_chief(CALL, lambda: self._replace(is_away)))
        finally:
            self._start()

    def keep_pace(self) -> None:
        """Wait for one upload if the bucket is merely slow, or the run would fall ever further behind."""
        group, length = self._groups.background, max(len(self._queue), _LONG_QUEUE)

        def is_long() -> bool:
            with self._changed:
                return group.rank == 0 and not self._changed.wait_for(lambda: len(self._queue) < length, 0.1)

        # The bucket may be away for only one machine.
        while group.maximum(CALL, is_long()) and not group.maximum(CALL, self._is_away()):
            pass

    def wait(self) -> None:
        """Wait until every save has been committed or has failed."""
        if self._thread is not None:
            self._thread.finish()

    def note_committed(self, original: transfer.Original | None, outcome: Outcome) -> None:
        """Older local saves, this attempt's or an earlier one's, are of no use after a commit."""
        self.original = original
        with self._changed:
            left, self._left = self._left, []
        for save in left:
            self._folder.remove(save.uuid)
        self._registry.backlog.remove_earlier()
        # A time that includes an outage would make a job with a deadline stop far too early.
        if outcome.began > self._registry.backlog.last_outage:
            self._on_committed(time.monotonic() - outcome.began)

    def _is_away(self) -> bool:
        return self._store.outages is not None and self._store.outages.is_away

    def _describe(self, pending: PendingCheckpoint, files: list[FileEntry]) -> None:
        # These are read before the log, so a save that is committed meanwhile is not missed.
        with self._changed:
            waiting = [save.uuid for save in (*self._left, *self._queue)]
        follows = self._registry.prepare_local(pending, waiting)
        local_save.write_description(self._folder, LocalSave(pending, self._added, follows, files))

    def _append(self, save: _Waiting) -> None:
        with self._changed:
            self._queue.append(save)

    def _start(self) -> None:
        with self._changed:
            was_draining, self._is_draining = self._is_draining, True
        if not was_draining:
            self.wait()
            self._thread = AsyncSave(self._drain, "upload")
            self._thread.start()

    def _replace(self, is_away: bool) -> list[str]:
        """On the chief, take the saves that retention would delete out of the queue."""
        with self._changed:
            unwanted = self._registry.unwanted([save.pending for save in self._queue])
            older = [save for save in self._queue[:-1] if save is not self._uploading]
            replaced = [save.uuid for save in older if is_away and save.uuid in unwanted]
            self._take_out(replaced)
        return replaced

    def _take_out(self, uuids: Sequence[str]) -> None:
        with self._changed:
            for save in [save for save in self._queue if save.uuid in uuids]:
                index = self._queue.index(save)
                self._queue[index + 1].outcomes += self._queue.pop(index).outcomes

    def _drop(self, uuids: Sequence[str]) -> None:
        self._take_out(uuids)
        for uuid in uuids:
            self._folder.remove(uuid)

    def _drain(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._is_draining = False
                    return
            failure = None
            try:
                self._upload(self._next())
            except BaseException as error:
                failure = error
            self._finish(failure)

    def _next(self) -> _Waiting:
        uuid = self._groups.uploads.run_on_chief(CALL, self._choose)
        with self._changed:
            self._skip_to(uuid)
            return self._queue[0]

    def _choose(self) -> str:
        """The oldest save, unless the job's end is so near that the newest healthy one must go first."""
        assert self._store.outages
        with self._changed:
            chosen = self._queue[0]
            if self._store.outages.seconds_left < _UPLOADS_IN_RESERVE * self._upload_seconds:
                healthy = [it for it in self._queue if not it.pending.finding["health"].get("unhealthy")]
                chosen = (healthy or self._queue)[-1]
            self._uploading, skipped = chosen, self._skip_to(chosen.uuid)
        if skipped:
            logger.warning(
                "The job is about to end, so the save of step %s is stored in place of those of step %s.",
                chosen.step,
                ", ".join(str(save.step) for save in skipped),
            )
        return chosen.uuid

    def _skip_to(self, uuid: str) -> list[_Waiting]:
        """Take out the saves before this one. The chief has skipped them, or has just replaced them."""
        skipped = self._queue[: [save.uuid for save in self._queue].index(uuid)]
        self._take_out([save.uuid for save in skipped])
        self._left += skipped
        return skipped

    def _upload(self, save: _Waiting) -> None:
        group, store, uuid = self._groups.uploads, self._store, save.uuid
        files = {entry: self._folder.path / uuid / entry.path for entry in save.own}
        began = time.monotonic()
        with Transaction(self._registry, group, CALL, save.pending) as transaction:
            transaction.write(functools.partial(local_save.upload, store, uuid, files, self.original))
            original = transaction.as_original(save.own)
            transaction.commit()
        self._upload_seconds = time.monotonic() - max(began, self._registry.backlog.last_outage)
        self.note_committed(original, save.outcomes[0])

    def _finish(self, error: BaseException | None) -> None:
        is_kept = error is not None and not isinstance(error, errors.Superseded)
        with self._changed:
            save, self._uploading = self._queue.pop(0), None
            if is_kept:
                self._left.append(save)
            self._changed.notify_all()
        if is_kept and isinstance(error, errors.StorageError):
            error = type(error)(
                f"{str(error).rstrip('.')}. The save is kept in {self._folder.path}, and the run's "
                "next start on the same machines uploads it."
            )
        for outcome in save.outcomes:
            outcome.end(error)
        if not is_kept:  # Last, because freeing a large file takes a while.
            self._folder.remove(save.uuid)
