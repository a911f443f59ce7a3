"""Collectives as rounds of messages: from every rank to the chief, and back."""

import pickle
import queue
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from determined_lite._internal.ranks.communicator import Channel, Communicator
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.ranks.mailbox import Message
from determined_lite._internal.ranks.waits import describe_mismatch
from determined_lite._internal.util.secrets import mask_text
from determined_lite.errors import CollectiveMismatch, RankFailed

T = TypeVar("T")
Combine = Callable[[list[bytes]], bytes]

_LONGEST_ERROR = 4000
_TICK = 0.25


def describe_error(rank: int, error: BaseException) -> RankFailed:
    text = mask_text("".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR])
    return RankFailed(f"Rank {rank} failed with {text}")


class StoreGroup(Group):
    """Every call waits for every rank, even a broadcast: no mismatch goes unseen, and no queue grows.

    A round is 2(n - 1) messages. Two ranks simply swap theirs, which halves the wait.
    """

    def __init__(self, circle: Communicator, channel: Channel, on_wait: Callable[[str, float], None]) -> None:
        """`on_wait(call, seconds)` is called soon after a wait turns long, then at each warning interval."""
        self.rank, self.size = circle.position, len(circle.members)
        self._circle = circle
        self._channel = channel
        self._mailbox = circle.mailbox
        self._on_wait = on_wait
        self._chunks_left = 0  # of the chief's last answer, which others may still be reading

    def gather(self, call: str, value: T) -> list[T] | None:
        received: list[bytes] = []

        def keep(parts: list[bytes]) -> bytes:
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
        if self._circle.ended:
            self._circle.check(self._channel, self._channel.entered + 1, call)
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
            return describe_error(self._circle.members[0], error)

    def _round(self, label: str, part: bytes, combine: Combine) -> bytes:
        """`label` is a letter for the kind of collective, then the user's call."""
        circle, channel = self._circle, self._channel
        if channel.busy and not circle.ended:
            raise RuntimeError(f"{label[1:]} was called during another collective. Use one thread for them.")
        try:
            channel.busy = True  # before the check, so that the mailbox cannot be closed under us
            while circle.ended:
                circle.check(channel, channel.entered + 1, label[1:])
                time.sleep(0.01)
            channel.entered += 1
            answer = self._exchange(label, part, combine)
            channel.completed = channel.entered
            return answer
        except BaseException as error:
            if circle.ended and isinstance(error, RankFailed | CollectiveMismatch):
                raise
            if isinstance(error, RuntimeError | AttributeError):
                self._await_reason(label[1:])
            # Whatever interrupted the round, this rank is now out of step for good.
            circle.fail(describe_error(circle.members[self.rank], error))
            raise
        finally:
            channel.busy = False

    def _await_reason(self, call: str) -> None:
        """A call to the store broke. If a rank's death is behind that, report the death."""
        for _ in range(20):
            try:
                self._circle.check(self._channel, self._channel.assured + 1, call)
            except RuntimeError as reason:
                raise reason from None
            time.sleep(0.05)

    def _exchange(self, label: str, part: bytes, combine: Combine) -> bytes:
        mailbox, index, number = self._mailbox, self._channel.index, self._channel.entered
        if self.size == 2:
            mailbox.send((1 - self.rank,), index, number, label, part)
            other = self._consume(self._collect(label, 1)[0])
            return combine([other, part] if self.rank else [part, other])
        if self.rank:
            mailbox.send((0,), index, number, label, part)
            return mailbox.payload_of(index, self._collect(label, 1)[0])
        arrived = self._collect(label, self.size - 1)
        mailbox.discard(index, 0, number - 1, self._chunks_left)
        answer = combine([part, *map(self._consume, sorted(arrived))])
        self._chunks_left = mailbox.send(range(1, self.size), index, number, label, answer)
        return answer

    def _consume(self, message: Message) -> bytes:
        if not message.chunks:
            return message.payload
        payload = self._mailbox.payload_of(self._channel.index, message)
        self._mailbox.discard(self._channel.index, message.sender, message.number, message.chunks)
        return payload

    def _collect(self, label: str, count: int) -> list[Message]:
        circle, channel = self._circle, self._channel
        interval = circle.settings.warning_interval
        next_report = tick = min(_TICK, interval / 2)
        start = time.monotonic()
        arrived: dict[int, Message] = {}
        while len(arrived) < count:
            try:
                message = channel.inbox.get(timeout=tick)
            except queue.Empty:
                message = None
            if message is None:
                if circle.ended and channel.inbox.empty():
                    circle.check(channel, channel.entered, label[1:])
                waited = time.monotonic() - start
                if waited >= next_report:
                    next_report = (waited // interval + 1) * interval
                    self._on_wait(label[1:], waited)
            elif message.number == channel.entered:
                if message.call != label:
                    raise self._mismatch(label, message)
                arrived[message.sender] = message
        return list(arrived.values())

    def _mismatch(self, label: str, message: Message) -> CollectiveMismatch:
        mine, theirs = label[1:], message.call[1:]
        if mine == theirs:
            theirs += " with other arguments"
        members = self._circle.members
        text = describe_mismatch((members[self.rank], mine), (members[message.sender], theirs))
        self._circle.fail(CollectiveMismatch(text))
        return CollectiveMismatch(text)


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def _first(parts: list[bytes]) -> bytes:
    return parts[0]
