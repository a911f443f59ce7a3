"""Copying a log's entries to another storage, where they appear all at once.

A `copying` entry takes the place of the first new one. It locks out readers and writers until everything else
is there, and is then replaced.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log import checks, codec, shapes
from determined_lite._internal.record.log.append_log import COPYING, REPAIR, Entry, stamped
from determined_lite._internal.record.log.files import COPIES, ENTRIES, LogFiles
from determined_lite._internal.storage.parallel import Task, run_all
from determined_lite._internal.storage.store import ObjectStore

_FORMAT = 2
_SHAPE: checks.Shape = {
    "holder": shapes.is_holder,
    "first": checks.is_text,
    "trial": checks.or_none(checks.is_count),
}


class Stored(NamedTuple):
    data: bytes
    entry: Entry


def current_entries(files: LogFiles, freed_by: str) -> tuple[int, list[Stored]]:
    """The entries that make up the present state, and the number of the first.

    They begin after the last entry of the type `freed_by`, or with a repair. An unfinished copy ends them.
    """
    length = max(files.numbers() | files.numbers(COPIES), default=-1) + 1
    with ThreadPoolExecutor(files.store.parallel_requests) as pool:
        found = list(pool.map(lambda number: _read(files, number), range(length)))
    types = [stored and stored.entry.get("type") for stored in found]
    end = types.index(COPYING) + 1 if COPYING in types else length
    starts = (n + (kind == freed_by) for n, kind in enumerate(types[:end]) if kind in (freed_by, REPAIR))
    start = max(starts, default=0)
    if None in found[start:end]:
        raise codec.damaged(files.store, files.entry(found.index(None, start)), "it cannot be read")
    return start, [stored for stored in found[start:end] if stored]


def _read(files: LogFiles, number: int) -> Stored | None:
    for key in (files.entry(number), files.copy(number)):
        with contextlib.suppress(errors.ObjectNotFound, ValueError):
            return Stored(data := files.store.get(key), codec.decode(data))
    return None


class LogCopy:
    """The destination's side of one log. Making this writes nothing, and raises if the name is in use."""

    def __init__(self, store: ObjectStore, prefix: str, freed_by: str, what: str) -> None:
        self.files = LogFiles(store, prefix)
        self._what = f"{what} in {store.url}"
        self._start, stored = current_entries(self.files, freed_by)
        self.reservation = stored.pop().entry if stored and stored[-1].entry.get("type") == COPYING else None
        self._nonces = [each.entry.get("nonce") for each in stored]
        if self.reservation:
            with codec.interpreting(store, self.files.entry(self.length)):
                checks.check(self.reservation, _SHAPE)
            holder = Holder.stored(self.reservation["holder"])
            if holder != Holder.current() and holder.is_running_here():
                raise errors.RunInUse(f"{self._what} is being copied by {holder}. Wait for that to end.")
        elif not self.length and self.files.has_begun():
            raise codec.damaged(store, self.files.entry(0), "it is missing")

    @property
    def length(self) -> int:
        return self._start + len(self._nonces)

    @property
    def is_new(self) -> bool:
        return not self._nonces

    def missing(self, entries: list[Stored]) -> list[Stored]:
        """Those of the source's entries that are not here. Raises unless this is an earlier copy of it."""
        nonces = [each.entry["nonce"] for each in entries]
        is_other = self.reservation and self.reservation["first"] != nonces[0]
        if nonces[: len(self._nonces)] == self._nonces and not is_other:
            return entries[len(self._nonces) :]
        if self.reservation:
            problem = "is an unfinished copy from elsewhere. Finish that, or give --cancel"
        elif self._nonces[0] == nonces[0]:
            problem = "has changed since it was copied, and a copy would undo that. Choose another storage"
        else:
            problem = "exists already, and is another one. Choose another storage, or remove it there"
        raise errors.RunExists(f"{self._what} {problem}. Nothing was changed.")

    def reserve(self, entries: list[Stored], *, command: str, trial: int | None = None) -> None:
        """`command` finishes the copy, and is shown to those who are locked out."""
        if not self.missing(entries):
            return
        fields = {"holder": Holder.current()._asdict(), "first": entries[0].entry["nonce"]}
        reservation = stamped({"type": COPYING, **fields, "command": command, "trial": trial})
        data = codec.encode(reservation, _FORMAT)
        if self.reservation:
            self._check_reserved()
            self.files.store.put(self.files.entry(self.length), data)
        else:
            self._create(self.length, data)
        self.reservation = reservation

    def write(self, entries: list[Stored]) -> None:
        """Store all new entries but the first. Call `reserve` before."""

        def write(number: int, data: bytes) -> None:
            self._create(number, data)
            self.files.store.put(self.files.copy(number), data)

        self._check_reserved()
        later = enumerate(self.missing(entries)[1:], self.length + 1)
        tasks = [Task(functools.partial(write, number, stored.data)) for number, stored in later]
        run_all(tasks, self.files.store.parallel_requests)

    def publish(self, entries: list[Stored]) -> None:
        if missing := self.missing(entries):
            self._check_reserved()
            for key in (self.files.entry(self.length), self.files.copy(self.length)):
                self.files.store.put(key, missing[0].data)
            self._nonces, self.reservation = [each.entry["nonce"] for each in entries], None

    def cancel(self) -> None:
        """Remove an unfinished copy's entries. The reservation goes last, so this can be repeated."""
        for folder, key in ((COPIES, self.files.copy), (ENTRIES, self.files.entry)):
            self.files.store.delete_many([key(n) for n in self.files.numbers(folder) if n > self.length])
        self.files.store.delete(self.files.entry(self.length))

    def _check_reserved(self) -> None:
        stored = _read(self.files, self.length)
        if self.reservation and (stored and stored.entry.get("nonce")) != self.reservation["nonce"]:
            raise errors.RunInUse(f"Another `det-lite copy` has taken over {self._what}.")

    def _create(self, number: int, data: bytes) -> None:
        store, key = self.files.store, self.files.entry(number)
        store.create(key, data)
        if store.get(key) != data:
            raise errors.RunInUse(f"{self._what} is in use: another process has just written to it.")
