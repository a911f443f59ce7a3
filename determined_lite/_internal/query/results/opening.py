"""Reading a `save()` from outside its run, in one process and with only read access."""

import contextlib
import os
import pathlib
from collections.abc import Callable
from typing import TypeVar

from determined_lite import errors
from determined_lite._internal.checkpoint import names, warm_start
from determined_lite._internal.checkpoint.catalog import Catalog, Located
from determined_lite._internal.checkpoint.read import StateFiles
from determined_lite._internal.state import file_format
from determined_lite._internal.state.handlers.restore import listed
from determined_lite._internal.state.reader import Reader
from determined_lite._internal.state.saved import SavedEntry
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.spelling import did_you_mean

T = TypeVar("T")

_TRIES = 5


def read_save(
    store: ObjectStore, typed: str, read: Callable[[Located, Reader], T], *, whole: bool = True
) -> T:
    """Call `read` for a checkpoint's name or folder.

    Retention may delete a checkpoint meanwhile. A name such as `RUN@latest` then means another, so it is
    looked up again.
    """
    for _ in range(_TRIES):
        with contextlib.suppress(_DeletedMeanwhile):
            return _read(_locate(store, typed, whole), read)
    raise errors.CheckpointNotFound(f"{typed} is deleted faster than it can be read. Pin a checkpoint first.")


def saved_entry(reader: Reader, name: str) -> SavedEntry:
    """What the first rank that has this entry saved."""
    known: set[str] = set()
    for rank in range(reader.index.world_size):
        if name in reader.rank(rank).entries:
            return SavedEntry(reader, rank, name)
        known.update(reader.rank(rank).entries)
    hint = did_you_mean(name, sorted(known)) or f"It holds {listed(known) or 'nothing'}."
    raise errors.StateMismatch(f"Checkpoint {reader.name} has no entry {name!r}. {hint}")


class _DeletedMeanwhile(Exception):
    pass


def _locate(store: ObjectStore, typed: str, whole: bool) -> Located:
    if names.is_url(typed):
        return names.locate(Catalog(store), typed, prefer="state", whole=whole)
    path = pathlib.Path(os.path.expanduser(typed))
    if (os.sep in typed and path.is_dir()) or os.path.isfile(path / file_format.INDEX_FILE):
        return warm_start.locate_path(path)
    if os.sep in typed:
        raise errors.CheckpointNotFound(f"There is no folder {typed}. Give a folder, an id or RUN@STEP.")
    return names.locate(Catalog(store), typed, prefer="state", whole=whole)


def _read(checkpoint: Located, read: Callable[[Located, Reader], T]) -> T:
    store, manifest = checkpoint
    entry = next((it for it in manifest.files if it.path == file_format.INDEX_FILE), None)
    if entry is None:
        raise errors.StateMismatch(
            f"Checkpoint {manifest.uuid} has no {file_format.INDEX_FILE}, so it holds a script's or a "
            "trainer's own files. Get those with `det-lite checkpoints download`."
        )
    try:
        with contextlib.closing(StateFiles(store, manifest.uuid, alone=True)) as files:
            index = file_format.parse_index(files.read(entry), files.name)
            with contextlib.closing(Reader(files, index)) as reader:
                return read(checkpoint, reader)
    except (errors.CheckpointCorrupt, errors.StorageError):
        if manifest.run and manifest.uuid not in Catalog(store).log(manifest.run).state.checkpoints:
            raise _DeletedMeanwhile from None
        raise
