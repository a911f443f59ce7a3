"""Small objects that wait on the local disk for a bucket, so that their writer need not wait."""

import contextlib
import pathlib
import threading
import urllib.parse

from determined_lite._internal.storage.backlog_folder import BacklogFolder
from determined_lite._internal.storage.store import TEMPORARY_PREFIX, ObjectStore
from determined_lite._internal.storage.stores import filesystem

_FOLDER = "objects"
_MOST_BYTES = 1 << 30


class Spool:
    """Each key has one writer, and any thread calls `send`. Without room on disk, `put` sends at once."""

    def __init__(self, store: ObjectStore, folder: BacklogFolder | None) -> None:
        self._store = store
        self._folder = folder
        self._sizes: dict[str, int] = {}  # of the waiting objects, in the order of their first `put`
        self._writing = threading.Lock()
        self._sending = threading.Lock()

    @property
    def size(self) -> int:
        return sum(self._sizes.copy().values())

    def put(self, key: str, data: bytes) -> None:
        if not self._put_locally(key, data):
            self.send()  # An older version must not arrive after this one.
            self._store.put(key, data)

    def send(self) -> None:
        """Store what is waiting, in order. After a failure, the next call tries the same objects again."""
        with self._sending:
            for key in self._sizes.copy():
                if (data := self._read(key)) is not None:
                    self._store.put(key, data)
                with self._writing:
                    if self._read(key) == data:
                        del self._sizes[key]
                        with contextlib.suppress(OSError):
                            self._path(key).unlink()

    def close(self) -> None:
        """What is still waiting stays, for the run's next attempt to send."""
        if self._folder is not None:
            self._folder.remove_if_empty()

    def waiting(self, prefix: str) -> dict[str, bytes]:
        with self._writing:
            keys = (key for key in self._sizes if key.startswith(prefix))
            return {key: data for key in keys if (data := self._read(key)) is not None}

    def _put_locally(self, key: str, data: bytes) -> bool:
        folder, size = self._folder, self.size
        if folder is None or len(data) > min(_MOST_BYTES - size, folder.room(size)):
            return False
        with self._writing:
            try:
                folder.make()
                with filesystem.replacing(self._path(key)) as file:
                    file.write(data)
            except OSError:
                return False
            self._sizes[key] = len(data)
        return True

    def _read(self, key: str) -> bytes | None:
        """None if the file is gone, as it is once the run's next attempt has sent it."""
        with filesystem.explained("read", self._path(key)), contextlib.suppress(FileNotFoundError):
            return self._path(key).read_bytes()
        return None

    def _path(self, key: str) -> pathlib.Path:
        assert self._folder is not None
        return self._folder.path / _FOLDER / urllib.parse.quote(key, safe="")


def left_in(folder: BacklogFolder) -> dict[str, pathlib.Path]:
    """The files that a dead process did not send, by key."""
    paths = sorted((folder.path / _FOLDER).glob("*"))
    return {urllib.parse.unquote(it.name): it for it in paths if not it.name.startswith(TEMPORARY_PREFIX)}
