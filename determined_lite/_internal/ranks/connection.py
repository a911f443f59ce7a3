"""Authenticated bytes, and the socket that ties each rank to its chief."""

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
_LONGEST_NOTICE = 1 << 17


class Forged(Exception):
    """These bytes were not sealed with our key."""


class MessageSigner:
    """Signs and checks messages with a key made of `parts`."""

    def __init__(self, *parts: str) -> None:
        key = hmac.digest(b"determined_lite ranks 1", json.dumps(parts).encode(), "sha256")
        self._keyed = hashlib.blake2b(key=key, digest_size=_TAG_SIZE)  # far quicker than HMAC on a few bytes

    def name(self, purpose: str) -> str:
        """A word that only holders of the key can work out."""
        return self._tag(b"name:" + purpose.encode(), b"").hex()[:24]

    def close(self, place: bytes, message: bytes | memoryview) -> bytes:
        """The result opens only at `place`, so that it cannot be moved to another key or rank."""
        return self._tag(place, message) + message

    def open(self, place: bytes, sealed: bytes) -> bytes:
        message = sealed[_TAG_SIZE:]
        if not hmac.compare_digest(sealed[:_TAG_SIZE], self._tag(place, message)):
            raise Forged
        return message

    def _tag(self, place: bytes, message: bytes | memoryview) -> bytes:
        tag = self._keyed.copy()
        tag.update(place + b"\0")
        tag.update(message)
        return tag.digest()


class Line:
    """A connection that carries a few small JSON notices, and whose end shows that the peer is gone.

    The kernel closes it when a process dies, and answers keep-alive probes for one that is only busy.
    A heartbeat could not tell death from a long call that holds the GIL.
    """

    def __init__(self, connection: socket.socket, seal: MessageSigner) -> None:
        self.socket = connection
        self.seal = seal
        self._unread = bytearray()
        self._sending = threading.RLock()
        connection.settimeout(None)

    def give_up_after(self, silence: float) -> None:
        """Have the kernel end the connection once the other machine has been silent for so many seconds."""
        if self.socket.family == socket.AF_UNIX:
            return
        probe = max(1, int(silence / 4))
        idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"
        options = {idle: probe, "TCP_KEEPINTVL": probe, "TCP_KEEPCNT": 3, "TCP_NODELAY": 1}
        for name, value in {**options, "TCP_USER_TIMEOUT": int(silence * 1000)}.items():
            with contextlib.suppress(AttributeError, OSError):  # Each system has only some of them.
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def send(self, notice: Notice) -> None:
        """A broken connection is left for the reader to find."""
        sealed = self.seal.close(b"line", json.dumps(notice).encode())
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(sealed)) + sealed)

    def fill(self) -> bool:
        """Read what has arrived on a readable socket. False means that the connection has ended."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return False
        self._unread += data
        return bool(data)

    def take(self) -> Notice | None:
        """The next whole notice that `fill` has read."""
        if len(self._unread) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._unread)
        if length > _LONGEST_NOTICE:
            raise Forged
        end = _LENGTH.size + length
        if len(self._unread) < end:
            return None
        sealed = bytes(self._unread[_LENGTH.size : end])
        del self._unread[:end]
        notice: Notice = json.loads(self.seal.open(b"line", sealed))
        return notice

    def finish(self) -> None:
        """Send no more. Closing outright could discard our last notice at the other end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self.socket.close()
