"""Loading one checkpoint into a state, on all ranks or on none."""

import contextlib
import logging
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.base import CheckpointRegistry
from determined_lite._internal.ranks.agreement import run_and_allgather
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.state import (
    file_format,
    generators,
    gradients,
    kinds,
    overwrites,
    reader as state_reader,
    restore as state_restore,
    tree,
)
from determined_lite._internal.state.file_format import Index
from determined_lite._internal.state.restore import listed
from determined_lite._internal.state.saved import SavedEntry
from determined_lite._internal.state.writer import Previous
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores.filesystem import FilesystemStore, explained
from determined_lite._internal.storage.transfer import FileEntry

logger = logging.getLogger(__name__)

CALL = "checkpoint.resume()"


class Request(NamedTuple):
    targets: dict[str, Any]
    reshard: list[str] | None
    warm: list[str] | None


class Loading:
    """A checkpoint that has been verified and found to fit, and not applied yet."""

    def __init__(self, reader: state_reader.Reader, group: Group, request: Request, *, own: bool) -> None:
        self._reader, self._group, self._request, self._own = reader, group, request, own
        self._same_world = reader.index.world_size == group.size
        # Where the ranks no longer correspond, everyone gets the chief's values, as DDP does at its start.
        self._rank = group.rank if self._same_world else 0
        self._restores: list[state_restore.Restore] = []
        self._generators: dict[str, Any] | None = None

    @property
    def steps_completed(self) -> int:
        return self._reader.index.steps_completed

    def prepare(self) -> None:
        reader = self._reader
        entries = [(self._request.targets[n], SavedEntry(reader, self._rank, n)) for n in self._names()]
        self._restores = state_restore.prepare(entries, exact=self._own)
        if self._own and self._same_world:
            with file_format.parsing(file_format.rank_file(self._rank), reader.name):
                self._generators = dict(tree.decode(reader.rank(self._rank).generators, lambda *_: None))
                generators.check(self._generators)
        reader.fetch(record for restore in self._restores for record in restore.records())

    def warn_of_overwrites(self, changed_hparams: Mapping[str, tuple[Any, Any]]) -> None:
        if self._group.rank != 0:
            return
        if self._own:
            messages = overwrites.warnings(self._restores, changed_hparams)
        else:
            messages = overwrites.warm_start_warnings(self._restores)
        for message in messages:
            logger.warning("%s", message)

    def apply(self) -> None:
        for restore in self._restores:
            try:
                restore.apply()
            except Exception as error:
                raise errors.StateMismatch(
                    f"Loading {tree.show((restore.saved.name,))} from checkpoint {self._reader.name} failed "
                    f"with {type(error).__name__}: {error}. The state is now partly loaded and cannot be "
                    "saved. The checkpoint is intact: correct the cause and start again."
                ) from error
        if self._own and self._same_world:
            optimizers = (restore for restore in self._restores if kinds.is_optimizer(restore.target))
            gradients.watch((each.saved.name, each.target, each.saved.content) for each in optimizers)
        # Last, because loading an entry may draw random numbers.
        if self._generators is not None:
            generators.restore(self._generators)

    def as_previous(self) -> Previous | None:
        """What the next save may copy files from."""
        if self._generators is None:
            return None
        reader = self._reader
        return Previous(reader.name, reader.rank(self._rank).tensors, reader.index.files, reader.verified)

    def _names(self) -> list[str]:
        targets, reshard, warm = self._request
        checkpoint, saved = self._reader.name, self._reader.rank(self._rank).entries
        chosen = warm if not self._own else None if self._same_world else reshard
        if self._own and not self._same_world and reshard is None:
            raise errors.StateMismatch(
                f"Checkpoint {checkpoint} was saved by {self._reader.index.world_size} rank(s), "
                f"and this job has {self._group.size}. Start as many, or name the entries to carry over: "
                f"resume(state, reshard={list(targets)!r}). The run then does not continue bit for bit."
            )
        names = [name for name in targets if chosen is None or name in chosen]
        if missing := [name for name in names if name not in saved and targets[name] is not None]:
            advice = (
                "To add an entry to a run, put it into the state after resume()."
                if self._own
                else "Name the entries that a warm start loads, as in resume(state, warm=['model'])."
            )
            raise errors.StateMismatch(
                f"Checkpoint {checkpoint} has no {listed(missing)}; it holds "
                f"{listed(saved) or 'nothing'}. {advice}"
            )
        if self._own and self._same_world and (forgotten := saved.keys() - targets.keys()):
            raise errors.StateMismatch(
                f"Checkpoint {checkpoint} also holds {listed(forgotten)}, which the state given to "
                "resume() lacks. Pass the same names as to save(). To drop an entry, pass None for it."
            )
        return [name for name in names if targets[name] is not None]


def prepare(
    stack: contextlib.ExitStack,
    store: ObjectStore,
    registry: CheckpointRegistry,
    group: Group,
    checkpoint: str,
    request: Request,
    *,
    own: bool,
) -> Loading:
    """`checkpoint` is an id or, for a warm start, a local folder. Every rank raises if any does."""
    prefix, folder = checkpoint, None
    if not own and os.sep in checkpoint:
        folder = os.path.realpath(os.path.expanduser(checkpoint))
        store, prefix = FilesystemStore(os.path.dirname(folder)), os.path.basename(folder)
    else:
        stack.enter_context(registry.holding(checkpoint))

    def read_index() -> Index:
        entry = _index_in_manifest(registry, checkpoint) if folder is None else _index_in_folder(folder)
        if entry is not None:
            return state_reader.read_index(store, prefix, entry)
        if own:
            raise errors.CheckpointCorrupt(f"{file_format.INDEX_FILE} of checkpoint {checkpoint} is missing")
        raise errors.StateMismatch(
            f"{checkpoint} has no {file_format.INDEX_FILE}, so checkpoint.save() did not write it and resume() "
            "cannot load it. Read its files with checkpoint.restore_path()."
        )

    reader = state_reader.Reader(store, prefix, group.run_on_chief(CALL, read_index))
    stack.callback(reader.close)
    loading = Loading(reader, group, request, own=own)
    run_and_allgather(group, CALL, loading.prepare)
    return loading


def _index_in_manifest(registry: CheckpointRegistry, uuid: str) -> FileEntry | None:
    return next((file for file in registry.manifest(uuid).files if file.path == file_format.INDEX_FILE), None)


def _index_in_folder(folder: str) -> FileEntry | None:
    path = pathlib.Path(folder, file_format.INDEX_FILE)
    with explained("read", path):
        if not path.parent.exists():
            raise errors.CheckpointNotFound(f"warm_start names {folder}, which does not exist.")
        return FileEntry(path.name, path.stat().st_size, None) if path.exists() else None
