"""Signed requests for object data, at a small fraction of botocore's processor time.

The client copies its address and region from a request that boto3 made. Any request that it cannot
complete is sent through boto3 instead.
"""

import collections
import contextlib
import hashlib
import hmac
import http.client
import os
import re
import ssl
import time
import urllib.parse
import urllib.request
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from determined_lite._internal.storage.store import Pieces
from determined_lite._internal.storage.stores.bucket import CONNECT_TIMEOUT, READ_TIMEOUT

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=([^/]+)/\d+/([^/]+)/s3/aws4_request")
# Servers close idle connections, and some networks drop them silently.
_IDLE_SECONDS = 15


class Reply(NamedTuple):
    status: int
    etag: str | None
    version: str | None
    body: bytes | memoryview


class DirectClient:
    def __init__(self, bucket_url: str, region: str, credentials: Any) -> None:
        url = urllib.parse.urlsplit(bucket_url)
        self._host = url.netloc
        self._path = url.path.rstrip("/")
        self._region = region
        self._credentials = credentials
        self._tls = _tls_context() if url.scheme == "https" else None
        self._idle: collections.deque[tuple[float, http.client.HTTPConnection]] = collections.deque()
        weakref.finalize(self, _close_all, self._idle)

    @classmethod
    def imitating(cls, url: str, authorization: str, credentials: Any) -> "DirectClient | None":
        """A client with the address and region of boto3's request. None with a proxy or other signing."""
        scope = _SCOPE.match(authorization)
        if not scope or credentials is None or scope[1] != credentials.get_frozen_credentials().access_key:
            return None
        address = urllib.parse.urlsplit(url)
        if address.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(address.netloc):
            return None
        return cls(url, scope[2], credentials)

    def request(
        self,
        method: str,
        name: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        body: Pieces,
        into: memoryview | None = None,
    ) -> Reply | None:
        """The server's answer, or None if there was none. Header names are in lower case.

        Object data that fits is received straight `into` that buffer.
        """
        path = f"{self._path}/{urllib.parse.quote(name)}"
        arguments = "&".join(f"{key}={urllib.parse.quote(query[key], safe='')}" for key in sorted(query))
        signed = self._sign(method, path, arguments, headers)
        if method == "PUT":
            signed["content-length"] = str(sum(map(len, body)))
        connection = self._take_connection()
        try:
            if connection.sock is None:
                connection.connect()
                connection.sock.settimeout(READ_TIMEOUT)  # type: ignore[attr-defined, unused-ignore]
            connection.request(method, f"{path}?{arguments}" if arguments else path, body or None, signed)
            response = connection.getresponse()
            version = response.getheader("x-amz-version-id")
            reply = Reply(response.status, response.getheader("etag"), version, _receive(response, into))
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | http.client.HTTPException):
                return None
            raise
        if reply.status >= 300 and body:
            # The server may have answered without reading what we sent.
            connection.close()
        else:
            self._idle.append((time.monotonic(), connection))
        return reply

    def _take_connection(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                since, connection = self._idle.pop()
                if time.monotonic() - since < _IDLE_SECONDS:
                    return connection
                connection.close()
        if self._tls is None:
            return http.client.HTTPConnection(self._host, timeout=CONNECT_TIMEOUT)
        return http.client.HTTPSConnection(self._host, timeout=CONNECT_TIMEOUT, context=self._tls)

    def _sign(self, method: str, path: str, arguments: str, extra: Mapping[str, str]) -> dict[str, str]:
        """Signature version 4. The body is covered through its checksum header."""
        credentials = self._credentials.get_frozen_credentials()
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {**extra, "host": self._host, "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
        if credentials.token:
            headers["x-amz-security-token"] = credentials.token
        names = sorted(headers)
        lines = [f"{name}:{headers[name]}" for name in names]
        request = "\n".join([method, path, arguments, *lines, "", ";".join(names), "UNSIGNED-PAYLOAD"])
        scope = [now[:8], self._region, "s3", "aws4_request"]
        text = "\n".join(
            ["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()]
        )
        signature = f"AWS4{credentials.secret_key}".encode()
        for step in [*scope, text]:
            # hmac.digest() would release the GIL for each of these tiny inputs, which is slower.
            signature = hmac.new(signature, step.encode(), "sha256").digest()
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{'/'.join(scope)}, "
            f"SignedHeaders={';'.join(names)}, Signature={signature.hex()}"
        )
        return headers


def _receive(response: http.client.HTTPResponse, into: memoryview | None) -> bytes | memoryview:
    size = response.length
    if into is None or response.status >= 300 or not size or size > len(into):
        return response.read()
    if response.readinto(into[:size]) < size:
        raise http.client.IncompleteRead(b"", size)
    return into[:size]


def _close_all(idle: collections.deque[tuple[float, http.client.HTTPConnection]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop()[1].close()


def _tls_context() -> ssl.SSLContext:
    import botocore.httpsession
    import botocore.session

    bundle = botocore.session.get_session().get_config_variable("ca_bundle")
    bundle = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or botocore.httpsession.get_cert_path(True)
    if os.path.isdir(bundle):
        return ssl.create_default_context(capath=bundle)
    return ssl.create_default_context(cafile=bundle)
