"""Uploading what a killed attempt left on the local disks, before the next one chooses its resume point.

The new attempt commits those saves, through the usual transaction. Any rank may upload any file that its
machine has, so the ranks need not be placed as they were. If the run has been rewound meanwhile, the saves
are set aside as they are committed.
"""

import contextlib
import functools
import logging
import os
import pathlib
from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint import shards
from determined_lite._internal.checkpoint.catalog import Deleted
from determined_lite._internal.checkpoint.local import local_save
from determined_lite._internal.checkpoint.local.local_save import LocalSave
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.record import history, unstored
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.local_backlog import attempt_id
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.manifest import recovered_id
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage import backlog_folder, spool
from determined_lite._internal.storage.backlog_folder import BacklogFolder
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

_CALL = "core.init()"


def recover(registry: CheckpointRegistry, log: RunLog | None, group: Group) -> list[str]:
    """Return the ids of the saves that were committed, oldest first. Only the chief has `log`."""
    found = backlog_folder.find_all(registry.store.temp_dir)
    ids = {id for of_rank in group.allgather(_CALL, [it.attempt_id for it in found]) for id in of_rank}
    if not ids:
        return []
    attempts = group.run_on_chief(_CALL, lambda: _ended_attempts(log, ids))
    registry.backlog.earlier = [folder for folder in found if folder.attempt_id in attempts]
    committed = []
    for id, number in attempts.items():
        folders = [folder for folder in found if folder.attempt_id == id]
        run_on_all(group, _CALL, functools.partial(_send_objects, registry.store, folders))
        own = [save for folder in folders for save in local_save.described_in(folder)]
        saves = {save.number: save for of_rank in group.allgather(_CALL, own) for save in of_rank}
        for _, save in sorted(saves.items()):
            pending = group.run_on_chief(_CALL, functools.partial(_check, registry, log, number, save))
            if pending and _commit(registry, group, pending, save, folders):
                committed.append(pending.uuid)
    if committed:
        registry.backlog.remove_earlier()
    return committed


def _ended_attempts(log: RunLog | None, ids: set[str]) -> dict[str, int]:
    """The numbers of the earlier attempts that have these ids, newest first."""
    assert log is not None
    ended = {}
    for attempt in reversed(log.state.attempts[:-1]):
        holder = Holder.stored(attempt.holder)
        # One that was replaced and still runs here is still using its folders.
        is_running = not attempt.end and holder.is_running_here() and holder.pid != os.getpid()
        if (id := attempt_id(log.store, log.name, attempt)) in ids and not is_running:
            ended[id] = attempt.number
    return ended


def _send_objects(store: ObjectStore, folders: Sequence[BacklogFolder]) -> None:
    """Store the metrics and the output that were waiting."""
    for folder in folders:
        for key, path in spool.left_in(folder).items():
            try:
                data = path.read_bytes()
                if key.endswith(".json"):
                    codec.decode(data)
            except FileNotFoundError:  # Another rank of this machine has sent it.
                continue
            except (OSError, ValueError):  # Later rows would leave a gap in the history.
                logger.warning("%s is damaged, so it is not stored, nor is what follows it.", path)
                break
            unstored.put_if_longer(store, key, data)
            with contextlib.suppress(OSError):
                path.unlink()


def _check(
    registry: CheckpointRegistry, log: RunLog | None, number: int, save: LocalSave
) -> PendingCheckpoint | None:
    """Return what to commit, or None if the run's history has moved on without this save."""
    assert log is not None
    uuid, position = save.pending.uuid, save.pending.position
    with log.lock:
        later = log.state.attempts[number:]
        newest = next(reversed(log.state.checkpoints), None)
    follows = {*save.follows, *(recovered_id(id, it.number) for id in save.follows if id for it in later)}
    if newest not in follows or any(attempt.outcome == "completed" for attempt in later):
        return None
    try:
        registry.reader.catalog.manifest(uuid)
    except Deleted:
        return None
    except (errors.CheckpointNotFound, errors.CheckpointCorrupt):
        pass
    if position and not history.has_row(log.store, log.name, number, position - 1):
        _warn(save, "its metrics are missing")
        return None
    # The earlier attempt, or a clean-up after it, may still remove what is stored under its id.
    return save.pending._replace(uuid=recovered_id(uuid, later[-1].number), made_by=number)


def _commit(
    registry: CheckpointRegistry,
    group: Group,
    pending: PendingCheckpoint,
    save: LocalSave,
    folders: Sequence[BacklogFolder],
) -> bool:
    paths = {
        entry.path: path
        for folder in folders
        for entry in save.files
        if _size(path := folder.path / save.pending.uuid / entry.path) == entry.size
    }
    offers = run_and_allgather(group, _CALL, lambda: shards.Offer(group.rank, list(paths)))
    shares = shards.assign(offers)
    try:
        if sum(map(len, shares)) < len(save.files):
            raise errors.CheckpointCorrupt("some of its files are not on these machines")
        mine = {entry: paths[entry.path] for entry in save.files if entry.path in shares[group.rank]}
        with Transaction(registry, group, _CALL, pending) as transaction:
            transaction.write(lambda: local_save.upload(registry.store, pending.uuid, mine))
            transaction.commit()
    except errors.CheckpointCorrupt as error:
        if group.rank == 0:
            _warn(save, str(error))
        return False
    return True


def _size(path: pathlib.Path) -> int | None:
    try:
        return path.stat().st_size if os.access(path, os.R_OK) else None
    except OSError:
        return None


def _warn(save: LocalSave, cause: str) -> None:
    step = save.pending.metadata["steps_completed"]
    logger.warning("The local save of step %s is not used: %s.", step, cause.rstrip("."))
