"""Sealed messages between ranks, through one queue for each rank in the chief's TCPStore."""

import contextlib
import ctypes
import datetime
import itertools
import logging
import os
import re
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.distributed import DistStoreError, TCPStore  # type: ignore[attr-defined]

from determined_lite._internal.ranks.connection import Forged, MessageSigner
from determined_lite._internal.ranks.rendezvous import listen, own_address
from determined_lite.errors import RankFailed

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("!BIQIH")  # channel, sender, number, chunks, length of the call's name
_LONGEST_INLINE = 1 << 15
_CHUNK_SIZE = 1 << 20  # The store refuses values above 8 MB.
_READS_BETWEEN_SWEEPS = 256
_CONNECT_TIMEOUT = datetime.timedelta(seconds=30)
# torch prints a warning at each timeout, and counts milliseconds in 31 bits.
_LONGEST_WAIT = datetime.timedelta(days=20)


class Message(NamedTuple):
    sender: int
    number: int
    call: str
    chunks: int  # if not 0, the payload is stored beside the queue in so many parts
    payload: bytes


class Server:
    """A TCPStore on a socket of our choosing: by itself it would listen on every interface."""

    def __init__(self, interface: str, preferred_port: int) -> None:
        try:
            listener = listen(interface, preferred_port)
        except OSError:
            listener = listen(interface, 0)
        self.port: int = listener.getsockname()[1]
        self._descriptor = listener.detach()
        self._store: TCPStore | None = TCPStore(
            own_address(interface),
            self.port,
            is_master=True,
            wait_for_workers=False,
            timeout=_CONNECT_TIMEOUT,
            master_listen_fd=self._descriptor,
        )

    def close(self) -> None:
        self._store = None

    def disown(self) -> list[int]:
        """In a forked child: the descriptors to let go of."""
        if self._store is None:
            return []
        # Its destructor would wait for a thread that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._store))
        return [self._descriptor]


class Mailbox:
    """One rank's two connections to the store. Sending takes no round trip.

    A thread does the blocking reads and hands each message to `deliver(channel, message)`, because
    Python cannot run signal handlers while its main thread waits inside torch.
    """

    def __init__(
        self,
        address: tuple[str, int],
        position: int,
        seal: MessageSigner,
        deliver: Callable[[int, Message], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._position = position
        self._seal = seal
        self._deliver = deliver
        self._on_lost = on_lost
        self._prefix = seal.name("keys")
        self._closing = threading.Lock()
        self._writer, self._reader = (TCPStore(*address, timeout=_CONNECT_TIMEOUT) for _ in range(2))
        self._clients = [self._writer, self._reader]
        for client in self._clients:
            client.set_timeout(_LONGEST_WAIT)
        self._thread = threading.Thread(target=self._receive, name="det-lite: rank messages", daemon=True)
        self._thread.start()

    def send(self, recipients: Sequence[int], channel: int, number: int, call: str, payload: bytes) -> int:
        """Return how many chunks were stored. A large payload is stored once, however many will read it."""
        chunks = 0
        if len(payload) > _LONGEST_INLINE:
            view, payload = memoryview(payload), b""
            for start in range(0, len(view), _CHUNK_SIZE):
                key = self._chunk_key(channel, self._position, number, chunks)
                self._writer.set(key, self._seal.close(key.encode(), view[start : start + _CHUNK_SIZE]))  # type: ignore[arg-type]
                chunks += 1
        name = call.encode()
        message = _HEADER.pack(channel, self._position, number, chunks, len(name)) + name + payload
        for recipient in recipients:
            self._push(recipient, message)
        return chunks

    def payload_of(self, channel: int, message: Message) -> bytes:
        if not message.chunks:
            return message.payload
        keys = (self._chunk_key(channel, message.sender, message.number, at) for at in range(message.chunks))
        try:
            return b"".join([self._seal.open(key.encode(), self._writer.get(key)) for key in keys])
        except Forged:
            raise RankFailed(
                f"The data for {message.call} was changed by something outside this job, and was not used. "
                "Keep other users away from rank 0's ports."
            ) from None

    def discard(self, channel: int, sender: int, number: int, chunks: int) -> None:
        for at in range(chunks):
            self._writer.delete_key(self._chunk_key(channel, sender, number, at))

    def sever(self) -> None:
        """End calls that wait on a store which will never answer."""
        for client in self._clients:
            # torch offers no other way to reach a client's socket, nor to interrupt its calls.
            with contextlib.suppress(OSError, RuntimeError):
                for descriptor in re.findall(r"\bfd=(\d+)", repr(client)):
                    with socket.socket(fileno=os.dup(int(descriptor))) as connection:
                        connection.shutdown(socket.SHUT_RDWR)

    def close(self, patience: float) -> None:
        """Ask the thread to end by a message, since torch logs a stack trace for a broken read."""
        with self._closing:
            if not self._clients:
                return
            if self._thread.is_alive():
                with contextlib.suppress(RuntimeError):
                    self._push(self._position, b"")
                self._thread.join(patience)
            if self._thread.is_alive():
                self.sever()
                self._thread.join(patience)
            self._clients = []
            del self._writer, self._reader

    def _push(self, recipient: int, message: bytes) -> None:
        key = f"{self._prefix}/{recipient}"
        self._writer.queue_push(key, self._seal.close(key.encode(), message))

    def _chunk_key(self, channel: int, sender: int, number: int, at: int) -> str:
        return f"{self._prefix}/{sender}/{channel}/{number}/{at}"

    def _receive(self) -> None:
        key = f"{self._prefix}/{self._position}"
        place = key.encode()
        warned = False
        for count in itertools.count(1):
            try:
                if count % _READS_BETWEEN_SWEEPS == 0:
                    # The store lists every wait on a queue until the key of that name is set, and walks
                    # the list at each push. Keys and queues are separate, so no message is touched.
                    self._reader.set(key, "")
                    self._reader.delete_key(key)
                data = self._seal.open(place, self._reader.queue_pop(key, True))
            except Forged:
                if not warned:
                    logger.warning("Ignored a message that was not signed with this job's key.")
                warned = True
                continue
            except RuntimeError as error:
                if isinstance(error, DistStoreError) and "timeout" in str(error):
                    continue
                self._on_lost()
                return
            if not data:
                return
            channel, sender, number, chunks, length = _HEADER.unpack_from(data)
            end = _HEADER.size + length
            self._deliver(
                channel, Message(sender, number, data[_HEADER.size : end].decode(), chunks, data[end:])
            )
