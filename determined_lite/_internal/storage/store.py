"""The one interface through which checkpoints, event files and the record reach storage."""

import abc
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple

from determined_lite._internal.storage.outages import Outages

# Unfinished writes carry this name, and listings leave them out.
TEMPORARY_PREFIX = ".det-lite-tmp-"

Pieces = Sequence[bytes | memoryview]


class StoredObject(NamedTuple):
    key: str
    size: int


class UnfinishedWrite(NamedTuple):
    """A temporary file or a multipart upload. Discarding one that is still going on makes it fail."""

    key: str
    size: int
    modified: float  # at the latest
    discard: Callable[[], None]


def check_key(key: str) -> str:
    """Return `key` if it stays under the root on every store. A final `/` marks a folder."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.removesuffix("/").split("/")):
        raise ValueError(f"{key!r} is not a relative path inside the storage root")
    return key


def check_name(name: object, what: str) -> str:
    """Return `name` if it can be one folder of its own directly under another."""
    if not isinstance(name, str):
        raise TypeError(f"a {what} must be a string, not {type(name).__name__}")
    if not name.strip():
        problem = "it is empty"
    elif ".." in name or "/" in name or "\\" in name:
        problem = "it contains '..' or a slash"
    elif name.startswith(".") or name != name.strip():
        problem = "it starts with a dot, or starts or ends with a space"
    elif not name.isprintable():
        problem = "it contains a control character"
    elif len(name.encode()) > 200:
        problem = "it is longer than 200 bytes"
    else:
        return name
    raise ValueError(f"{name!r} is not a valid {what}: {problem}. Give a plain name, as for one folder.")


class PartedUpload(abc.ABC):
    """One object that is being uploaded in parts. Nothing shows under its key before `complete`."""

    @abc.abstractmethod
    def put_part(self, index: int, pieces: Pieces) -> None:
        """Send part `index`, counted from 0. Several threads call this at once."""

    @abc.abstractmethod
    def complete(self, count: int) -> None:
        """Join the first `count` parts into the object."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Drop the parts sent so far."""


class ObjectStore(abc.ABC):
    """Bytes under `/`-separated keys. Safe to use from several threads and after a fork.

    A write is atomic, and durable when it returns. A prefix matches whole path segments and has no
    final `/`. Every failure is a `StorageError`; only a definite absence is `ObjectNotFound`.
    """

    # Where this store's files are staged, if its config says so.
    temp_dir: str | None = None
    # Where the root is on this machine, if the store is a folder.
    local_root: pathlib.Path | None = None
    # Whether an object can grow in place, through `write_at`.
    supports_append = False
    # Whether `copy` costs less than writing the object again.
    server_side_copy = True
    # For how many seconds one machine may not see what another has written.
    visibility_lag = 0.0
    # How many small requests are worth making at once.
    parallel_requests = 16
    # Only a bucket has outages that are waited out.
    outages: Outages | None = None

    @property
    @abc.abstractmethod
    def url(self) -> str:
        """The root, as users would write it. It holds no secret."""

    @property
    def config(self) -> dict[str, str | None]:
        """The Determined config that opens this store again, secrets included."""
        raise TypeError(f"{type(self).__name__} cannot be opened from another process")

    @abc.abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write or replace an object."""

    @abc.abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless it exists. Of several racing callers, one gets True.

        A retried request can return False because its own earlier try succeeded.
        """

    @abc.abstractmethod
    def put_file(self, path: pathlib.Path, key: str) -> None:
        """Write or replace an object from a local file. On S3 it is tried only once."""

    @abc.abstractmethod
    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        """Read `object[start:end]`."""

    @abc.abstractmethod
    def list(self, prefix: str) -> Iterator[StoredObject]:
        """Every object under `prefix` at any depth, in no set order. Empty folders are included."""

    @abc.abstractmethod
    def list_names(self, prefix: str) -> Iterator[str]:
        """The names of the objects and folders directly under `prefix`, in no set order."""

    @abc.abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Copy an object without passing it through this machine's network, where that is possible."""

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object. A missing one is no error. Its emptied folder may stay listed."""

    @abc.abstractmethod
    def delete_tree(self, prefix: str) -> None:
        """Remove everything under `prefix`, unfinished writes included. A missing one is no error."""

    def list_unfinished(self, prefix: str) -> Iterator[UnfinishedWrite]:
        """The writes under `prefix` that `list` leaves out, as far as the store shows them."""
        return iter(())

    def delete_many(self, keys: Sequence[str]) -> None:
        """Remove objects that `list` returned."""
        # Backwards, a folder comes after what it holds.
        for key in sorted(keys, reverse=True):
            self.delete(key)

    def versions(self, prefix: str) -> dict[str, str]:
        """For each key under `prefix`, a text that changes when the object does. A folder has none."""
        return {}

    def get_into(self, key: str, start: int, buffer: memoryview) -> bytes | memoryview:
        """Like `get`, for as many bytes as `buffer` takes. A memoryview as the result is part of `buffer`."""
        return self.get(key, start, start + len(buffer))

    def rewrite(self, key: str, data: bytes) -> None:
        """Like `put`, for an object that is replaced every few seconds and whose old versions are useless."""
        self.put(key, data)

    def put_pieces(self, key: str, pieces: Pieces) -> None:
        """Like `put`, for data that lies in several buffers."""
        self.put(key, b"".join(pieces))

    def part_size(self, size: int) -> int:
        """How many bytes of an object of `size` go in one request. If not all, `begin_upload` is used."""
        return size

    def begin_upload(self, key: str) -> PartedUpload:
        raise NotImplementedError(f"{type(self).__name__} takes no uploads in parts")

    def write_at(self, key: str, offset: int, data: bytes) -> None:
        """Replace an object's bytes from `offset` on. It is durable, but not atomic.

        Only an offset of 0 creates the object. With any other, a missing one is `ObjectNotFound`.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot change an object in place")

    def open_write(self, key: str) -> AbstractContextManager[BinaryIO]:
        """A file that replaces `key` when the block ends. Only a store that is a folder has this.

        The caller makes the parent folder and syncs it, so that many files share one sync.
        """
        raise NotImplementedError(f"{type(self).__name__} takes only whole objects")

    def root_is_missing(self) -> bool:
        """Whether the root is known to be absent. It makes no request, so a bucket says False."""
        return False

    def has_folder(self, prefix: str) -> bool:
        """Whether `prefix` exists apart from the objects under it. In a bucket it never does."""
        return False

    def make_public_root(self) -> None:  # noqa: B027
        """Create a missing root that all users can write in. A bucket has its own access rules."""

    def share_folders(self, prefixes: Iterable[str]) -> None:  # noqa: B027
        """Let all who can write in the root write under these prefixes. A bucket needs nothing for that."""

    def local_path(self, key: str) -> pathlib.Path | None:
        """Where `key` is on this machine, if the store is a folder."""
        return None
