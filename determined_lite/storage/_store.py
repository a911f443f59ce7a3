"""The one interface through which checkpoints, event files and the record reach storage."""

import abc
import pathlib
from collections.abc import Iterator
from typing import NamedTuple


class StoredObject(NamedTuple):
    key: str
    size: int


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


class ObjectStore(abc.ABC):
    """Bytes under `/`-separated keys. Safe to use from several threads and after a fork.

    A write is atomic, and durable when it returns. A prefix matches whole path segments and has no
    final `/`. Every failure is a `StorageError`; only a definite absence is `ObjectNotFound`.
    """

    @property
    @abc.abstractmethod
    def url(self) -> str:
        """The root, as users would write it. It holds no secret."""

    @abc.abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """Write or replace an object."""

    @abc.abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write an object unless it exists. Of several racing callers, one gets True.

        A retried request can meet its own earlier success and return False.
        """

    @abc.abstractmethod
    def put_file(self, path: pathlib.Path, key: str) -> None:
        """Write or replace an object from a local file, in the client library's plainest way."""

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
        """Remove an object. A missing one is no error."""

    @abc.abstractmethod
    def delete_tree(self, prefix: str) -> None:
        """Remove everything under `prefix`, unfinished writes included. A missing one is no error."""

    def local_path(self, key: str) -> pathlib.Path | None:
        """Where `key` is on this machine, if the store is a folder."""
        return None
