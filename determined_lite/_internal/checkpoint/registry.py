"""The part of keeping checkpoints that needs only the store, whoever holds the list of them."""

import collections
import contextlib
import functools
import json
import logging
import os
import pathlib
import time
import uuid as uuid_module
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from determined_lite import errors
from determined_lite._internal.backends.base import CheckpointRegistry, PendingCheckpoint, ResumePoints
from determined_lite._internal.checkpoint import delete
from determined_lite._internal.checkpoint.catalog import Catalog, Deleted, Located
from determined_lite._internal.checkpoint.read import VerifiedReader
from determined_lite._internal.checkpoint.warm_start import locate_path
from determined_lite._internal.record.manifest import Kind, Manifest, write_manifest
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.util import values
from determined_lite.constants import METADATA_FILE

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long one machine may not see what another has written to a shared filesystem.
SHARED_FOLDER_LAG = 60.0


def reader_for(store: ObjectStore, machine: int) -> VerifiedReader:
    """Another machine may see the chief's writes to a shared folder late."""
    return VerifiedReader(SHARED_FOLDER_LAG if machine != 0 and store.local_root is not None else 0)


def patiently(work: Callable[[], T], seconds: float) -> T:
    """Try `work` again for a while if a checkpoint seems absent or incomplete."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return work()
        except (errors.CheckpointNotFound, errors.CheckpointCorrupt):
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.25)


class StoreRegistry:
    """A `CheckpointRegistry` with no list of its own: what the ranks other than the chief use, and the others' base."""

    def __init__(self, catalog: Catalog, run: str | None, warm_start: str | None, *, lag: float = 0) -> None:
        """`lag` is how long to wait for other ranks' files to appear in a shared folder."""
        self._catalog = catalog
        self._store = catalog.store
        self._run = run
        self._warm_start = warm_start
        self._lag = lag
        self._held: collections.Counter[str] = collections.Counter()
        self._warned_of_own_metadata = False

    def draft(self, kind: Kind, metadata: object) -> PendingCheckpoint:
        return PendingCheckpoint(str(uuid_module.uuid4()), kind, checked_metadata(metadata), 0)

    def begin(self, draft: PendingCheckpoint) -> None:
        write_manifest(self._store, Manifest(draft.uuid, self._run, draft.kind, {}, [], "writing"))

    def commit(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> None:
        self._seal(draft, files)

    def _seal(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> Manifest:
        """Add `metadata.json` and the manifest to a draft's files."""
        patiently(lambda: self._check_present(draft.uuid, files), self._lag)
        text = {METADATA_FILE: [json.dumps(draft.metadata, indent=2).encode()]}
        own = next((entry for entry in files if entry.path.partition("/")[0] == METADATA_FILE), None)
        if own is None:
            files = [*files, *transfer.upload(self._store, draft.uuid, text)]
        elif not self._warned_of_own_metadata and own != transfer.describe(own.path, text[METADATA_FILE]):
            self._warned_of_own_metadata = True
            logger.warning(
                "Checkpoint %s has a %s of its own, which is stored unchanged. "
                "get_metadata() still returns the metadata that you passed.",
                draft.uuid,
                METADATA_FILE,
            )
        manifest = Manifest(draft.uuid, self._run, draft.kind, draft.metadata, sorted(files))
        write_manifest(self._store, manifest)
        return manifest

    def _check_present(self, uuid: str, files: Sequence[FileEntry]) -> None:
        if self._store.local_root is None:
            return
        sizes = {entry.path: entry.size for entry in transfer.list_files(self._store, uuid)}
        for entry in files:
            if not entry.path.endswith("/") and sizes.get(entry.path) != entry.size:
                raise errors.CheckpointCorrupt(
                    f"{entry.path} in {self._store.url}/{uuid} is missing or still changing, so nothing was "
                    "committed. Close files before the block ends, and use a folder that all machines share."
                )

    def abandon(self, draft: PendingCheckpoint) -> None:
        with contextlib.suppress(errors.StorageError):
            delete.remove_draft(self._store, draft.uuid)

    def resume_points(self, kind: Kind) -> ResumePoints:
        return ResumePoints([], self._warm_start)

    def note_restored(self, uuid: str, *, resumed: bool = False) -> None:
        """Nothing depends on it where there is no list."""

    def note_damaged(self, uuid: str, error: Exception) -> None:
        logger.warning("CHECKPOINT %s IS DAMAGED, and the one before it is tried instead: %s", uuid, error)

    def note_blocked(self, seconds: float) -> None:
        """Only the record keeps count."""

    @contextlib.contextmanager
    def holding(self, uuid: str) -> Iterator[None]:
        self._held[uuid] += 1
        try:
            yield
        finally:
            self._held[uuid] -= 1
            if not self._held[uuid]:
                del self._held[uuid]

    def manifest(self, uuid: str) -> Manifest:
        return self._catalog.manifest(uuid)

    def locate(self, storage_id: str) -> Located:
        if storage_id == self._warm_start and os.path.isabs(storage_id):
            return locate_path(pathlib.Path(storage_id))
        return Located(self._store, self.manifest(storage_id))

    def metadata(self, storage_id: str) -> dict[str, Any]:
        return self.locate(storage_id).manifest.metadata

    def delete(self, uuid: str) -> None:
        self._catalog.delete(uuid)


def checked_metadata(metadata: object) -> dict[str, Any]:
    checked = values.plain_dict({} if metadata is None else metadata, "metadata")
    if checked.get("steps_completed") is not None:
        checked["steps_completed"] = values.step_count(checked["steps_completed"])
    return checked


def newest_whole(
    registry: CheckpointRegistry, reader: VerifiedReader, candidates: Sequence[str]
) -> str | None:
    """The first of the candidates that is undamaged. If all are damaged, that is an error."""

    def check(uuid: str) -> None:
        # If this is asked late, retention may have taken it since the attempt began.
        with contextlib.suppress(Deleted), registry.holding(uuid):
            reader.check(registry.locate(uuid))

    problems = []
    for uuid in candidates:
        try:
            patiently(functools.partial(check, uuid), reader.lag)
            return uuid
        except (errors.CheckpointCorrupt, errors.CheckpointNotFound) as error:
            registry.note_damaged(uuid, error)
            problems.append(error)
    if problems:
        raise errors.CheckpointCorrupt(
            f"Every checkpoint of this run is damaged ({len(problems)} tried), and it will not silently "
            "start over. Restore the files from a backup, or use a new run name. "
            f"The newest: {problems[0]}"
        )
    return None
