"""HTTP to the master: its certificate, its errors, and interrupting a request."""

import contextlib
import json
import logging
import math
import os
import re
import socket
import ssl
import urllib.parse
import warnings
import weakref
from typing import Any

import requests
import requests.adapters
import urllib3.exceptions

from determined_lite._internal.backends.master import errors
from determined_lite._internal.util import secrets
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)

TOKEN_HEADER = "Grpc-Metadata-x-allocation-token"

_CONNECT_SECONDS = 10.0
_LONGEST_MESSAGE = 500


class Untrusted(errors.MasterNotFoundException):
    """The master's certificate failed verification. This is not retried."""


class Throttled(errors.APIException):
    """The master answered with a Retry-After of `seconds`."""

    seconds = 0.0


class _Adapter(requests.adapters.HTTPAdapter):
    def __init__(self, tls_settings: dict[str, Any]) -> None:
        super().__init__()
        self._tls_settings = tls_settings
        self.connections: list[weakref.ref[Any]] = []

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Overridden because it is the only method that gets the pool in every release of requests."""
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
        if url.startswith("https:"):
            conn.conn_kw.update(self._tls_settings)
        make = type(conn).ConnectionCls

        def tracked(*arguments: Any, **options: Any) -> Any:
            connection = make(*arguments, **options)
            self.connections = [*(ref for ref in self.connections if ref()), weakref.ref(connection)]
            return connection

        conn.ConnectionCls = tracked


class Transport:
    """Sends each request once."""

    def __init__(self, info: ClusterInfo) -> None:
        self.url = info.master_url
        self._token = info.session_token.strip()
        if not self._token or not self._token.isascii() or not self._token.isprintable():
            raise errors.UnauthenticatedException(
                "This Determined task has no usable token. Pass DET_SESSION_TOKEN on to the training process."
            )
        self._verifies = (info.master_cert_file or "").lower() != "noverify"
        self._tls_settings = _tls_settings(info) if self._verifies and self.url.startswith("https:") else {}
        if not self._verifies:  # The cluster's administrator chose this, so do not warn at each request.
            warnings.filterwarnings(
                "ignore",
                rf".*'{_host_pattern(self.url)}'",
                category=urllib3.exceptions.InsecureRequestWarning,
            )
        self._connect()

    def _connect(self) -> None:
        self._pid = os.getpid()
        self._adapter = _Adapter(self._tls_settings)
        self._http = http = requests.Session()
        http.mount(self.url, self._adapter)
        # Read the environment once, not for each metric. It also keeps ~/.netrc out of our requests.
        http.trust_env = False
        http.proxies = requests.utils.get_environ_proxies(self.url)
        bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        http.verify = self._verifies and (bundle or True)
        http.headers[TOKEN_HEADER] = f"Bearer {self._token}"

    def send(self, method: str, path: str, body: object, read_seconds: float) -> dict[str, Any]:
        if os.getpid() != self._pid:  # A forked child must not use its parent's sockets.
            self._connect()
        request = f"{method} /api/v1{path.partition('?')[0]}"
        try:
            response = self._http.request(
                method,
                f"{self.url}/api/v1{path}",
                data=None if body is None else encode(body),
                timeout=(min(_CONNECT_SECONDS, read_seconds), read_seconds),
                allow_redirects=False,  # the token goes to the master and nowhere else
            )
        except requests.RequestException as error:
            raise self._unreachable(error) from None
        if response.status_code >= 300:
            raise self._refusal(request, response)
        with contextlib.suppress(ValueError):
            if isinstance(reply := json.loads(response.content or b"{}"), dict):
                return reply
        raise errors.BadResponseException(
            f"The answer of {self.url} to {request} is not a JSON object. Check that DET_MASTER names the "
            "master, and that no proxy answers for it."
        )

    def _unreachable(self, error: requests.RequestException) -> errors.MasterNotFoundException:
        cause = self._shown(str(getattr(error.args[0], "reason", error) if error.args else error))
        if isinstance(error, requests.exceptions.SSLError) and (
            "CERTIFICATE_VERIFY_FAILED" in cause or "match" in cause
        ):
            return Untrusted(
                f"The certificate of the master at {self.url} is not trusted: {cause}. Set "
                "DET_MASTER_CERT_FILE to its CA's PEM file, and DET_MASTER_CERT_NAME to the name on it."
            )
        return errors.MasterNotFoundException(f"The master at {self.url} cannot be reached: {cause}")

    def _refusal(self, request: str, response: requests.Response) -> errors.BadRequestException:
        status = response.status_code
        said = f"The master at {self.url} answered {request} with {status}: {self._shown(_reason(response))}"
        if status == 401:
            return errors.UnauthenticatedException(
                f"{said}. It refused this task's token (DET_SESSION_TOKEN), which is valid only while the "
                "allocation lasts. Start the task again through the master."
            )
        if status == 403:
            return errors.ForbiddenException(f"{said}. Ask the cluster's administrator for access.")
        if status == 404:
            return errors.NotFoundException(said)
        if (seconds := response.headers.get("Retry-After", "")).isdecimal():
            throttled = Throttled(said, status)
            throttled.seconds = float(seconds)
            return throttled
        return errors.APIException(said, status)

    def _shown(self, text: str) -> str:
        """Hide the token, because a proxy's error page may quote our headers."""
        masked = secrets.mask_text(text.replace(self._token, secrets.MASK))
        return " ".join(masked.split())[:_LONGEST_MESSAGE]

    def interrupt(self) -> None:
        """Make requests that other threads are waiting on fail now."""
        for reference in self._adapter.connections:
            if isinstance(sock := getattr(reference(), "sock", None), socket.socket):
                with contextlib.suppress(OSError):
                    # Shut down the raw socket, because only the reading thread may touch the TLS state.
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self._http.close()


def _tls_settings(info: ClusterInfo) -> dict[str, Any]:
    # requests adds the public roots to this context.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = True  # old clusters' certificates have no other name
    if info.master_cert_file:
        try:
            context.load_verify_locations(info.master_cert_file)
        except FileNotFoundError:
            logger.warning(
                "DET_MASTER_CERT_FILE names %s, which does not exist, so only public roots are trusted.",
                info.master_cert_file,
            )
        except OSError as error:
            raise Untrusted(
                f"DET_MASTER_CERT_FILE names {info.master_cert_file}, which is no readable PEM file: {error}"
            ) from None
    name = {"server_hostname": info.master_cert_name} if info.master_cert_name else {}
    return {"ssl_context": context, **name}


def _host_pattern(url: str) -> str:
    return re.escape(urllib.parse.urlsplit(url).hostname or "")


def _reason(response: requests.Response) -> str:
    try:
        document = response.json()
        error = document.get("error")
        details = error if isinstance(error, dict) else {"error": error}
        return str(details.get("error") or details.get("message") or document["message"])
    except (ValueError, KeyError, AttributeError):
        return response.text or response.reason


def encode(body: object) -> bytes:
    """JSON as the master reads it: the numbers that JSON lacks are strings."""
    try:
        return json.dumps(body, allow_nan=False).encode()
    except ValueError:
        return json.dumps(_spelled_out(body)).encode()


def _spelled_out(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelled_out(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
