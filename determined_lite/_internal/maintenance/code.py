"""Bringing back the stored source of a run or a checkpoint."""

import os
import pathlib
import tempfile

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record.forks import Fork
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.source.stored import Source, read_source_of
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores.filesystem import FilesystemStore


def find_code(store: ObjectStore, typed: str) -> tuple[str, int, Source]:
    """The run and the attempt that made a checkpoint, with their source. A run means its last attempt."""
    log, attempt = attempt_of(store, typed)
    if (source := read_source_of(log.store, log.name, attempt)) is None:
        raise errors.Error(
            f"Attempt {attempt} of run {log.name!r} stored no source. It had no script, ended at once, or "
            f"used an earlier release. `det-lite show {log.name}` has its git commit, if there was one."
        )
    return log.name, attempt, source


def write_code(source: Source, folder: pathlib.Path, *, overwrite: bool) -> None:
    paths = (folder / path for path in source.files)
    if not overwrite and (taken := next(filter(os.path.lexists, paths), None)):
        raise errors.Error(f"{taken} exists. Choose another folder, or give --overwrite.")
    # A download replaces each file whole, and follows no link out of the folder.
    with tempfile.TemporaryDirectory() as temporary:
        staged = FilesystemStore(pathlib.Path(temporary))
        entries = transfer.upload(staged, "code", {path: [data] for path, data in source.files.items()})
        transfer.download(staged, "code", entries, folder)
    for path in source.files.keys() & source.executable:
        mode = (folder / path).stat().st_mode
        (folder / path).chmod(mode | (mode & 0o444) >> 2)


def attempt_of(store: ObjectStore, typed: str) -> tuple[RunLog, int]:
    """A run's last attempt, or the attempt that made a checkpoint."""
    try:
        _, log = names.find_run(store, typed)
        return log, len(log.state.attempts)
    except errors.RunNotFound as no_run:
        try:
            store, manifest = names.locate(Catalog(store), typed, prefer="state", whole=False)
        except errors.CheckpointNotFound:
            if names.is_label(typed):
                raise
            raise no_run from None
    if manifest.run is None:
        raise errors.Error(f"Checkpoint {manifest.uuid} belongs to no run, so it has no stored source.")
    log = Catalog(store).log(manifest.run)
    if (commit := log.state.checkpoints.get(manifest.uuid)) is None:
        raise errors.CheckpointNotFound(f"Checkpoint {manifest.uuid} has just been deleted.")
    return _origin(log, commit.uuid, commit.attempt)


def _origin(log: RunLog, uuid: str, attempt: int) -> tuple[RunLog, int]:
    """A fork begins with copies, which its parent's code made."""
    fork = Fork.of(log.state)
    originals = {copy: original for original, copy in ((fork and fork.copies) or {}).items()}
    if fork is None or uuid not in originals:
        return log, attempt
    original = originals[uuid]
    for store in (log.store, names.split_url(log.store, names.url(fork.storage, fork.run))[0]):
        parent = Catalog(store).log(fork.run)
        if (number := _committed_by(parent, original)) is not None:
            return _origin(parent, original, number)
    raise errors.RunNotFound(
        f"Run {fork.run!r} made this checkpoint, and has been removed from {fork.storage} with its source."
    )


def _committed_by(log: RunLog, uuid: str) -> int | None:
    if commit := log.state.checkpoints.get(uuid):
        return commit.attempt
    for number in reversed(
        range(log.length)
    ):  # The state forgets deleted checkpoints, and the entries do not.
        entry = codec.read(log.store, log.files.entry(number)) or {}
        if entry.get("type") == "remove":
            break
        if entry.get("type") == "commit" and entry["uuid"] == uuid:
            return int(entry["attempt"])
    return None
