"""What the stores on S3, GCS and Azure share: keys, retries, renewed credentials and errors."""

import abc
import enum
import functools
import math
import os
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from determined_lite import errors
from determined_lite._internal.storage import parallel
from determined_lite._internal.storage.outages import Outages
from determined_lite._internal.storage.paths import normalize_prefix
from determined_lite._internal.storage.store import (
    TEMPORARY_PREFIX,
    ObjectStore,
    Pieces,
    StoredObject,
    UnfinishedWrite,
    check_key,
)
from determined_lite._internal.storage.stores.parts import upload_file
from determined_lite._internal.util import secrets
from determined_lite._internal.util.retry import Backoff, retry
from determined_lite._internal.util.variables import read_seconds

Connection = TypeVar("Connection")
Result = TypeVar("Result")

CONNECT_TIMEOUT = 10
READ_TIMEOUT = 60

_MIN_TRIES = 3
_BACKOFF = Backoff(first=0.2, longest=5.0, jitter=0.75)
_MAX_PARTS = 10_000
_connecting = threading.RLock()


def _reset_after_fork() -> None:
    global _connecting
    _connecting = threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)


class Failure(enum.Enum):
    NO_OBJECT = enum.auto()
    NO_BUCKET = enum.auto()
    DENIED = enum.auto()
    TRANSIENT = enum.auto()
    OTHER = enum.auto()


class Page(NamedTuple):
    """Part of a listing, by names from the top of the bucket."""

    objects: list[StoredObject]
    folders: list[str]
    next_token: str | None
    versions: dict[str, str | None]  # of the objects


def failure_for_status(status: int) -> Failure:
    if status in (401, 403):
        return Failure.DENIED
    return Failure.TRANSIENT if status in (408, 429) or (status >= 500 and status != 501) else Failure.OTHER


class BucketStore(ObjectStore, Generic[Connection]):
    """A store under a prefix of a bucket. A key is relative to the prefix; a name is not."""

    scheme: str
    outages: Outages
    smallest_part = 8 << 20

    def __init__(self, bucket: str, prefix: str | None, temp_dir: str | None) -> None:
        if not isinstance(bucket, str) or not bucket.strip():
            raise ValueError(f"{self.scheme}:// storage needs the name of a bucket, not {bucket!r}")
        if "/" in bucket and not bucket.startswith("arn:"):
            raise ValueError(f"{secrets.mask_text(bucket)!r} is no bucket name. Give the folder as a prefix.")
        self.bucket = bucket
        self.prefix = normalize_prefix(prefix)
        self.temp_dir = temp_dir
        self._retry_seconds = read_seconds(os.environ, "DET_LITE_STORAGE_RETRY_SECONDS", 60)
        self._connected: tuple[int, Connection] | None = None
        self._has_answered = False
        self.outages = Outages()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connected": None, "outages": Outages()}

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")

    @property
    @abc.abstractmethod
    def client(self) -> Any:
        """The client library's own client."""

    @abc.abstractmethod
    def _connect(self, refused: Connection | None) -> Connection:
        """Make a client. `refused` is the last one, if its credentials were turned down."""

    @abc.abstractmethod
    def _classify(self, error: Exception) -> Failure: ...

    @abc.abstractmethod
    def _is_answer(self, error: Exception) -> bool:
        """Whether the error is the server's reply, and not a failure to reach the server."""

    @abc.abstractmethod
    def _put(self, connection: Connection, name: str, pieces: Pieces, only_if_absent: bool) -> bool: ...

    @abc.abstractmethod
    def _get(self, connection: Connection, name: str, start: int, end: int | None) -> bytes: ...

    @abc.abstractmethod
    def _list(self, connection: Connection, prefix: str, shallow: bool, token: str | None) -> Page: ...

    @abc.abstractmethod
    def _delete(self, connection: Connection, name: str) -> None: ...

    @property
    def connection(self) -> Connection:
        """This process's client: a forked child must not use its parent's sockets."""
        connected = self._connected
        if connected is None or connected[0] != os.getpid():
            with _connecting:
                connected = self._connected
                if connected is None or connected[0] != os.getpid():
                    connected = self._connected = (os.getpid(), self._connect(None))
        return connected[1]

    def renew(self, refused: Connection) -> None:
        """Read credentials afresh, unless another thread just has."""
        with _connecting:
            if self.connection is refused:
                self._connected = (os.getpid(), self._connect(refused))

    def name_of(self, key: str) -> str:
        try:
            check_key(key).encode()
        except UnicodeEncodeError:
            raise errors.StorageError(f"{key!r} cannot be in a bucket: it is not UTF-8. Rename it.") from None
        return f"{self.prefix}/{key}" if self.prefix else key

    def call(self, action: str, name: str, request: Callable[[Connection], Result]) -> Result:
        """Make a request that is safe to repeat. Transient failures are retried until the deadline."""
        deadline = time.monotonic() + self._retry_seconds
        tries, renewed = 0, False

        def send() -> Result:
            nonlocal tries, renewed
            tries += 1
            connection = None
            try:
                connection = self.connection
                return request(connection)
            except Exception as error:
                if renewed or self._failure_of(error) is not Failure.DENIED:
                    raise
            # The credentials may have expired, so they are read again, once.
            renewed = True
            if connection is not None:
                self.renew(connection)
            return request(self.connection)

        def should_retry(error: Exception, failures: int) -> bool:
            self._has_answered |= self._is_answer(error)
            if self._failure_of(error) is not Failure.TRANSIENT:
                return False
            watched.failure = type(error).__name__
            # An address that has never answered is more likely wrong than busy.
            in_time = self._has_answered and time.monotonic() < deadline
            return failures < _MIN_TRIES or self.outages.should_retry(watched, usually=in_time)

        try:
            with self.outages.watching() as watched:
                result = retry(send, _BACKOFF, should_retry=should_retry, wait=parallel.pause)
        except errors.Error:
            raise
        except Exception as error:
            failure = self._classify(error)
            raise self._explain(failure, action, name, error, tries) from None
        self._has_answered = True
        self.outages.note_answer()
        return result

    def _failure_of(self, error: Exception) -> Failure:
        """Our own errors come from a nested call, which has been retried already."""
        return Failure.OTHER if isinstance(error, errors.Error) else self._classify(error)

    def _explain(
        self, failure: Failure, action: str, name: str, error: Exception, tries: int
    ) -> errors.StorageError:
        # The cause is given as masked text and not chained: its URL may carry a signature.
        url = f"{self.scheme}://{self.bucket}/{name}"
        cause = secrets.mask_text(f"{type(error).__name__}: {error}").splitlines()[0].rstrip(".")
        if failure is Failure.NO_OBJECT:
            return errors.ObjectNotFound(f"{url} does not exist")
        if failure is Failure.NO_BUCKET:
            return errors.StorageError(
                f"Cannot {action} {url}: the bucket {self.bucket!r} does not exist. "
                "Create it, or check its name."
            )
        if failure is Failure.DENIED:
            return errors.NoDirectStorageAccess(
                f"Cannot {action} {url}: {cause}. Check your credentials and their permissions."
            )
        if failure is Failure.TRANSIENT:
            cause += f" (tried {tries} times). "
            if self._is_answer(error):
                cause += "The server is busy or failing. Raise DET_LITE_STORAGE_RETRY_SECONDS to wait longer"
            else:
                cause += "Check the endpoint and the network"
        return errors.StorageError(f"Cannot {action} {url}: {cause}.")

    def part_size(self, size: int) -> int:
        if size <= 2 * self.smallest_part:
            return size
        return max(self.smallest_part, math.ceil(size / _MAX_PARTS))

    def put(self, key: str, data: bytes) -> None:
        self.put_pieces(key, [data])

    def put_pieces(self, key: str, pieces: Pieces) -> None:
        self.put_name(self.name_of(key), pieces)

    def put_name(self, name: str, pieces: Pieces) -> None:
        self.call("write", name, lambda connection: self._put(connection, name, pieces, False))

    def put_file(self, path: pathlib.Path, key: str) -> None:
        # A missing file is a FileNotFoundError here, as on the other stores.
        path.stat()
        upload_file(self, key, path)

    def create(self, key: str, data: bytes) -> bool:
        name = self.name_of(key)
        return self.call("write", name, lambda connection: self._put(connection, name, [data], True))

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        name = self.name_of(key)
        if end is not None and end <= start:
            # HTTP has no empty range, and a missing object must still be noticed.
            return self.get(key, start, start + 1)[:0]
        return self.call("read", name, lambda connection: self._get(connection, name, start, end))

    def _pages(self, prefix: str, shallow: bool) -> Iterator[Page]:
        return self.pages_from(
            prefix, lambda connection, token: self._list(connection, prefix, shallow, token)
        )

    def pages_from(self, prefix: str, fetch: Callable[[Connection, str | None], Page]) -> Iterator[Page]:
        def page_at(token: str | None) -> Page:
            return self.call("list", prefix, lambda connection: fetch(connection, token))

        page = page_at(None)
        yield page
        while page.next_token:
            page = page_at(page.next_token)
            yield page

    def list_names(self, prefix: str) -> Iterator[str]:
        folder = f"{self.name_of(prefix)}/"
        seen = {""}
        for page in self._pages(folder, shallow=True):
            for name in [*(item.key for item in page.objects), *page.folders]:
                child = name[len(folder) :].removesuffix("/")
                if child not in seen and not child.startswith(TEMPORARY_PREFIX):
                    seen.add(child)
                    yield child

    def list(self, prefix: str) -> Iterator[StoredObject]:
        folder = f"{self.name_of(prefix)}/"
        for page in self._pages(folder, shallow=False):
            for name, size in page.objects:
                if name != folder and f"/{TEMPORARY_PREFIX}" not in name[len(folder) - 1 :]:
                    yield StoredObject(f"{prefix}/{name[len(folder) :]}", size)

    def list_unfinished(self, prefix: str) -> Iterator[UnfinishedWrite]:
        folder = f"{self.name_of(prefix)}/"
        for page in self._pages(folder, shallow=False):
            for name, size in page.objects:
                if f"/{TEMPORARY_PREFIX}" in name[len(folder) - 1 :]:
                    discard = functools.partial(self.delete_name, name)
                    yield UnfinishedWrite(f"{prefix}/{name[len(folder) :]}", size, time.time(), discard)

    def versions(self, prefix: str) -> dict[str, str]:
        folder = f"{self.name_of(prefix)}/"
        return {
            f"{prefix}/{name[len(folder) :]}": version
            for page in self._pages(folder, shallow=False)
            for name, version in page.versions.items()
            if version
        }

    def delete(self, key: str) -> None:
        self.delete_name(self.name_of(key))

    def is_safe_in_url(self, name: str) -> bool:
        # HTTP clients and proxies resolve these parts, which would address another object.
        return not {".", ".."} & {*name.split("/")}

    def delete_name(self, name: str) -> None:
        if not self.is_safe_in_url(name):
            raise errors.StorageError(f"Cannot safely delete {name!r} from {self.url}. Remove it by hand.")
        try:
            self.call("delete", name, lambda connection: self._delete(connection, name))
        except errors.ObjectNotFound:
            return

    def delete_many(self, keys: Sequence[str]) -> None:
        self.delete_names([f"{self.prefix}/{key}" if self.prefix else key for key in keys])

    def delete_names(self, names: Sequence[str]) -> None:
        parallel.run_all([parallel.Task(functools.partial(self.delete_name, name)) for name in names], 32)

    def delete_tree(self, prefix: str) -> None:
        pages = self._pages(f"{self.name_of(prefix)}/", shallow=False)
        self.delete_names([item.key for page in pages for item in page.objects])
