"""Everything that one attempt adds to one stored folder, which TensorBoard shows as a run."""

import collections
import pathlib
import re
import time
from collections.abc import Iterable

from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard import events
from determined_lite._internal.tensorboard.files import GrowingFile

_NAME = re.compile(r"events\.out\.tfevents\.attempt-(\d+)\.")


def attempt_of(name: str) -> int | None:
    match = _NAME.match(name)
    return int(match.group(1)) if match else None


class EventSequence:
    """Records in the order that loaders must meet them, the restart marker first."""

    def __init__(
        self, store: ObjectStore, folder: str, *, attempt: int, rank: int | str, first_step: int
    ) -> None:
        """With a word for `rank`, the sequence comes after those of the attempt's ranks."""
        # Loaders read files in name order. The attempt comes first in the name, because clocks differ.
        self._name = f"events.out.tfevents.attempt-{attempt:06d}.rank-{rank}.{time.time_ns()}"
        self._file = GrowingFile(store, f"{folder}/{self._name}")
        self._open = bytearray(events.header())
        # A part never changes once sealed: a put that seemed to fail may have reached a reader.
        self._sealed: collections.deque[bytes | pathlib.Path] = collections.deque()
        self._spilled = 0
        self.restart(first_step)

    def restart(self, first_step: int) -> None:
        """Hide the points so far, from `first_step` on."""
        self._open += events.restart_marker(first_step)
        self._first_step = first_step
        self._tags_seen: set[str] = set()

    def add(self, record: bytes, step: int, tags: Iterable[str]) -> None:
        if step < self._first_step:
            # The restart marker does not hide these earlier steps, so each tag hides its own old points.
            known = len(self._tags_seen)
            self._tags_seen.update(tags)
            if len(self._tags_seen) > known:
                record = events.replacing(record, step)
        self._open += record
        if len(self._open) >= events.CHUNK_SIZE:
            self._seal()

    @property
    def has_backlog(self) -> bool:
        return bool(self._sealed)

    def store(self) -> None:
        self.store_backlog()
        self._seal()
        self.store_backlog()

    def store_backlog(self) -> None:
        while self._sealed:
            part = self._sealed[0]
            self._file.append(part if isinstance(part, bytes) else part.read_bytes())
            self._sealed.popleft()
            if isinstance(part, pathlib.Path):
                part.unlink()

    def spill(self, folder: pathlib.Path, *, everything: bool) -> None:
        """Move the backlog from memory to event files in `folder`."""
        if everything:
            self._seal()
        for index, part in enumerate(list(self._sealed)):
            if isinstance(part, bytes):
                path = folder / f"{self._name}.{self._spilled:06d}"
                folder.mkdir(parents=True, exist_ok=True)
                path.write_bytes(part)
                self._sealed[index] = path
                self._spilled += 1

    def _seal(self) -> None:
        if self._open:
            self._sealed.append(bytes(self._open))
            self._open.clear()
