"""Copying a run to another storage. The source is only read.

Checkpoints and files go first, and the log appears last, so the destination never has half a run.
"""

import contextlib
import logging

from determined_lite import errors
from determined_lite._internal.checkpoint import delete
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record import layout, trackers
from determined_lite._internal.record.log.append_log import REPAIR
from determined_lite._internal.record.log.copying import LogCopy, Stored, current_entries
from determined_lite._internal.record.log.files import COPIES, ENTRIES, LogFiles
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.manifest import Manifest, read_manifest, write_manifest
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer.mirroring import copy_files, copy_objects

logger = logging.getLogger(__name__)

_FREED_BY = "removed"
# How often to start over because a live run's retention has deleted a checkpoint that was still to be copied.
_ROUNDS = 5


class Copier:
    """Copies between two storages, and counts what it has done."""

    def __init__(self, source: ObjectStore, target: ObjectStore, command: str) -> None:
        """`command` repeats this copy."""
        roots = [store.local_root.resolve() if store.local_root else store.url for store in (source, target)]
        if roots[0] == roots[1] and source.config.get("endpoint_url") == target.config.get("endpoint_url"):
            raise ValueError(f"The source and the destination are both {source.url}. Name another storage.")
        self.source, self.target, self.command = source, target, command
        self.sent = 0  # in bytes
        self.checkpoints = 0
        self.damage: list[str] = []
        self._copied: set[str] = set()

    def check_run(self, name: str) -> None:
        """Raise if the run cannot be read, or its name is in use at the destination."""
        _destination(self.target, name).missing(self._read(name)[0])

    def copy_run(self, name: str) -> None:
        copy = _destination(self.target, name)
        for _ in range(_ROUNDS):
            entries, state = self._read(name)
            if copy.is_new:  # An earlier copy stays usable while new checkpoints arrive.
                copy.reserve(entries, command=self.command, trial=state.about.get("trial"))
            if all(self._copy_own(name, uuid) for uuid in reversed(state.checkpoints)):
                break
        else:
            raise errors.RunInUse(
                f"Run {name!r} deletes checkpoints faster than they are copied. Stop it, and copy again."
            )
        try:
            copy.reserve(entries, command=self.command, trial=state.about.get("trial"))
        except errors.RunInUse:  # The earlier copy has just been continued, so its log will never name these.
            unnamed = self._copied - RunLog(self.target, name).state.checkpoints.keys()
            _remove_checkpoints(self.target, name, sorted(unnamed))
            raise
        copy.write(entries)
        self.copy_record(layout.run(name), attempts=len(state.attempts))
        self._copy_folder(lookup.tensorboard_folder(name, state.about))
        self._copy_trackers(state)
        if copy.reservation and (prefix := layout.command_prefix(name)):
            last = copy.length + len(copy.missing(entries)) - 1
            self.target.put(f"{layout.index(prefix)}/{name}.{last}", b"")  # This outdates the run's summary.
        copy.publish(entries)
        (log := RunLog(self.target, name)).check_complete()
        log.leave()
        # An earlier copy, or an earlier round, may have brought checkpoints that the run has since deleted.
        gone = _committed(entries) - state.checkpoints.keys()
        stored = (
            {file.removesuffix(".json") for file in self.target.list_names(layout.MANIFESTS)} if gone else ()
        )
        _remove_checkpoints(self.target, name, sorted(gone.intersection(stored)))
        self.checkpoints += len(state.checkpoints)

    def copy_record(self, prefix: str, attempts: int = 0) -> None:
        """Copy all that lies beside a log, except what belongs to later attempts than `attempts`."""

        def is_wanted(key: str) -> bool:
            first, second, *_ = f"{key.removeprefix(prefix)}/".split("/")[1:]
            is_later = first == "attempts" and second.isdecimal() and int(second) > attempts
            return first not in (ENTRIES, COPIES) and key != snapshot and not is_later

        snapshot = LogFiles(self.source, prefix).snapshot
        sizes = {key: size for key, size in self.source.list(prefix) if is_wanted(key)}
        self.sent += copy_objects(self.source, self.target, prefix, sizes)

    def copy_warm_start(self, uuid: str) -> None:
        """Copy a checkpoint without its run, unless the destination has it."""
        with contextlib.suppress(errors.CheckpointNotFound):
            if (there := _manifest(self.target, uuid)) is None or there.stage != "written":
                self._copy_checkpoint(Catalog(self.source).manifest(uuid)._replace(run=None))

    def _read(self, name: str) -> tuple[list[Stored], RunState]:
        RunLog(self.source, name).check_complete()
        _, entries = current_entries(LogFiles(self.source, layout.run(name)), _FREED_BY)
        if not (state := _replay(entries)).attempts:
            raise errors.RunNotFound(f"Run {name!r} has been removed from {self.source.url}.")
        return entries, state

    def _copy_own(self, run: str, uuid: str) -> bool:
        """Return False if the run has deleted the checkpoint meanwhile."""
        if uuid in self._copied:
            return True
        try:
            if (manifest := _manifest(self.source, uuid)) is None or manifest.stage != "written":
                raise errors.CheckpointCorrupt(f"The manifest of checkpoint {uuid} is missing or damaged")
            self._copy_checkpoint(manifest)
        except (errors.CheckpointCorrupt, errors.StorageError) as error:
            if uuid not in RunLog(self.source, run).state.checkpoints:
                return False
            if isinstance(error, errors.StorageError):
                raise
            self._copy_damaged(uuid, error)
        return True

    def _copy_checkpoint(self, manifest: Manifest) -> None:
        there = _manifest(self.target, manifest.uuid)
        if there is None or there.stage == "deleted":
            write_manifest(self.target, manifest._replace(stage="writing"))
        self.sent += copy_files(self.source, self.target, manifest.uuid, manifest.files)
        write_manifest(self.target, manifest)
        if there and manifest.partial:
            trimmed = set(there.files) - set(manifest.files)
            self.target.delete_many([f"{manifest.uuid}/{it.path}" for it in trimmed if it.digest])
        self._copied.add(manifest.uuid)

    def _copy_damaged(self, uuid: str, error: Exception) -> None:
        """The rest of the run must not be held up. An intact earlier copy of the checkpoint stays."""
        if (there := _manifest(self.target, uuid)) and there.stage == "written":
            with contextlib.suppress(errors.CheckpointCorrupt):
                transfer.verify(self.target, uuid, there.files)
                logger.warning("%s in %s. The earlier copy of it is kept.", error, self.source.url)
                return
        self._copy_folder(uuid)
        with contextlib.suppress(errors.ObjectNotFound):
            self.target.put(layout.manifest(uuid), self.source.get(layout.manifest(uuid)))
        if str(error) not in self.damage:
            self.damage.append(str(error))

    def _copy_folder(self, prefix: str) -> None:
        if sizes := dict(self.source.list(prefix)):
            self.sent += copy_objects(self.source, self.target, prefix, sizes)

    def _copy_trackers(self, state: RunState) -> None:
        for tracker, known in state.about.get("trackers", {}).items():
            if tracker in trackers.TITLES and known.get("id"):
                place = trackers.place(tracker, known["id"])
                self._copy_folder(place)
                with contextlib.suppress(errors.ObjectNotFound):
                    self.target.create(f"{place}.json", self.source.get(f"{place}.json"))


def cancel_run(target: ObjectStore, name: str) -> bool:
    """Remove an unfinished copy, and return whether there was one. An earlier, whole copy stays."""
    copy = _destination(target, name)
    if not copy.reservation:
        return False
    kept = _replay(current_entries(copy.files, _FREED_BY)[1][:-1])
    uuids = (file.removesuffix(".json") for file in target.list_names(layout.MANIFESTS))
    _remove_checkpoints(
        target, name, [it for it in uuids if lookup.is_name(it) and it not in kept.checkpoints]
    )
    for number in copy.files.numbers("attempts"):
        if number > len(kept.attempts):
            target.delete_tree(layout.attempt(name, number))
    if copy.is_new:
        target.delete_tree(lookup.tensorboard_folder(name, {"trial": copy.reservation.get("trial")}))
        clear_record(copy)
    copy.cancel()
    if not copy.length:
        target.delete_tree(copy.files.prefix)
    return True


def clear_record(copy: LogCopy) -> None:
    """Delete all that lies beside a log."""
    store, prefix = copy.files.store, copy.files.prefix
    beside = set(store.list_names(prefix)) - {ENTRIES, COPIES}
    store.delete_many(
        [key for key, _ in store.list(prefix) if key[len(prefix) + 1 :].split("/")[0] in beside]
    )


def _destination(target: ObjectStore, name: str) -> LogCopy:
    return LogCopy(target, layout.run(name), _FREED_BY, f"Run {name!r}")


def _manifest(store: ObjectStore, uuid: str) -> Manifest | None:
    try:
        return read_manifest(store, uuid)
    except errors.RecordCorrupt:
        return None


def _replay(entries: list[Stored]) -> RunState:
    state = RunState()
    for _, entry in entries:
        if entry["type"] == REPAIR:
            state.load_snapshot(entry["state"])
        else:
            state.apply(entry)
    return state


def _committed(entries: list[Stored]) -> set[str]:
    return {entry["uuid"] for _, entry in entries if entry["type"] == "commit"}


def _remove_checkpoints(store: ObjectStore, run: str, uuids: list[str]) -> None:
    def remove(uuid: str) -> None:
        with contextlib.suppress(*lookup.UNREADABLE):
            delete.remove_copy(store, uuid, run)

    lookup.for_each(store, remove, uuids)
