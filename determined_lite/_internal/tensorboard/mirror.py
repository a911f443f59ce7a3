"""Keeping the stored copy of one local file up to date."""

import contextlib
import pathlib

import xxhash

from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard import events, files
from determined_lite._internal.tensorboard.files import GrowingFile, LocalFile


class Mirror:
    """Stores an event file in parts of whole records, and any other file in one piece."""

    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store = store
        self._key = key
        self._copy = GrowingFile(store, key)
        self._head = b""
        self._cuts: set[int] = set()
        self.stored: LocalFile | None = None

    def update(self, file: LocalFile) -> None:
        if file == self.stored:
            return
        if events.is_event_file(file.path):
            self._append_records(file)
        if self._copy.size == 0:
            self._store.put_file(file.path, self._key)
        self.stored = file

    def _append_records(self, file: LocalFile) -> None:
        head = events.fingerprint(file.path)
        if file.size < self._copy.size or not head.startswith(self._head):
            self._start_over(file)
        self._head = head
        self._cuts |= self._noted_cuts(file)
        while (start := self._copy.size) < file.size:
            stop = min((cut for cut in self._cuts if start < cut < file.size), default=file.size)
            chunk = events.read_chunk(file.path, start, stop)
            data = b"".join(chunk.records)
            if not data and chunk.damaged and start:
                # Loaders stop at the damage, but we store the bytes so that they can be recovered.
                with file.path.open("rb") as source:
                    source.seek(start)
                    data = source.read(min(stop - start, events.CHUNK_SIZE))
            if not data:
                return
            if start and not self._store.supports_append:
                self._note_cut(file, start)
            # A put that seems to fail may have reached a reader, so its retry must end at the same place.
            self._cuts.add(start + len(data))
            self._copy.append(data)
            self._cuts = {cut for cut in self._cuts if cut > self._copy.size}

    def _start_over(self, file: LocalFile) -> None:
        """Drop the stored parts, because the file was replaced by another of the same name."""
        for cut in self._noted_cuts(file):
            self._store.delete(files.part_key(self._key, cut))
        with contextlib.suppress(OSError):
            self._notes(file).unlink()
        self._cuts.clear()
        self._copy = GrowingFile(self._store, self._key)

    def _notes(self, file: LocalFile) -> pathlib.Path:
        """The file that lists where parts begin, so that a later process cuts at the same offsets."""
        identity = xxhash.xxh3_64_hexdigest(ascii(file.path.name).encode() + self._head)
        return file.path.with_name(f"{files.PRIVATE_PREFIX}cuts-{identity}")

    def _noted_cuts(self, file: LocalFile) -> set[int]:
        try:
            return {int(line) for line in self._notes(file).read_text().split()}
        except (OSError, ValueError):
            return set()

    def _note_cut(self, file: LocalFile, offset: int) -> None:
        with contextlib.suppress(OSError), self._notes(file).open("a") as notes:
            notes.write(f"{offset}\n")
