"""A save on the machines' own disks, and the step that uploads it.

Each rank keeps its files in a folder that is named by the save's id. Once all ranks have flushed theirs, the
chief adds a description, which lists every file with its checksum. A save without one is never used.
"""

import contextlib
import pathlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint.registry import PendingCheckpoint
from determined_lite._internal.record.log import codec
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.backlog_folder import BacklogFolder
from determined_lite._internal.storage.store import ObjectStore, check_key, check_name
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.storage.stores.parts import UncachedContent
from determined_lite._internal.storage.transfer import FileEntry

_DESCRIPTION = "save.json"


class LocalSave(NamedTuple):
    pending: PendingCheckpoint
    number: int  # its place among its attempt's saves
    follows: list[str | None]  # It continues the run only while the run's newest checkpoint is one of these.
    files: list[FileEntry]  # of all ranks


def write_description(folder: BacklogFolder, save: LocalSave) -> None:
    document = {**save._asdict(), "pending": save.pending._asdict()}
    FilesystemStore(folder.path).put(f"{save.pending.uuid}/{_DESCRIPTION}", codec.encode(document))


def described_in(folder: BacklogFolder) -> list[LocalSave]:
    """The saves whose description is intact."""
    saves = []
    for path in folder.path.glob(f"*/{_DESCRIPTION}"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            found = codec.decode(path.read_bytes())
            pending = PendingCheckpoint(**found["pending"])
            check_name(pending.uuid, "checkpoint id")
            files = [FileEntry(check_key(name), size, digest) for name, size, digest in found["files"]]
            saves.append(LocalSave(pending, found["number"], found["follows"], files))
    return saves


def upload(
    store: ObjectStore,
    uuid: str,
    files: Mapping[FileEntry, pathlib.Path],
    original: transfer.Original | None = None,
) -> Sequence[FileEntry]:
    """Store local files under `uuid`, and check that they are still what was saved."""
    copied = transfer.copy_unchanged(store, original, uuid, files)
    rest = {entry: files[entry] for entry in files.keys() - set(copied)}
    sent = set(
        transfer.upload(store, uuid, {entry.path: UncachedContent(path) for entry, path in rest.items()})
    )
    if changed := [path for entry, path in rest.items() if entry not in sent]:
        raise errors.CheckpointCorrupt(
            f"{changed[0]} has changed since it was saved, so that save is not committed. Check the disk."
        )
    return list(files)
