"""Collectives as rounds of messages: from every rank to the chief, and back."""

import functools
import pickle
import select
import struct
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from determined_lite._internal.ranks.communicator import Channel, Communicator
from determined_lite._internal.ranks.connection import BadSignature, Connection
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.ranks.waits import describe_mismatch
from determined_lite._internal.util.secrets import mask_text
from determined_lite.errors import CollectiveMismatch, RankFailed

T = TypeVar("T")
Payload = bytes | bytearray
Combine = Callable[[list[Payload]], Payload]

_LONGEST_ERROR = 4000
_TICK = 0.1
_FIRST_REPORT = 0.25
_HEADER = struct.Struct("!?H")  # whether this is the payload's last frame, and the length of the label
# Large payloads are split, so that the receiver verifies one frame while the sender signs the next.
_CHUNK_SIZE = 1 << 17
_FITS_ANY_SOCKET_BUFFER = 2048


def describe_error(rank: int, error: BaseException) -> RankFailed:
    text = mask_text("".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR])
    return RankFailed(f"Rank {rank} failed with {text}")


class SocketGroup(Group):
    """Every call waits for every rank, even a broadcast, so every mismatch is detected and no queue grows.

    A round is 2(n - 1) messages. Two ranks exchange their parts directly, which halves the latency.
    """

    def __init__(
        self, communicator: Communicator, channel: Channel, on_wait: Callable[[str, float], None]
    ) -> None:
        """`on_wait(call, seconds)` is called soon after a wait turns long, then at each warning interval."""
        self.rank, self.size = communicator.position, len(communicator.members)
        self._communicator = communicator
        self._channel = channel
        self._on_wait = on_wait
        self._label = ""  # of the round in progress
        self._started = self._next_report = 0.0

    @property
    def calls(self) -> int:
        return self._channel.completed

    def gather(self, call: str, value: T) -> list[T] | None:
        received: list[Payload] = []

        def keep(parts: list[Payload]) -> bytes:
            received.extend(parts[1:])
            return b""

        self._round("g" + call, _dumps(value) if self.rank else b"", keep)
        return None if self.rank else [value, *map(pickle.loads, received)]

    def allgather(self, call: str, value: T) -> list[T]:
        parts = pickle.loads(self._round("a" + call, _dumps(value), _dumps))
        return [value if rank == self.rank else pickle.loads(part) for rank, part in enumerate(parts)]

    def broadcast(self, call: str, value: T) -> T:
        answer = self._round("b" + call, b"" if self.rank else _dumps(value), _first)
        return cast(T, pickle.loads(answer)) if self.rank else value

    def maximum(self, call: str, value: int) -> int:
        return int.from_bytes(self._round("m" + call, value.to_bytes(8, "big"), max), "big")

    def run_on_chief(self, call: str, work: Callable[[], T]) -> T:
        if self.rank:
            result, error = pickle.loads(self._round("d" + call, b"", _first))
            if error is not None:
                raise error
            return cast(T, result)
        self._communicator.check(call)
        try:
            result = work()
            outcome = _dumps((result, None))
        except Exception as error:
            self._round("d" + call, _dumps((None, self._portable(error))), _first)
            raise
        self._round("d" + call, outcome, _first)
        return result

    def _portable(self, error: Exception) -> Exception:
        try:
            return cast(Exception, pickle.loads(_dumps(error)))
        except Exception:
            return describe_error(self._communicator.members[0], error)

    def _round(self, label: str, part: bytes, combine: Combine) -> Payload:
        """`label` is one character for the kind of collective, then the user's call."""
        communicator, channel = self._communicator, self._channel
        communicator.check(label[1:])
        if self._label:
            raise RuntimeError(f"{label[1:]} was called during another collective. Use one thread for them.")
        try:
            self._label, self._started = label, time.monotonic()
            self._next_report = min(_FIRST_REPORT, communicator.settings.warning_interval / 2)
            channel.entered += 1
            answer = self._exchange(part, combine)
            channel.completed = channel.entered
            return answer
        except BaseException as error:
            if communicator.refusal and isinstance(error, OSError | ValueError):
                communicator.check(label[1:])  # `close` has closed the sockets during the round.
            if not (communicator.ended and isinstance(error, RankFailed | CollectiveMismatch)):
                # An interrupted round leaves this rank out of step with the others.
                communicator.fail(describe_error(communicator.members[self.rank], error))
            raise
        finally:
            self._label = ""

    def _exchange(self, part: bytes, combine: Combine) -> Payload:
        if self.rank:
            self._send(part)
            (received,) = self._receive()
            return combine([received, part]) if self.size == 2 else received
        # If two ranks both sent more than a socket buffer before reading, both would block.
        if self.size == 2 and len(part) <= _FITS_ANY_SOCKET_BUFFER:
            self._send(part)
            return combine([part, *self._receive()])
        answer = combine([part, *self._receive()])
        self._send(part if self.size == 2 else answer)
        return answer

    def _context(self, sender: int, offset: int) -> bytes:
        """Signed with each frame, so that none can be replayed, reordered or passed off as another rank's."""
        return f"{self._channel.name} {self._channel.entered} {sender} {offset}".encode()

    def _send(self, payload: Payload) -> None:
        """Send to every peer. Each frame is signed once, however many peers there are."""
        label, view = self._label.encode(), memoryview(payload)
        for offset in range(0, len(view) or 1, _CHUNK_SIZE):
            end = offset + _CHUNK_SIZE
            body = _HEADER.pack(end >= len(view), len(label)) + label + view[offset:end]
            frame = memoryview(self._communicator.signer.frame(self._context(self.rank, offset), body))
            for connection in self._channel.connections.values():
                self._write(connection, frame)

    def _write(self, connection: Connection, frame: memoryview) -> None:
        while frame:
            try:
                frame = frame[connection.socket.send(frame) :]
            except BlockingIOError:
                self._wait(functools.partial(_poll_writable, connection))
            except OSError as error:
                if error.errno is None:  # A signal handler raised it, not the socket.
                    raise
                return  # The other peers still need the frame. The next read reports the loss.

    def _receive(self) -> list[Payload]:
        """One payload from every peer, in rank order."""
        connections = self._channel.connections
        payloads = {sender: bytearray() for sender in connections}
        # An earlier read may have buffered this round's frames.
        pending = {sender for sender in connections if not self._take(sender, payloads[sender])}
        while pending:
            for key, _ in self._wait(self._channel.selector.select):
                if not connections[key.data].fill():
                    self._raise_lost(key.data)
                if key.data in pending and self._take(key.data, payloads[key.data]):
                    pending.remove(key.data)
        return list(payloads.values())

    def _take(self, sender: int, payload: bytearray) -> bool:
        """Add the sender's buffered frames to `payload`. True once it is complete."""
        connection = self._channel.connections[sender]
        try:
            while (body := connection.take(self._context(sender, len(payload)))) is not None:
                last, length = _HEADER.unpack_from(body)
                end = _HEADER.size + length
                if (label := str(body[_HEADER.size : end], "utf-8")) != self._label:
                    self._raise_mismatch(sender, label)
                payload += body[end:]
                if last:
                    return True
        except BadSignature:
            raise RankFailed(
                f"The data for {self._label[1:]} was not signed with this job's key, and was not used. "
                "Something outside the job has changed it on the network."
            ) from None
        return False

    def _wait(self, poll: Callable[[float], list[T]]) -> list[T]:
        """Return the first events of `poll(timeout)`, or raise once none can come."""
        communicator, channel, settings = self._communicator, self._channel, self._communicator.settings
        call, since = self._label[1:], time.monotonic()
        while not (events := poll(_TICK)):
            now = time.monotonic()
            # If a rank completed this round before it left or failed, our data is already being sent.
            in_transit = channel.entered <= channel.completed_elsewhere
            if communicator.refusal or not in_transit or now - since > settings.network_timeout:
                communicator.check(call)
            if (waited := now - self._started) >= self._next_report:
                self._next_report = (waited // settings.warning_interval + 1) * settings.warning_interval
                self._on_wait(call, waited)
        return events

    def _raise_lost(self, peer: int) -> NoReturn:
        communicator, call = self._communicator, self._label[1:]
        communicator.wait_until_ended()  # The control connection usually gives a better reason.
        communicator.check(call)
        raise RankFailed(f"The connection to rank {communicator.members[peer]} broke during {call}.")

    def _raise_mismatch(self, sender: int, label: str) -> NoReturn:
        mine, theirs = self._label[1:], label[1:]
        if mine == theirs:
            theirs += " with other arguments"
        members = self._communicator.members
        text = describe_mismatch((members[self.rank], mine), (members[sender], theirs))
        self._communicator.fail(CollectiveMismatch(text))
        raise CollectiveMismatch(text)


def _poll_writable(connection: Connection, timeout: float) -> list[tuple[int, int]]:
    poller = select.poll()
    poller.register(connection.socket, select.POLLOUT)
    return poller.poll(timeout * 1000)


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def _first(parts: list[Payload]) -> Payload:
    return parts[0]
