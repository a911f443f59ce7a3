"""A local copy of a run's stored TensorBoard folder, kept in a form that a running TensorBoard can follow."""

import pathlib
import re

from determined_lite import errors
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.storage.stores.filesystem import explained, swapping
from determined_lite._internal.tensorboard.sequence import attempt_of

_PART = re.compile(r"(.*tfevents[^/]*)\.(\d{15})")
_AT_ONCE = 8 << 20


class EventCopy:
    """Each byte is fetched once. A bucket's parts are joined, since TensorBoard keeps every file open."""

    def __init__(self, store: ObjectStore, prefix: str, folder: pathlib.Path) -> None:
        self._store = store
        self._prefix = prefix
        self._folder = folder
        self._copied: dict[str, int] = {}  # the bytes, by key
        self._newest: dict[pathlib.Path, int] = {}  # the attempt, by folder

    def update(self) -> None:
        # By name, attempts are in order, and so are the parts of a file.
        for key, size in sorted(self._store.list(self._prefix)):
            if key.endswith("/") or size == self._copied.get(key):
                continue
            try:
                relative = check_key(key[len(self._prefix) + 1 :])
            except ValueError:
                continue  # A bucket can hold names that would lead out of the folder.
            try:
                if "tfevents" in relative.rpartition("/")[2]:
                    self._extend(key, size, relative)
                else:
                    self._replace(key, size, self._folder / relative)
            except errors.ObjectNotFound:
                continue

    def _extend(self, key: str, size: int, relative: str) -> None:
        part = _PART.fullmatch(relative)
        path, offset = self._folder / (part[1] if part else relative), int(part[2]) if part else 0
        if (attempt := attempt_of(path.name)) is not None:
            if attempt < self._newest.get(path.parent, 0):
                return  # A superseded attempt is still writing, and would hide the newer points.
            self._newest[path.parent] = attempt
        with explained("write", path):
            done = self._copied.get(key, 0)
            if offset + done != (path.stat().st_size if path.exists() else 0):
                path = self._folder / relative  # Earlier parts are missing, so it gets its own file.
            path.parent.mkdir(parents=True, exist_ok=True)
            while done < size and (data := self._store.get(key, done, min(done + _AT_ONCE, size))):
                with path.open("ab") as file:
                    file.write(data)
                done = self._copied[key] = done + len(data)

    def _replace(self, key: str, size: int, path: pathlib.Path) -> None:
        with explained("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with swapping(path, sync=False) as file:
                for start in range(0, size, _AT_ONCE):
                    file.write(self._store.get(key, start, start + _AT_ONCE))
        self._copied[key] = size
