"""An append-only log on create-only puts. Its state is the replay of its entries."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from determined_lite import errors
from determined_lite._internal.record.log import checks, codec
from determined_lite._internal.record.log.snapshot import SnapshotEncoder
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.visibility import wait_until_visible

Entry = dict[str, Any]

# Opening a log costs about this many requests at most.
SNAPSHOT_EVERY = 32
# A log that a writer has left is read many times, so it gets a snapshot after fewer entries.
_SNAPSHOT_ON_LEAVING = 16

# Another writer's entry may take this long to become visible, as it can on NFS.
_VISIBILITY_SECONDS = 70


class Replay(Protocol):
    def apply(self, entry: Entry, /) -> None: ...

    def to_snapshot(self) -> dict[str, Any]: ...

    def load_snapshot(self, snapshot: dict[str, Any]) -> None: ...


State = TypeVar("State", bound=Replay)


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
        self._is_complete = False
        self._snapshot_key = f"{prefix}/snapshot.json"
        self._encoder = SnapshotEncoder()
        self._check = check
        self._formats = formats or {}
        self._newest_format = codec.FIRST_FORMAT  # among the entries so far
        self._last_nonce = None
        if not self._load_snapshot():
            self.length, self.state = 0, new_state()
        self._snapshot_length = self.length
        self.refresh()
        if self._read(self.length + 1) is not None:
            self._refuse_gap(self.length + 1)

    def check_complete(self) -> None:
        """List the log once and raise if an entry is missing. A new writer must call this first."""
        if self._is_complete:
            return
        stems = (name.removesuffix(".json") for name in self.store.list_names(f"{self.prefix}/log"))
        self._refuse_gap(max((int(stem) for stem in stems if stem.isdecimal()), default=-1))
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
            while (proposal := propose(self.state)) is not None:
                data, entry = self._encode({**proposal, "time": time.time(), "nonce": os.urandom(12).hex()})
                stored = self._write(data, entry)
                self._apply(stored)
                if stored["nonce"] == entry["nonce"]:
                    self._save_snapshot_after(SNAPSHOT_EVERY)
                    return True
                self.refresh()
            return False

    def leave(self) -> None:
        """Make the log quick to open, now that this writer has finished."""
        with self.lock:
            self._save_snapshot_after(_SNAPSHOT_ON_LEAVING)

    def _key(self, number: int) -> str:
        return f"{self.prefix}/log/{number:010d}.json"

    def _read(self, number: int) -> Entry | None:
        return codec.read(self.store, self._key(number))

    def _apply(self, entry: Entry) -> None:
        with codec.interpreting(self.store, self._key(self.length)):
            self._last_nonce = entry["nonce"]
            self._check(self.state, entry)
            self.state.apply(entry)
            self._newest_format = max(self._newest_format, self._format_of(entry))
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

    def _refuse_gap(self, last: int) -> None:
        """Raise if an entry up to `last` is missing, or the replay would silently end early."""
        if self.length <= last:
            self.refresh()
        if self.length <= last:
            cause = "it is missing, though later entries exist"
            raise codec.damaged(self.store, self._key(self.length), cause)

    def _load_snapshot(self) -> bool:
        """Load the snapshot, and return whether it exists and matches this log."""
        try:
            snapshot = codec.read(self.store, self._snapshot_key, {"length": checks.is_count})
            if snapshot is None or not snapshot["length"]:
                return False
            with codec.interpreting(self.store, self._snapshot_key):
                self.length, nonce = snapshot["length"], snapshot["state"].pop("nonce")
                self._newest_format = max(snapshot.get("format", 0), codec.FIRST_FORMAT)
                self.state.load_snapshot(snapshot["state"])
            last = self._read(self.length - 1)
        except (errors.RecordCorrupt, errors.NewerFormat):
            return False
        if last is None:
            # Replaying without the snapshot would end early and silently lose the later entries.
            cause = "it is missing, though snapshot.json was made from it"
            raise codec.damaged(self.store, self._key(self.length - 1), cause)
        return bool(last.get("nonce") == nonce)

    def _save_snapshot_after(self, entries: int) -> None:
        if self.length - self._snapshot_length >= entries:
            snapshot = self._encoder.encode(
                self.length, {**self.state.to_snapshot(), "nonce": self._last_nonce}, self._newest_format
            )
            with contextlib.suppress(errors.StorageError):
                self.store.put(self._snapshot_key, snapshot)
                self._snapshot_length = self.length
