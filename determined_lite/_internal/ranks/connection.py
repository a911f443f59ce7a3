"""Signed frames over a socket. A frame is a length, a keyed BLAKE2b tag and a body."""

import contextlib
import hashlib
import hmac
import json
import socket
import struct
import threading
from typing import Any

Notice = dict[str, Any]

_TAG_SIZE = 32
_LENGTH = struct.Struct("!I")
# The length is read before the tag can be checked, so this bounds what a stranger can make us buffer.
_LONGEST_FRAME = 1 << 18


class BadSignature(Exception):
    """These bytes were not signed with our key."""


class MessageSigner:
    """Signs and checks messages with a key derived from `parts`."""

    def __init__(self, *parts: str) -> None:
        key = hmac.digest(b"determined_lite ranks 1", json.dumps(parts).encode(), "sha256")
        self._keyed = hashlib.blake2b(key=key, digest_size=_TAG_SIZE)  # Faster than HMAC on short messages.

    def name(self, purpose: str) -> str:
        """A token that only holders of the key can compute."""
        return self._tag(b"name:" + purpose.encode(), b"").hex()[:24]

    def frame(self, context: bytes, body: bytes) -> bytes:
        """The frame verifies only under the same `context`, so it cannot be replayed in another."""
        return _LENGTH.pack(_TAG_SIZE + len(body)) + self._tag(context, body) + body

    def verify(self, context: bytes, signed: memoryview) -> memoryview:
        body = signed[_TAG_SIZE:]
        if not hmac.compare_digest(signed[:_TAG_SIZE], self._tag(context, body)):
            raise BadSignature
        return body

    def _tag(self, context: bytes, body: bytes | memoryview) -> bytes:
        tag = self._keyed.copy()
        tag.update(context + b"\0")
        tag.update(body)
        return tag.digest()


class Connection:
    """A socket that carries frames. Its end shows that the peer is gone.

    The kernel closes it when a process dies, and answers keep-alive probes for one that is only busy.
    A heartbeat could not tell death from a long call that holds the GIL.
    """

    def __init__(self, connected: socket.socket, signer: MessageSigner) -> None:
        self.socket = connected
        self.signer = signer
        self._unread = bytearray()
        self._sending = threading.RLock()
        connected.settimeout(None)

    def keep_alive(self, timeout: float, *, while_sending: bool) -> None:
        """Have the kernel end the connection once the other machine has been silent for `timeout` seconds.

        `while_sending` suits only small messages, because it also ends a connection whose peer is alive
        but has stopped reading.
        """
        if self.socket.family == socket.AF_UNIX:
            return
        probe = max(1, int(timeout / 4))
        idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"
        options = {idle: probe, "TCP_KEEPINTVL": probe, "TCP_KEEPCNT": 3, "TCP_NODELAY": 1}
        if while_sending:
            options["TCP_USER_TIMEOUT"] = int(timeout * 1000)
        for name, value in options.items():
            with contextlib.suppress(AttributeError, OSError):  # Each system has only some of them.
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def send(self, notice: Notice) -> None:
        """Errors are ignored, because the reader reports a broken connection."""
        frame = self.signer.frame(b"notice", json.dumps(notice).encode())
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(frame)

    def receive(self, timeout: float | None = None) -> Notice | None:
        """Wait for the next notice. None if the connection ends, times out or has another key."""
        try:
            self.socket.settimeout(timeout)
            while (notice := self.take_notice()) is None and self.fill():
                pass
            self.socket.settimeout(None)
        except (BadSignature, OSError):
            return None
        return notice

    def fill(self) -> bool:
        """Buffer what has arrived on a readable socket. False means that the connection has ended."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return True
        except OSError as error:
            if error.errno is None:  # A timeout or a signal handler raised it, and the peer may be alive.
                raise
            return False
        self._unread += data
        return bool(data)

    def take(self, context: bytes) -> memoryview | None:
        """The verified body of the next frame, if `fill` has read all of it."""
        if len(self._unread) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._unread)
        if length > _LONGEST_FRAME:
            raise BadSignature
        end = _LENGTH.size + length
        if len(self._unread) < end:
            return None
        frame, self._unread = self._unread, self._unread[end:]
        return self.signer.verify(context, memoryview(frame)[_LENGTH.size : end])

    def take_notice(self) -> Notice | None:
        body = self.take(b"notice")
        return None if body is None else dict(json.loads(bytes(body)))

    def shutdown(self, how: int = socket.SHUT_WR) -> None:
        """Stop sending. Closing instead could make the peer's kernel discard our last notice."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(how)

    def close(self) -> None:
        with self._sending:
            self.socket.close()
