"""The commit of a checkpoint. Every way of storing one goes through these steps.

1. Begin: the chief logs the intent, and writes a manifest that marks the folder as unfinished.
2. Write: each rank stores its files durably.
3. Manifest: the chief adds `metadata.json`, and lists every file with its checksum.
4. Commit: the chief registers the checkpoint. Only now does it exist.

A failure before step 4 aborts the transaction. A kill leaves the intent, by which the next attempt finds
the files and removes them.
"""

import json
import logging
import os
from collections.abc import Callable, Sequence
from types import TracebackType

from determined_lite import errors
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.ranks.agreement import run_and_allgather
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.manifest import Manifest, write_manifest
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.storage.visibility import wait_until_visible
from determined_lite.constants import GUARD_FILE, METADATA_FILE

logger = logging.getLogger(__name__)


class Transaction:
    """All ranks of `group` enter it, call `write` and `commit`, and then succeed or fail together."""

    def __init__(
        self, registry: CheckpointRegistry, group: Group, call: str, pending: PendingCheckpoint
    ) -> None:
        self.pending = pending
        self.files: list[FileEntry] = []
        self._registry = registry
        self._store = registry.store
        self._group = group
        self._call = call
        self._pid = os.getpid()
        self._keeps_files = False

    def __enter__(self) -> "Transaction":
        try:
            self._group.run_on_chief(self._call, self._begin)
        except BaseException as error:
            self._abort(error)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self._abort(error)

    def write(self, store_files: Callable[[], Sequence[FileEntry]]) -> list[FileEntry]:
        """Run a step that stores files durably under the checkpoint's id. Return all ranks' new files."""
        by_rank = run_and_allgather(self._group, self._call, store_files)
        written = [entry for entries in by_rank for entry in entries]
        self.files += written
        return written

    def choose_original(self, last: transfer.Original | None) -> transfer.Original | None:
        """Return the source of unchanged files. A folder skips the `last` save, so it holds two copies."""
        if self._store.server_side_copy:
            return last
        saves = self._group.run_on_chief(self._call, self._registry.two_newest_saves)
        return transfer.Original(saves[1], {}, {}, apart_from=saves[0]) if len(saves) == 2 else None

    def as_original(self, own: Sequence[FileEntry]) -> transfer.Original | None:
        """Describe the written files so that the next save can copy them. `own` are this rank's."""
        if not self._store.server_side_copy:
            return None
        uuid = self.pending.uuid
        by_rank = self._group.allgather(self._call, transfer.versions_of(self._store, uuid, own))
        versions = {key: version for of_rank in by_rank for key, version in of_rank.items()}
        return transfer.Original(uuid, {entry.path: entry for entry in self.files}, versions)

    def commit(self) -> None:
        self._group.run_on_chief(self._call, self._commit)

    def keep_files(self) -> None:
        """Leave the files in place after a failure.

        The next attempt finds them by the intent and removes them.
        """
        self._keeps_files = True

    def _begin(self) -> None:
        uuid, kind, *_ = self.pending
        self._registry.note_intent(self.pending)
        write_manifest(self._store, Manifest(uuid, self._registry.run, kind, {}, [], "writing"))

    def _commit(self) -> None:
        # After a storage error the commit may have been stored, with only its reply lost.
        self.keep_files()
        try:
            self._registry.register(self.pending, self._write_manifest())
        # After these errors the commit was certainly not stored.
        except (errors.Superseded, errors.CheckpointCorrupt):
            self._registry.abandon(self.pending)
            self._registry.check_live()  # If a newer attempt removed our files, raise Superseded instead.
            raise
        for listener in self._registry.commit_listeners:
            listener(self.pending.uuid, self.pending.metadata)

    def _abort(self, error: BaseException) -> None:
        # After these errors the ranks are not synchronised, so some may still be writing.
        is_sudden = isinstance(error, errors.RankFailed | errors.CollectiveMismatch) or not isinstance(
            error, Exception
        )
        if self._keeps_files or (is_sudden and self._group.size > 1):
            return
        if self._group.rank == 0 and os.getpid() == self._pid:
            self._registry.abandon(self.pending)

    def _write_manifest(self) -> Manifest:
        uuid, kind, metadata, *_ = self.pending
        if lag := self._store.visibility_lag:
            wait_until_visible(
                self._check_present, lag if self._group.size > 1 else 0, errors.CheckpointCorrupt
            )
        manifest = Manifest(
            uuid,
            self._registry.run,
            kind,
            metadata,
            sorted([*self._with_guard_history(), *self._add_metadata()]),
        )
        write_manifest(self._store, manifest)
        return manifest

    def _check_present(self) -> None:
        """Check that the chief sees every rank's files, in case the machines do not share the folder."""
        uuid = self.pending.uuid
        sizes = {entry.path: entry.size for entry in transfer.list_files(self._store, uuid)}
        for entry in self.files:
            if not entry.path.endswith("/") and sizes.get(entry.path) != entry.size:
                raise errors.CheckpointCorrupt(
                    f"{entry.path} in {self._store.url}/{uuid} is missing or still changing, so nothing was "
                    "committed. Close files before the block ends, and use a folder that all machines share."
                )

    def _with_guard_history(self) -> list[FileEntry]:
        if (history := self.pending.finding.get("history")) is None:
            return self.files
        added = transfer.upload(self._store, self.pending.uuid, {GUARD_FILE: [codec.encode(history)]})
        # A script that copies a restored folder into its next checkpoint brings the old file along.
        return [*(entry for entry in self.files if entry.path != GUARD_FILE), *added]

    def _add_metadata(self) -> list[FileEntry]:
        text = [json.dumps(self.pending.metadata, indent=2).encode()]
        own = next((entry for entry in self.files if entry.path.partition("/")[0] == METADATA_FILE), None)
        if own is None:
            return transfer.upload(self._store, self.pending.uuid, {METADATA_FILE: text})
        if not self._registry.warned_of_metadata_file and own != transfer.describe(own.path, text):
            self._registry.warned_of_metadata_file = True
            logger.warning(
                "Checkpoint %s has a %s of its own, which is stored unchanged. "
                "get_metadata() still returns the metadata that you passed.",
                self.pending.uuid,
                METADATA_FILE,
            )
        return []
