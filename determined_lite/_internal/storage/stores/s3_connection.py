"""One process's link to an S3 bucket: boto3's client, and the direct client for object data."""

import base64
import hashlib
import threading
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import boto3
import botocore.config
import botocore.credentials
import botocore.exceptions
import urllib3

from determined_lite._internal.storage.store import Pieces
from determined_lite._internal.storage.stores.bucket import (
    CONNECT_TIMEOUT,
    READ_TIMEOUT,
    Failure,
    failure_for_status,
)
from determined_lite._internal.storage.stores.s3_direct import DirectClient, Reply

# How boto3's arguments appear in a request.
_HEADERS = {
    "ChecksumCRC32": "x-amz-checksum-crc32",
    "ContentMD5": "content-md5",
    "IfNoneMatch": "if-none-match",
    "Range": "range",
}
_QUERY = {"PartNumber": "partNumber", "UploadId": "uploadId"}
_MAX_UNANSWERED = 100


class Written(NamedTuple):
    etag: str | None
    version: str | None  # only in a bucket that keeps versions


def status_of(error: botocore.exceptions.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def code_of(error: botocore.exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def checksum(pieces: Pieces, crc32: bool) -> dict[str, str]:
    """The argument that lets the server check an upload. MD5 is much slower, but every server takes it."""
    if crc32:
        value = 0
        for piece in pieces:
            value = zlib.crc32(piece, value)
        return {"ChecksumCRC32": base64.b64encode(value.to_bytes(4, "big")).decode()}
    md5 = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        md5.update(piece)
    return {"ContentMD5": base64.b64encode(md5.digest()).decode()}


def _client_config() -> botocore.config.Config:
    return botocore.config.Config(
        connect_timeout=CONNECT_TIMEOUT,
        read_timeout=READ_TIMEOUT,
        max_pool_connections=64,
        # We retry ourselves: botocore's backoff draws from the global random generator.
        retries={"mode": "standard", "total_max_attempts": 1},
        # The default sends trailing checksums, which many S3-compatible servers reject.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )


class S3Connection:
    def __init__(
        self,
        bucket: str,
        prefix: str,
        endpoint_url: str | None,
        keys: tuple[str, str] | None,
        session: boto3.Session | None = None,
    ) -> None:
        """Without `session`, boto3's default one is used."""
        access_key, secret_key = keys or (None, None)
        self.client = (session or boto3).client(
            "s3",
            endpoint_url=endpoint_url,
            aws_access_key_id=access_key,
            aws_secret_access_key=secret_key,
            config=_client_config(),
        )
        self.session = session or boto3.DEFAULT_SESSION
        self._bucket = bucket
        self._prefix = prefix
        self._keys = keys
        self._direct: DirectClient | None = None
        self._probed = False
        self._probing = threading.Lock()
        self._unanswered = 0

    def get_range(
        self, name: str, start: int, end: int | None, into: memoryview | None = None
    ) -> bytes | memoryview:
        if start == 0 and end is None:
            return self._get(name, into)
        try:
            return self._get(name, into, Range=f"bytes={start}-{'' if end is None else end - 1}")
        except botocore.exceptions.ClientError as error:
            if status_of(error) == 416:
                return b""
            raise

    def _get(self, name: str, into: memoryview | None, **arguments: Any) -> bytes | memoryview:
        reply = self._ask_directly("GET", name, arguments, (), into)
        if reply is not None and reply.status in (200, 206):
            return reply.body
        try:
            data: bytes = self.client.get_object(Bucket=self._bucket, Key=name, **arguments)["Body"].read()
        except botocore.exceptions.ClientError as error:
            # Ceph refuses to read a missing key if the permission to list is limited to a prefix.
            if code_of(error) == "AccessDenied" and not self._is_listed(name):
                raise _client_error("GET", 404, "NoSuchKey") from None
            raise
        self._note_miss(reply)
        return data

    def put(self, name: str, pieces: Pieces, **arguments: Any) -> Written:
        """Send an object, or with `UploadId` a part of one."""
        reply = self._ask_directly("PUT", name, arguments, pieces)
        if reply is not None and reply.status == 200:
            return Written(reply.etag, reply.version)
        send = self.client.upload_part if "UploadId" in arguments else self.client.put_object
        answer = send(Bucket=self._bucket, Key=name, Body=b"".join(pieces), **arguments)
        self._note_miss(reply)
        return Written(answer.get("ETag"), answer.get("VersionId"))

    def _is_listed(self, name: str) -> bool:
        # A name sorts before all longer names that begin with it.
        listing = self.client.list_objects_v2(Bucket=self._bucket, Prefix=name, MaxKeys=1)
        found = [item["Key"] for item in listing.get("Contents", ())]
        return name in found or (not found and bool(listing.get("IsTruncated")))

    def _ask_directly(
        self,
        method: str,
        name: str,
        arguments: Mapping[str, Any],
        body: Pieces,
        into: memoryview | None = None,
    ) -> Reply | None:
        if not self._probed:
            with self._probing:
                if not self._probed:
                    self._direct, self._probed = self._probe(), True
        direct = self._direct
        if direct is None:
            return None
        query = {_QUERY[key]: str(value) for key, value in arguments.items() if key in _QUERY}
        headers = {_HEADERS[key]: value for key, value in arguments.items() if key not in _QUERY}
        reply = direct.request(method, name, query, headers, body, into)
        if reply is not None:
            self._unanswered = 0
            _raise_if_definite(method, reply)
        return reply

    def _note_miss(self, reply: Reply | None) -> None:
        """boto3 succeeded where the direct client failed, so this server may need boto3."""
        self._unanswered += 1
        if reply is not None or self._unanswered > _MAX_UNANSWERED:
            self._direct = None

    def _probe(self) -> DirectClient | None:
        """Watch boto3 make one request, to learn where the bucket is after all settings and redirects."""
        me, sent, answers = threading.get_ident(), [], []

        def on_send(request: Any, **_: Any) -> None:
            if threading.get_ident() == me:
                sent.append(request)

        def on_answer(http_response: Any, **_: Any) -> None:
            if threading.get_ident() == me:
                answers.append(http_response)

        watchers: dict[str, object] = {
            "before-send.s3.ListObjectsV2": on_send,
            "after-call.s3.ListObjectsV2": on_answer,
        }
        for event, watcher in watchers.items():
            self.client.meta.events.register(event, watcher)
        try:
            self.client.list_objects_v2(
                Bucket=self._bucket, Prefix=f"{self._prefix}/.probe".lstrip("/"), MaxKeys=1
            )
        except botocore.exceptions.ClientError as error:
            if failure_for_status(status_of(error)) is Failure.TRANSIENT or code_of(error) == "NoSuchBucket":
                raise
            return None
        finally:
            for event, watcher in watchers.items():
                self.client.meta.events.unregister(event, watcher)
        # An answer that did not come over the network is a mock's, and its address must not be contacted.
        if not sent or not answers or not isinstance(answers[-1].raw, urllib3.HTTPResponse):
            return None
        if self._keys:
            credentials = botocore.credentials.Credentials(*self._keys)
        else:
            credentials = self.session and self.session.get_credentials()
        authorization = sent[-1].headers.get("Authorization", "")
        if isinstance(authorization, bytes):
            authorization = authorization.decode()
        return DirectClient.imitating(sent[-1].url, authorization, credentials)


def _raise_if_definite(method: str, reply: Reply) -> None:
    """Raise boto3's error for a reply that would be the same if boto3 sent the request."""
    if reply.status == 404 and b"<Code>NoSuchKey</Code>" in bytes(reply.body):
        code = "NoSuchKey"
    elif reply.status in (412, 416) or failure_for_status(reply.status) is Failure.TRANSIENT:
        code = str(reply.status)
    else:
        return
    raise _client_error(method, reply.status, code)


def _client_error(method: str, status: int, code: str) -> Exception:
    details = {"Code": code, "Message": f"the server answered {status}"}
    response = {"Error": details, "ResponseMetadata": {"HTTPStatusCode": status}}
    error: Exception = botocore.exceptions.ClientError(response, f"{method.title()}Object")
    return error
