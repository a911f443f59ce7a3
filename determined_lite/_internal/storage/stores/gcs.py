"""An ObjectStore on Google Cloud Storage."""

# Google's libraries are only partly annotated.
# mypy: allow-untyped-calls

import base64
import functools
import json
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import google.api_core.exceptions as api_errors
import google.auth
import google.auth.credentials
import google.auth.exceptions as auth_errors
import google.auth.transport.requests
import google.cloud.storage
import google_crc32c
import requests
import requests.adapters
import urllib3.exceptions

from determined_lite import errors
from determined_lite._internal.storage import parallel
from determined_lite._internal.storage.store import TEMPORARY_PREFIX, PartedUpload, Pieces, StoredObject
from determined_lite._internal.storage.stores.bucket import (
    CONNECT_TIMEOUT,
    READ_TIMEOUT,
    BucketStore,
    Failure,
    Page,
    failure_for_status,
)
from determined_lite._internal.storage.stores.parts import MemoryContent, split

MAX_COMPONENTS = 32

_TIMEOUT = (CONNECT_TIMEOUT, READ_TIMEOUT)
# We retry ourselves: the library's backoff draws from the global random generator.
_ONCE = {"retry": None, "timeout": _TIMEOUT}
_BROKEN_CONNECTION = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.HTTPError,
    auth_errors.TransportError,
    ConnectionError,
    TimeoutError,
)


class _Body:
    """Buffers as a request body of known length, which can be sent twice."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self._pieces))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._pieces)


def _crc32c(pieces: Pieces) -> str:
    value = google_crc32c.Checksum()
    for chunk in MemoryContent(pieces).chunks():
        value.update(bytes(chunk))
    return base64.b64encode(value.digest()).decode()


class GCSConnection:
    def __init__(self, bucket: str) -> None:
        credentials: google.auth.credentials.Credentials
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            credentials = google.auth.credentials.AnonymousCredentials()
        else:
            credentials, _ = google.auth.default(scopes=google.cloud.storage.Client.SCOPE)
        self.session = google.auth.transport.requests.AuthorizedSession(credentials)
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
        self.client = google.cloud.storage.Client(project=None, credentials=credentials, _http=self.session)
        # This cache only labels traces. Filling it starts a thread that would outlive the run.
        self.client._bucket_metadata_cache = None
        self.bucket = self.client.bucket(bucket)
        self.bucket_exists = False


class GCSStore(BucketStore[GCSConnection]):
    scheme = "gs"
    smallest_part = 16 << 20

    def __init__(self, bucket: str, prefix: str | None = None, temp_dir: str | None = None) -> None:
        super().__init__(bucket, prefix, temp_dir)

    @property
    def client(self) -> Any:
        return self.connection.client

    @property
    def config(self) -> dict[str, str | None]:
        return {"type": "gcs", "bucket": self.bucket, "prefix": self.prefix}

    def _connect(self, refused: GCSConnection | None) -> GCSConnection:
        return GCSConnection(self.bucket)

    def _classify(self, error: Exception) -> Failure:
        if isinstance(error, _BROKEN_CONNECTION):
            return Failure.TRANSIENT
        if isinstance(error, auth_errors.GoogleAuthError):
            return Failure.TRANSIENT if error.retryable else Failure.DENIED
        if isinstance(error, _NoBucket):
            return Failure.NO_BUCKET
        if isinstance(error, api_errors.NotFound):
            return self._what_is_missing(error)
        if isinstance(error, api_errors.BadRequest) and "crc32c" in str(error).lower():
            return Failure.TRANSIENT
        if isinstance(error, api_errors.GoogleAPICallError):
            return failure_for_status(error.code or 0)
        return Failure.OTHER

    def _is_answer(self, error: Exception) -> bool:
        return isinstance(error, api_errors.GoogleAPICallError)

    def _what_is_missing(self, error: Exception) -> Failure:
        if "bucket does not exist" in str(error):
            return Failure.NO_BUCKET
        if not self.connection.bucket_exists:
            # A missing object and bucket both give 404. A listing tells them apart with few permissions.
            next(self._pages(f"{self.name_of('.probe')}/", shallow=True))
        return Failure.NO_OBJECT

    def _put(self, connection: GCSConnection, name: str, pieces: Pieces, only_if_absent: bool) -> bool:
        # The library's own upload copies the data, and draws its boundary from the global random generator.
        boundary = os.urandom(16).hex()
        metadata = json.dumps({"name": name, "crc32c": _crc32c(pieces)})
        head = (
            f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{metadata}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        response = connection.session.post(
            f"{connection.client.api_endpoint}/upload/storage/v1{connection.bucket.path}/o",
            params={"uploadType": "multipart", **({"ifGenerationMatch": "0"} if only_if_absent else {})},
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            data=_Body([head.encode(), *pieces, f"\r\n--{boundary}--".encode()]),
            timeout=_TIMEOUT,
        )
        if only_if_absent and response.status_code == 412:
            return False
        if response.status_code == 404:
            raise _NoBucket
        _check(response)
        return True

    def _get(self, connection: GCSConnection, name: str, start: int, end: int | None) -> bytes:
        whole = start == 0 and end is None
        # The library's own download collects 8 KiB at a time.
        with connection.session.get(
            f"{connection.client.api_endpoint}/download/storage/v1{connection.bucket.blob(name).path}",
            params={"alt": "media"},
            headers={} if whole else {"Range": f"bytes={start}-{'' if end is None else end - 1}"},
            timeout=_TIMEOUT,
            stream=True,
        ) as response:
            if response.status_code == 416:
                return b""
            _check(response)
            response.raw.enforce_content_length = True
            return bytes(response.raw.read(decode_content=False))

    def _list(self, connection: GCSConnection, prefix: str, shallow: bool, token: str | None) -> Page:
        listing = connection.client.list_blobs(
            connection.bucket,
            prefix=prefix,
            delimiter="/" if shallow else None,
            page_token=token,
            fields="items(name,size,generation,crc32c),prefixes,nextPageToken",
            **_ONCE,
        )
        try:
            page = next(listing.pages)
        except api_errors.NotFound:
            raise _NoBucket from None
        connection.bucket_exists = True
        blobs = [*page]
        return Page(
            [StoredObject(blob.name, int(blob.size)) for blob in blobs],
            [*page.prefixes],
            listing.next_page_token,
            # Some emulators count generations in whole seconds.
            {blob.name: blob.generation and f"{blob.generation} {blob.crc32c}" for blob in blobs},
        )

    def _delete(self, connection: GCSConnection, name: str) -> None:
        connection.bucket.delete_blob(name, **_ONCE)

    def is_safe_in_url(self, name: str) -> bool:
        # A name is a single part of the URL here, its slashes escaped.
        return name not in (".", "..")

    def begin_upload(self, key: str) -> PartedUpload:
        return _Composite(self, self.name_of(key))

    def copy(self, source: str, target: str) -> None:
        origin, name = self.name_of(source), self.name_of(target)

        def step(connection: GCSConnection, token: str | None) -> str | None:
            token, _, _ = connection.bucket.blob(name).rewrite(connection.bucket.blob(origin), token, **_ONCE)
            return token

        token = None
        while token := self.call("copy", origin, functools.partial(step, token=token)):
            continue

    def compose(self, name: str, components: Sequence[str]) -> None:
        def join(connection: GCSConnection) -> None:
            blob = connection.bucket.blob(name)
            blob.content_type = "application/octet-stream"
            blob.compose([connection.bucket.blob(component) for component in components], **_ONCE)

        try:
            self.call("write", name, join)
        except errors.ObjectNotFound:
            raise errors.StorageError(
                f"Cannot write gs://{self.bucket}/{name}: a part was deleted."
            ) from None


class _NoBucket(Exception):
    pass


def _check(response: requests.Response) -> None:
    if response.status_code >= 300:
        raise api_errors.from_http_response(response)


class _Composite(PartedUpload):
    """Parts are hidden objects beside the final one, so deleting the folder removes them too."""

    def __init__(self, store: GCSStore, name: str) -> None:
        self._store = store
        self._name = name
        self._stem = posixpath.join(posixpath.dirname(name), TEMPORARY_PREFIX + os.urandom(8).hex())
        self._temporaries: list[str] = []

    def put_part(self, index: int, pieces: Pieces) -> None:
        self._temporaries.append(f"{self._stem}-{index}")
        self._store.put_name(f"{self._stem}-{index}", pieces)

    def complete(self, count: int) -> None:
        names = [f"{self._stem}-{index}" for index in range(count)]
        while len(names) > MAX_COMPONENTS:
            groups = {f"{names[a]}-joined": names[a:b] for a, b in split(len(names), MAX_COMPONENTS)}
            names = [*groups]
            self._temporaries += names
            joins = [functools.partial(self._store.compose, *group) for group in groups.items()]
            parallel.run_all(map(parallel.Task, joins), 16)
        self._store.compose(self._name, names)
        self.abort()

    def abort(self) -> None:
        self._store.delete_names(self._temporaries)
