"""What is left of a log, and the writes that make it whole again. It serves runs and searches alike."""

from collections.abc import Callable
from typing import Any, Generic

from determined_lite import errors
from determined_lite._internal.record.log import checks, codec
from determined_lite._internal.record.log.append_log import (
    LOST,
    REPAIR,
    REPAIR_FORMAT,
    Entry,
    State,
    refuse_unfinished_copy,
    stamped,
)
from determined_lite._internal.record.log.files import COPIES, LogFiles
from determined_lite._internal.record.log.snapshot import SnapshotEncoder
from determined_lite._internal.record.runs import lookup


class Remains(Generic[State]):
    """Reading changes nothing.

    Attributes:
        state: The newest whole state that is stored, from the snapshot or an earlier repair.
        start: The number of the first entry that `state` does not cover.
        entries: The entries that are intact, or have an intact copy.
        lost: The numbers of the other entries.
        restorable: For each damaged or missing file that has an intact twin, the key of that twin.
    """

    def __init__(self, files: LogFiles, new_state: Callable[[], State], *, whole: bool = True) -> None:
        """Without `whole`, the entries that the snapshot covers are not examined."""
        self.files = files
        self.state, self.start = new_state(), 0
        self.entries: dict[int, Entry] = {}
        self.restorable: dict[str, str] = {}
        self.has_bad_snapshot = False
        self._new_state = new_state
        self._repair: int | None = None
        snapshot = self._read_snapshot()
        self._listed, self._copied = files.numbers(), files.numbers(COPIES)
        covered = snapshot["length"] if snapshot else 0
        stored = sorted(self._listed | self._copied)
        self._read_entries([number for number in stored if whole or number >= covered - 1])
        if (
            snapshot
            and self.entries.get(covered - 1, snapshot["state"])["nonce"] == snapshot["state"]["nonce"]
        ):
            self.has_bad_snapshot = not self._start_from(snapshot["state"], covered)
        if not whole and self.start < covered:
            self._read_entries([number for number in stored if number < covered - 1])
        self.length = max(self.start, max(stored, default=-1) + 1)
        self.lost = set(range(0 if whole else self.start, self.length)) - self.entries.keys()
        self._find_earlier_repair()

    @property
    def uncovered(self) -> list[int]:
        """The lost entries whose effect is not known."""
        return sorted(number for number in self.lost if number >= self.start)

    def reject(self, number: int) -> None:
        """Count an entry as lost although its checksum matches."""
        del self.entries[number]
        self.restorable.pop(self.files.entry(number), None)
        self.restorable.pop(self.files.copy(number), None)
        self.lost.add(number)

    def rebuild(self, state: State, *, is_guessed: bool) -> None:
        """Append `state` as a repair, and point each lost entry to it.

        The repair is one create-only write and comes first. So it cannot overtake another writer, and if
        this process is killed, the next repair has the same state to go on from.
        """
        files, repair = self.files, self._repair
        if repair is None or is_guessed or max(self.lost, default=0) > repair:
            repair, entry = self.length, stamped({"type": REPAIR, "state": state.to_snapshot()})
            data = codec.encode(entry, REPAIR_FORMAT)
            self._new_state().load_snapshot(codec.decode(data)["state"])
            if (
                not files.store.create(files.entry(repair), data)
                and files.store.get(files.entry(repair)) != data
            ):
                raise errors.RunInUse("The log has grown since the plan was made. Run the command again.")
            files.store.put(files.copy(repair), data)
            snapshot = {**state.to_snapshot(), "nonce": entry["nonce"]}
            files.store.put(files.snapshot, SnapshotEncoder().encode(repair + 1, snapshot, REPAIR_FORMAT))
        pointer = codec.encode(stamped({"type": LOST, REPAIR: repair}), REPAIR_FORMAT)
        keys = [key for number in sorted(self.lost) for key in (files.copy(number), files.entry(number))]
        lookup.for_each(files.store, lambda key: files.replace(key, pointer), keys)

    def _read_snapshot(self) -> dict[str, Any] | None:
        shape = {"length": checks.is_count, "state": checks.having({"nonce": checks.is_text})}
        try:
            return codec.read(self.files.store, self.files.snapshot, shape)
        except errors.RecordCorrupt:
            self.has_bad_snapshot = True
            return None

    def _read_entries(self, numbers: list[int]) -> None:
        def read(key: str) -> Entry | None:
            try:
                return codec.read(self.files.store, key, {"type": checks.is_text, "nonce": checks.is_text})
            except errors.RecordCorrupt:
                return None

        def examine(number: int) -> None:
            key, copy_key = self.files.entry(number), self.files.copy(number)
            entry = read(key) if number in self._listed else None
            copy = read(copy_key) if number in self._copied else None
            if entry is not None:
                refuse_unfinished_copy(self.files, entry)
                self.entries[number] = entry
                if copy is None and number in self._copied:
                    self.restorable[copy_key] = key
            elif copy is not None:
                self.entries[number] = copy
                self.restorable[key] = copy_key

        lookup.for_each(self.files.store, examine, numbers)

    def _find_earlier_repair(self) -> None:
        for number, entry in sorted(self.entries.items(), reverse=True):
            if entry["type"] == REPAIR and self._repair is None:
                if number < self.start or self._start_from(entry.get("state"), number + 1):
                    self._repair = number
                else:
                    self.reject(number)
            elif entry["type"] == LOST and self.entries.get(entry.get(REPAIR, -1), {}).get("type") != REPAIR:
                self.reject(number)

    def _start_from(self, snapshot: Any, start: int) -> bool:
        state = self._new_state()
        try:
            with codec.interpreting(self.files.store, self.files.prefix):
                state.load_snapshot(snapshot)
        except errors.RecordCorrupt:
            return False
        self.state, self.start = state, start
        return True
