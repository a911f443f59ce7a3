"""Finding local TensorBoard files, and storing them without sending the same bytes twice."""

import contextlib
import os
import pathlib
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.util.retry import Backoff, retry

Selector = Callable[[pathlib.Path], bool]
Mangler = Callable[[pathlib.Path, int], pathlib.Path]

# Files and folders of our own bookkeeping, which are never synced.
PRIVATE_PREFIX = ".det-lite-"


class LocalFile(NamedTuple):
    """A file as it was when listed. It compares equal for as long as the file is unchanged."""

    modified: float
    path: pathlib.Path
    size: int
    inode: int


def scan(folder: pathlib.Path, selector: Selector | None = None) -> list[LocalFile]:
    """The selected files at any depth, least recently changed first."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(PRIVATE_PREFIX)]
        for name in names:
            path = pathlib.Path(parent, name)
            try:
                status = path.stat()
            except FileNotFoundError:
                continue
            ordinary = stat.S_ISREG(status.st_mode) and not name.startswith(PRIVATE_PREFIX)
            if ordinary and (selector is None or selector(path)):
                found.append(LocalFile(status.st_mtime, path, status.st_size, status.st_ino))
    return sorted(found)


def mangle(relative: pathlib.Path, mangler: Mangler | None, rank: int) -> pathlib.Path:
    if mangler is None:
        return relative
    mangled = pathlib.Path(mangler(relative, rank))
    try:
        check_key(mangled.as_posix())
    except ValueError:
        raise ValueError(
            f"The mangler turned {relative} into {mangled}, which is outside the TensorBoard folder. "
            "Return a relative path without '..'."
        ) from None
    return mangled


@contextlib.contextmanager
def unless_removed(file: LocalFile) -> Iterator[None]:
    """Ignore an error if the file has gone, because writers remove temporary files while we sync."""
    try:
        yield
    except Exception:
        if file.path.exists():
            raise


def retry_upload(upload: Callable[[], None]) -> None:
    """Make up to four tries, because `put_file` on S3 does not retry and there may be no later sync."""

    def should_retry(error: Exception, failures: int) -> bool:
        # The store has retried an OSError already, and a ValueError would happen again.
        return failures < 4 and not isinstance(error, OSError | ValueError)

    retry(upload, Backoff(first=0.1, longest=1.5, factor=4), should_retry=should_retry)


def part_key(key: str, offset: int) -> str:
    return f"{key}.{offset:015d}" if offset else key


class GrowingFile:
    """A stored event file that a running TensorBoard can follow.

    TensorBoard does not notice when a file is swapped for a longer one. So in a folder the file
    grows in place, and in a bucket each addition is an object that sorts after the one before.
    """

    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store = store
        self._key = key
        self._part_start = 0
        self.size = 0

    def append(self, data: bytes) -> None:
        """Add whole records. After a failure, call it again with data that begins the same."""
        if self._store.supports_append:
            self._append_in_place(data)
        else:
            self._store.put(part_key(self._key, self.size), data)
        self.size += len(data)

    def _append_in_place(self, data: bytes) -> None:
        try:
            self._store.write_at(part_key(self._key, self._part_start), self.size - self._part_start, data)
        except errors.ObjectNotFound:
            # The file was deleted. TensorBoard cannot read past a gap, so a new part begins here.
            self._part_start = self.size
            self._store.write_at(part_key(self._key, self.size), 0, data)
