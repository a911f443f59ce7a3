"""An append-only log on create-only puts. Its state is the replay of its entries.

Each entry is stored twice, so that one damaged file loses nothing. `record/damage/` deals with an entry that
has no intact copy.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from determined_lite import errors
from determined_lite._internal.record.log import checks, codec
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.record.log.snapshot import SnapshotEncoder
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.visibility import wait_until_visible

logger = logging.getLogger(__name__)

Entry = dict[str, Any]

# Every log can have these entries. A repair holds a whole state, and each lost entry points to it.
REPAIR, LOST = "repair", "lost"
REPAIR_FORMAT = 2
# This stands in for an entry until `det-lite copy` has stored all that the entry refers to.
COPYING = "copying"

# Opening a log costs about this many requests at most.
SNAPSHOT_EVERY = 32
# A log that a writer has left is read many times, so it gets a snapshot after fewer entries.
_SNAPSHOT_ON_LEAVING = 16

# Another writer's entry may take this long to become visible, as it can on NFS.
_VISIBILITY_SECONDS = 70


class IncompleteSnapshot(errors.RecordCorrupt):
    """An earlier release made the snapshot, and left out what it does not know."""


class BeingCopied(errors.RunExists):
    """A copy from another storage is going on, or was interrupted."""


def refuse_unfinished_copy(files: LogFiles, entry: Entry) -> None:
    if entry.get("type") == COPYING:
        raise BeingCopied(
            f"{files.store.url}/{files.prefix} is an unfinished copy. Finish it with "
            f"`{entry.get('command')}`, or add --cancel to that to remove it."
        )


class Replay(Protocol):
    def apply(self, entry: Entry, /) -> None: ...

    def to_snapshot(self) -> dict[str, Any]: ...

    def load_snapshot(self, snapshot: dict[str, Any]) -> None: ...


State = TypeVar("State", bound=Replay)


def stamped(proposal: Mapping[str, Any]) -> Entry:
    return {**proposal, "time": time.time(), "nonce": os.urandom(12).hex(), "has_copy": True}


class Log(Generic[State]):
    """Opening replays what is stored. Hold `lock` to read `state` while other threads use the log."""

    def __init__(
        self,
        store: ObjectStore,
        prefix: str,
        new_state: Callable[[], State],
        *,
        exclusive: bool = True,
        check: Callable[[State, Entry], None] = lambda state, entry: None,
        formats: Mapping[str, int] | None = None,
    ) -> None:
        """Without `exclusive` (create-only) writes, each append first reads the log, to make races rare.

        `check` raises `ValueError` for an entry that cannot follow the state. `formats` gives the format that
        introduced each type of entry, where that is not the first.
        """
        self.store = store
        self.lock = threading.RLock()
        self.length = 0
        self.state = new_state()
        self.prefix = prefix
        self._exclusive = exclusive
        self._is_complete = self._has_appended = False
        self.files = LogFiles(store, prefix)
        self._encoder = SnapshotEncoder()
        self._check = check
        self._formats = {REPAIR: REPAIR_FORMAT, **(formats or {})}
        self._newest_format = codec.FIRST_FORMAT  # among the entries so far
        self._last: Entry = {}
        self._read_from_copies: set[int] = set()
        self._snapshot_length = 0
        self._open(new_state)

    def _open(self, new_state: Callable[[], State]) -> None:
        if not self._load_snapshot():
            self.length, self.state = 0, new_state()
        self._snapshot_length = self.length
        self.refresh()
        # A missing entry looks like the end of the log. One request shows most such losses.
        if not self.length:
            if self.files.has_begun():
                self._read_through(0, "though other files show that it was written")
        elif not self._last.get("has_copy"):
            self._probe_next()
        while self._last.get("has_copy") and self._has_copy(self.length):
            self._read_through(self.length, "though it has a copy")

    def _probe_next(self) -> None:
        if self._read(self.length + 1) is not None:
            self._read_through(self.length + 1, "though later entries exist")

    def check_complete(self) -> None:
        """List the log once, and raise if an entry is lost. A new writer must call this first."""
        if self._is_complete:
            return
        numbers = self.files.numbers()
        covered = set(range(self._snapshot_length)) - numbers - self._read_from_copies
        if covered:
            self._go_on_without(min(covered), "it is missing")
        self._read_through(max(numbers, default=-1), "though later entries exist")
        self._is_complete = True

    def refresh(self) -> None:
        """Apply what others have appended."""
        with self.lock:
            while (entry := self._read(self.length)) is not None:
                self._apply(entry)

    def append(self, propose: Callable[[State], Mapping[str, Any] | None]) -> bool:
        """Append the entry that `propose` makes of the current state, if it makes one.

        If another writer appends first, `propose` is called again with the new state. So an entry
        always follows the state that it was based on.
        """
        with self.lock:
            if not self._exclusive:
                self.refresh()
            if not (self._is_complete or self._has_appended):
                self._probe_next()  # The entry would otherwise take the place of a lost one.
            self._has_appended = True
            while (proposal := propose(self.state)) is not None:
                data, entry = self._encode(stamped(proposal))
                while self._read_from_copies:
                    self.files.restore(self._read_from_copies.pop())
                stored = self._write(data, entry)
                self._apply(stored)
                if stored["nonce"] == entry["nonce"]:
                    with contextlib.suppress(errors.StorageError):  # The entry counts without its copy.
                        self.store.put(self.files.copy(self.length - 1), data)
                    self._save_snapshot_after(SNAPSHOT_EVERY)
                    return True
                self.refresh()
            return False

    def leave(self) -> None:
        """Make the log quick to open, now that this writer has finished."""
        with self.lock:
            self._save_snapshot_after(_SNAPSHOT_ON_LEAVING)

    def _key(self, number: int) -> str:
        return self.files.entry(number)

    def _read(self, number: int) -> Entry | None:
        try:
            return codec.read(self.store, self._key(number))
        except errors.RecordCorrupt:
            if (copy := self._read_copy(number)) is None:
                raise
            return copy

    def _read_copy(self, number: int) -> Entry | None:
        """Read an intact copy in place of a damaged or missing entry. The next append restores the entry."""
        with contextlib.suppress(errors.RecordCorrupt):
            if copy := codec.read(self.store, self.files.copy(number)):
                self._read_from_copies.add(number)
                logger.warning(
                    "%s/%s is damaged or missing, so its copy is read.", self.store.url, self._key(number)
                )
                return copy
        return None

    def _has_copy(self, number: int) -> bool:
        try:
            return codec.read(self.store, self.files.copy(number)) is not None
        except errors.RecordCorrupt:
            return True

    def _apply(self, entry: Entry) -> None:
        with codec.interpreting(self.store, self._key(self.length)):
            refuse_unfinished_copy(self.files, entry)
            if entry.get("type") == LOST:
                checks.check(entry, {REPAIR: lambda number: checks.is_count(number) and number > self.length})
                self.length = entry[REPAIR]
                entry = self._require(self.length, "though an earlier entry points to it")
            checks.check(entry, {"nonce": checks.is_text})
            if entry.get("type") == REPAIR:
                self.state.load_snapshot(entry["state"])
            else:
                self._check(self.state, entry)
                self.state.apply(entry)
            self._newest_format = max(self._newest_format, self._format_of(entry))
        self._last = entry
        self.length += 1

    def _format_of(self, entry: Entry) -> int:
        return self._formats.get(entry.get("type", ""), codec.FIRST_FORMAT)

    def _encode(self, entry: Entry) -> tuple[bytes, Entry]:
        """The bytes to store, and the entry as readers will see it.

        A stored entry is never removed, so one that the replay refuses would make the log unreadable.
        """
        data = codec.encode(entry, self._format_of(entry))
        decoded = codec.decode(data)
        try:
            self._check(self.state, decoded)
        except ValueError as error:
            raise ValueError(
                f"An entry for {self.store.url}/{self.prefix} was not stored: {error}."
            ) from None
        return data, decoded

    def _write(self, data: bytes, entry: Entry) -> Entry:
        """Try to store the entry under the next number. Return the entry that ends up there."""
        try:
            if self.store.create(self._key(self.length), data):
                return entry
        except errors.StorageError:
            # The write may have succeeded, with only its reply lost.
            if (stored := self._read(self.length)) is None:
                raise
            return stored
        return wait_until_visible(self._read_taken, _VISIBILITY_SECONDS, errors.ObjectNotFound)

    def _read_taken(self) -> Entry:
        if (stored := self._read(self.length)) is None:
            raise errors.ObjectNotFound(
                f"{self.store.url}/{self._key(self.length)} exists but cannot be read"
            )
        return stored

    def _read_through(self, last: int, evidence: str) -> None:
        """Apply the entries up to `last`, which are known to have been written, and any that follow."""
        with self.lock:
            if self.length <= last:
                while self.length <= last:
                    self._apply(self._require(self.length, evidence))
                self.refresh()

    def _require(self, number: int, evidence: str) -> Entry:
        if (entry := self._read(number)) is not None:
            return entry
        # Somebody may have deleted the whole log on purpose, so only a repair brings that back.
        if not (self._read_from_copies or self.files.numbers()):
            raise codec.damaged(self.store, self._key(number), f"the whole log is missing, {evidence}")
        if (entry := self._read_copy(number)) is None:
            raise codec.damaged(self.store, self._key(number), f"it is missing, {evidence}")
        return entry

    def _load_snapshot(self) -> bool:
        """Load the snapshot, and return whether it exists and matches this log."""
        try:
            snapshot = codec.read(self.store, self.files.snapshot, {"length": checks.is_count})
            if snapshot is None or not snapshot["length"]:
                return False
            with codec.interpreting(self.store, self.files.snapshot):
                self.length, nonce = snapshot["length"], snapshot["state"].pop("nonce")
                self._newest_format = max(snapshot.get("format", 0), codec.FIRST_FORMAT)
                self.state.load_snapshot(snapshot["state"])
        except (errors.NewerFormat, IncompleteSnapshot):
            return False
        except errors.RecordCorrupt:
            logger.warning(
                "%s/%s is damaged, so the log is read instead.", self.store.url, self.files.snapshot
            )
            return False
        try:
            self._last = self._require(self.length - 1, "though snapshot.json was made from it")
        except errors.RecordCorrupt:
            # If the log ends before this entry, more may be gone than the snapshot holds.
            if max(self.files.numbers(), default=-1) < self.length - 1:
                raise
            self._go_on_without(self.length - 1, "it cannot be read")
            self._last = {"nonce": nonce}
        return bool(self._last.get("nonce") == nonce)

    def _go_on_without(self, number: int, cause: str) -> None:
        logger.warning(
            "%s/%s is damaged: %s. The snapshot covers it, so nothing is lost. `%s` mends the log.",
            self.store.url,
            self._key(number),
            cause,
            codec.repair_command(self.store, self.prefix),
        )

    def _save_snapshot_after(self, entries: int) -> None:
        if self.length - self._snapshot_length >= entries:
            snapshot = self._encoder.encode(
                self.length, {**self.state.to_snapshot(), "nonce": self._last["nonce"]}, self._newest_format
            )
            with contextlib.suppress(errors.StorageError):
                self.store.put(self.files.snapshot, snapshot)
                self._snapshot_length = self.length
