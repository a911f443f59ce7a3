"""An ObjectStore on S3 or an S3-compatible server."""

import contextlib
import functools
import math
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import boto3
import botocore.exceptions as boto_errors
import urllib3.exceptions

from determined_lite import errors
from determined_lite._internal.storage import parallel
from determined_lite._internal.storage.store import PartedUpload, Pieces, StoredObject, UnfinishedWrite
from determined_lite._internal.storage.stores.bucket import BucketStore, Failure, Page, failure_for_status
from determined_lite._internal.storage.stores.parts import split
from determined_lite._internal.storage.stores.s3_connection import S3Connection, checksum, code_of, status_of
from determined_lite._internal.util import secrets

Result = TypeVar("Result")

# S3 copies at most 5 GiB in one request, and parts in parallel are faster well before that.
COPY_PART_SIZE = 256 << 20

_DENIED = ("AccessDenied", "ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch")
_TRANSIENT = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_NO_CREDENTIALS = (
    boto_errors.NoCredentialsError,
    boto_errors.PartialCredentialsError,
    boto_errors.CredentialRetrievalError,
    boto_errors.TokenRetrievalError,
    boto_errors.SSOError,
)
_BROKEN_CONNECTION = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    ConnectionError,
    TimeoutError,
)


def _unsupported(error: boto_errors.ClientError) -> bool:
    """Whether the server may have objected to a feature of the request."""
    return status_of(error) in (400, 405, 501) and code_of(error) not in (*_DENIED, *_TRANSIENT)


class S3Store(BucketStore[S3Connection]):
    scheme = "s3"

    def __init__(
        self,
        bucket: str,
        prefix: str | None = None,
        access_key: str | None = None,
        secret_key: str | None = None,
        endpoint_url: str | None = None,
        temp_dir: str | None = None,
    ) -> None:
        super().__init__(bucket, prefix, temp_dir)
        if bool(access_key) != bool(secret_key):
            raise ValueError("S3 storage needs both access_key and secret_key, or neither.")
        self._keys = (access_key, secret_key) if access_key and secret_key else None
        self._endpoint_url = endpoint_url or None
        self._takes_crc32 = True
        self._may_delete_versions = True
        self._last_versions: dict[str, str | None] = {}  # of the names that `rewrite` has written
        try:
            self.connection  # noqa: B018
        except (boto_errors.BotoCoreError, ValueError) as error:
            cause = secrets.mask_text(str(error))
            raise errors.StorageError(f"Cannot open {self.url}: {cause}. Check your AWS settings.") from None

    @property
    def client(self) -> Any:
        return self.connection.client

    @property
    def config(self) -> dict[str, str | None]:
        access_key, secret_key = self._keys or (None, None)
        return {
            "type": "s3",
            "bucket": self.bucket,
            "prefix": self.prefix,
            "access_key": access_key,
            "secret_key": secret_key,
            "endpoint_url": self._endpoint_url,
        }

    def _connect(self, refused: S3Connection | None) -> S3Connection:
        connect = functools.partial(S3Connection, self.bucket, self.prefix, self._endpoint_url, self._keys)
        if refused is None:
            return connect()
        if self._keys or refused.session is None:
            return refused
        # A session reads its credentials once. Those of a new one count if they come from the same place.
        profile, old = refused.session.profile_name, refused.session.get_credentials()
        session = boto3.Session(profile_name=None if profile == "default" else profile)
        new = session.get_credentials()
        return connect(session) if new and (old is None or old.method == new.method) else refused

    def _classify(self, error: Exception) -> Failure:
        if isinstance(error, boto_errors.ClientError):
            code = code_of(error)
            if code in ("NoSuchKey", "NoSuchBucket"):
                return Failure.NO_OBJECT if code == "NoSuchKey" else Failure.NO_BUCKET
            if code in _DENIED:
                return Failure.DENIED
            return Failure.TRANSIENT if code in _TRANSIENT else failure_for_status(status_of(error))
        if isinstance(error, _NO_CREDENTIALS):
            return Failure.DENIED
        return Failure.TRANSIENT if isinstance(error, _BROKEN_CONNECTION) else Failure.OTHER

    def _is_answer(self, error: Exception) -> bool:
        return isinstance(error, boto_errors.ClientError)

    def ask(self, action: str, name: str, operation: str, **arguments: Any) -> Any:
        """Call one of the boto3 client's methods on the bucket."""
        arguments["Bucket"] = self.bucket
        return self.call(action, name, lambda connection: getattr(connection.client, operation)(**arguments))

    def _checked(self, send: Callable[[bool], Result]) -> Result:
        """Call `send(True)` for CRC32, or on a server that rejects that, `send(False)` for MD5."""
        if self._takes_crc32:
            try:
                return send(True)
            except boto_errors.ClientError as error:
                if not _unsupported(error):
                    raise
        result = send(False)
        self._takes_crc32 = False
        return result

    def _put(self, connection: S3Connection, name: str, pieces: Pieces, only_if_absent: bool) -> bool:
        condition = {"IfNoneMatch": "*"} if only_if_absent else {}
        try:
            self._checked(lambda crc32: connection.put(name, pieces, **checksum(pieces, crc32), **condition))
        except boto_errors.ClientError as error:
            if only_if_absent and status_of(error) == 412:
                return False
            if only_if_absent and status_of(error) == 501:
                # Act as the servers that ignore the condition do, which the record looks out for.
                return self._put(connection, name, pieces, False)
            raise
        return True

    def _get(self, connection: S3Connection, name: str, start: int, end: int | None) -> bytes:
        return bytes(connection.get_range(name, start, end))

    def get_into(self, key: str, start: int, buffer: memoryview) -> bytes | memoryview:
        name, end = self.name_of(key), start + len(buffer)
        return self.call("read", name, lambda connection: connection.get_range(name, start, end, buffer))

    def _list(self, connection: S3Connection, prefix: str, shallow: bool, token: str | None) -> Page:
        options = {"Delimiter": "/" if shallow else None, "ContinuationToken": token}
        reply = connection.client.list_objects_v2(
            Bucket=self.bucket, Prefix=prefix, **{key: value for key, value in options.items() if value}
        )
        return Page(
            [StoredObject(item["Key"], item["Size"]) for item in reply.get("Contents", ())],
            [item["Prefix"] for item in reply.get("CommonPrefixes", ())],
            reply["NextContinuationToken"] if reply.get("IsTruncated") else None,
            {item["Key"]: item.get("ETag") for item in reply.get("Contents", ())},
        )

    def _delete(self, connection: S3Connection, name: str) -> None:
        connection.client.delete_object(Bucket=self.bucket, Key=name)

    def rewrite(self, key: str, data: bytes) -> None:
        """Delete the version that the last call wrote, because some servers take only 10,000 of a key."""
        name = self.name_of(key)

        def put(connection: S3Connection) -> str | None:
            return self._checked(
                lambda crc32: connection.put(name, [data], **checksum([data], crc32))
            ).version

        version = self.call("write", name, put)
        replaced, self._last_versions[name] = self._last_versions.get(name), version
        # While versioning is suspended, every write has the same version.
        if version and replaced and replaced != version and self._may_delete_versions:
            try:
                self.client.delete_object(Bucket=self.bucket, Key=name, VersionId=replaced)
            except (boto_errors.BotoCoreError, boto_errors.ClientError) as error:
                self._may_delete_versions = self._classify(error) is Failure.TRANSIENT

    def put_file(self, path: pathlib.Path, key: str) -> None:
        """Call `client.upload_file`, and let its errors through."""
        connection = self.connection
        try:
            connection.client.upload_file(str(path), self.bucket, self.name_of(key))
        except RuntimeError:
            if threading.main_thread().is_alive():
                raise
            # boto3's thread pool takes no work while the interpreter exits.
            self.put(key, path.read_bytes())
        except Exception as error:
            if any(code in str(error) for code in _DENIED):
                self.renew(connection)
            raise

    def begin_upload(self, key: str) -> "_Multipart":
        name = self.name_of(key)

        def begin(connection: S3Connection, crc32: bool) -> _Multipart:
            algorithm = {"ChecksumAlgorithm": "CRC32"} if crc32 else {}
            reply = connection.client.create_multipart_upload(Bucket=self.bucket, Key=name, **algorithm)
            # A server that does not repeat the algorithm does not know it.
            return _Multipart(self, name, reply["UploadId"], crc32 and "ChecksumAlgorithm" in reply)

        return self.call(
            "write", name, lambda connection: self._checked(functools.partial(begin, connection))
        )

    def copy(self, source: str, target: str) -> None:
        origin, name = {"Bucket": self.bucket, "Key": self.name_of(source)}, self.name_of(target)
        size = self.size_of(origin["Key"])
        if size <= COPY_PART_SIZE:
            self.ask("copy", origin["Key"], "copy_object", Key=name, CopySource=origin)
            return
        upload = _Multipart(
            self, name, self.ask("write", name, "create_multipart_upload", Key=name)["UploadId"]
        )
        parts = split(size, max(COPY_PART_SIZE, math.ceil(size / 10_000)))
        copies = [functools.partial(upload.copy_part, i, origin, *part) for i, part in enumerate(parts)]
        try:
            parallel.run_all(map(parallel.Task, copies), 16)
            upload.complete(len(parts))
        except BaseException:
            with contextlib.suppress(errors.StorageError):
                upload.abort()
            raise

    def size_of(self, name: str) -> int:
        def head(connection: S3Connection) -> int:
            try:
                return int(connection.client.head_object(Bucket=self.bucket, Key=name)["ContentLength"])
            except boto_errors.ClientError:
                # The answer to HEAD has no body to tell a missing object from a missing bucket.
                self._get(connection, name, 0, 1)
                raise

        return self.call("read", name, head)

    def delete_names(self, names: Sequence[str]) -> None:
        batches = [names[start : start + 1000] for start in range(0, len(names), 1000)]
        parallel.run_all(
            [parallel.Task(functools.partial(self._delete_batch, batch)) for batch in batches], 4
        )

    def _delete_batch(self, names: Sequence[str]) -> None:
        def delete(connection: S3Connection) -> Sequence[str]:
            request = {"Objects": [{"Key": name} for name in names], "Quiet": True}
            try:
                reply = connection.client.delete_objects(Bucket=self.bucket, Delete=request)
            except boto_errors.ClientError as error:
                if _unsupported(error):
                    return names
                raise
            return [item["Key"] for item in reply.get("Errors", ())]

        # One at a time, what is left gets retries and a proper error.
        super().delete_names(self.call("delete", names[0], delete))

    def delete_tree(self, prefix: str) -> None:
        super().delete_tree(prefix)
        for upload in [*self._unfinished_uploads(f"{self.name_of(prefix)}/")]:
            # Aborting needs a permission of its own, without which deleting is still worth having.
            with contextlib.suppress(errors.NoDirectStorageAccess):
                upload.abort()

    def list_unfinished(self, prefix: str) -> Iterator[UnfinishedWrite]:
        folder = f"{self.name_of(prefix)}/"
        for upload in self._unfinished_uploads(folder):
            key = f"{prefix}/{upload.name[len(folder) :]}"
            yield UnfinishedWrite(key, upload.stored_size(), time.time(), upload.abort)

    def _unfinished_uploads(self, folder: str) -> Iterator["_Multipart"]:
        def page(connection: S3Connection, /, **arguments: str) -> dict[str, Any]:
            try:
                return dict(connection.client.list_multipart_uploads(Bucket=self.bucket, **arguments))
            except boto_errors.ClientError as error:
                if _unsupported(error) or status_of(error) == 403:
                    return {}
                raise

        reply = self.call("list", folder, functools.partial(page, Prefix=folder))
        scope = {"Prefix": folder}
        if "minio" in reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("server", "").lower():
            # MinIO takes the prefix as a whole key.
            reply, scope = self.call("list", folder, page), {}
        while True:
            for item in reply.get("Uploads", ()):
                if item["Key"].startswith(folder):
                    yield _Multipart(self, item["Key"], item["UploadId"])
            if not reply.get("IsTruncated"):
                return
            after = {"KeyMarker": reply["NextKeyMarker"], "UploadIdMarker": reply["NextUploadIdMarker"]}
            reply = self.call("list", folder, functools.partial(page, **scope, **after))


class _Multipart(PartedUpload):
    def __init__(self, store: S3Store, name: str, upload_id: str, crc32: bool = False) -> None:
        self._store = store
        self._name = name
        self._id = upload_id
        self._crc32 = crc32
        self._parts: dict[int, dict[str, Any]] = {}
        self._sizes: dict[int, int] = {}

    @property
    def name(self) -> str:
        return self._name

    def stored_size(self) -> int:
        """The bytes that the server holds. 0 if it will not say, or the upload is over."""

        def count(connection: S3Connection) -> int:
            pages = connection.client.get_paginator("list_parts").paginate(
                Bucket=self._store.bucket, Key=self._name, UploadId=self._id
            )
            try:
                return sum(part["Size"] for page in pages for part in page.get("Parts", ()))
            except boto_errors.ClientError as error:
                if _unsupported(error) or status_of(error) in (403, 404):
                    return 0
                raise

        return self._store.call("list", self._name, count)

    def put_part(self, index: int, pieces: Pieces) -> None:
        check = checksum(pieces, self._crc32)
        arguments = {"UploadId": self._id, "PartNumber": index + 1, **check}
        part = self._store.call("write", self._name, lambda link: link.put(self._name, pieces, **arguments))
        self._parts[index] = {"PartNumber": index + 1, "ETag": part.etag, **(check if self._crc32 else {})}
        self._sizes[index] = sum(map(len, pieces))

    def copy_part(self, index: int, origin: dict[str, str], start: int, end: int) -> None:
        reply = self._store.ask(
            "copy",
            origin["Key"],
            "upload_part_copy",
            Key=self._name,
            UploadId=self._id,
            PartNumber=index + 1,
            CopySource=origin,
            CopySourceRange=f"bytes={start}-{end - 1}",
        )
        self._parts[index] = {"PartNumber": index + 1, "ETag": reply["CopyPartResult"]["ETag"]}
        self._sizes[index] = end - start

    def complete(self, count: int) -> None:
        attempts = 0

        def finish(connection: S3Connection) -> None:
            nonlocal attempts
            attempts += 1
            parts = {"Parts": [self._parts[index] for index in range(count)]}
            try:
                connection.client.complete_multipart_upload(
                    Bucket=self._store.bucket, Key=self._name, UploadId=self._id, MultipartUpload=parts
                )
            except boto_errors.ClientError as error:
                # An earlier attempt may have succeeded, with its answer lost.
                repeated = attempts > 1 and code_of(error) == "NoSuchUpload"
                if not repeated or self._store.size_of(self._name) != sum(self._sizes.values()):
                    raise

        self._store.call("write", self._name, finish)

    def abort(self) -> None:
        def drop(connection: S3Connection) -> None:
            try:
                connection.client.abort_multipart_upload(
                    Bucket=self._store.bucket, Key=self._name, UploadId=self._id
                )
            except boto_errors.ClientError as error:
                if code_of(error) != "NoSuchUpload":
                    raise

        self._store.call("abort the upload of", self._name, drop)
