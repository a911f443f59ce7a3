"""The connections between a chief and its ranks, and the thread that detects their failures."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from determined_lite._internal.ranks.connection import BadSignature, Connection, Notice
from determined_lite._internal.ranks.handshake import Acceptor, Membership, Settings, join_chief
from determined_lite._internal.ranks.rendezvous import Rendezvous
from determined_lite._internal.ranks.waits import Wait, WaitBoard
from determined_lite.errors import CollectiveMismatch, RankFailed

logger = logging.getLogger(__name__)

Failure = RankFailed | CollectiveMismatch

# How many seconds `close` waits for peers to confirm that they have read our last notice.
_CHIEF_CLOSE_TIMEOUT = 30.0
_CLOSE_TIMEOUT = 1.0
_JOIN_ADVICE = (
    "Every rank must call core.init() or DistributedContext(), with the same ports, MASTER_PORT "
    "and DET_LITE_JOB_SECRET."
)


class Channel:
    """One sequence of collectives. It has its own connections, which the calling thread uses directly."""

    def __init__(self, name: str, connections: dict[int, Connection]) -> None:
        self.name = name
        self.connections = connections  # by the peer's position
        self.entered = 0
        self.completed = 0
        self.completed_elsewhere = 0  # by a rank that has since left or failed
        self.selector = selectors.DefaultSelector()
        for position, connection in connections.items():
            connection.socket.setblocking(False)
            self.selector.register(connection.socket, selectors.EVENT_READ, position)

    def close(self) -> None:
        self.selector.close()
        for connection in self.connections.values():
            connection.close()


class Communicator:
    """Each rank has one connection to the chief for each channel, and a control connection.

    Control connections carry small notices, which the chief relays. One watcher thread reads them all.
    `members` are the job's rank numbers, the chief's first; a position is an index into them.
    The callbacks may be called from any thread.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        members: Sequence[int],
        position: int,
        channels: Sequence[str],
        settings: Settings,
        on_failure: Callable[[Failure], None],
        on_stop: Callable[[int], None],
    ) -> None:
        self.members = members
        self.position = position
        self.settings = settings
        self.ended = False  # No further collective can begin.
        self.failure: Failure | None = None
        self.refusal: str | None = None  # why this process may no longer use the communicator
        self.chief_answers = True
        self._on_failure = on_failure
        self._on_stop = on_stop
        self._on_message: dict[str, Callable[[Notice], Any]] = {}  # by topic
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._board = WaitBoard(members, settings.warning_interval)
        self._left: dict[int, None] = {}  # ranks, in the order of their leaving
        self._highest_stop = -1
        self._messages_sent = 0
        self._replies: dict[int, Any] = {}
        self._unhandled: list[tuple[Connection, Notice]] = []

        membership = Membership("rank", members, position, _JOIN_ADVICE, connections=1 + len(channels))
        with contextlib.closing(rendezvous):
            if position == 0:
                listeners = rendezvous.open_listeners()
                peers = Acceptor(membership, settings).accept(listeners)
            else:
                peers = {0: join_chief(rendezvous.addresses, membership, settings)}
        self._control = {peer: connections[0] for peer, connections in peers.items()}
        self.signer = next(iter(self._control.values())).signer
        self.channels = [
            Channel(name, {peer: connections[index] for peer, connections in peers.items()})
            for index, name in enumerate(channels, start=1)
        ]
        self._watcher = threading.Thread(target=self._watch, name="det-lite: rank watch", daemon=True)

    def start(self) -> None:
        self._watcher.start()

    def check(self, call: str) -> None:
        """Raise the reason why the communicator has ended, if it has."""
        if self.refusal:
            raise RuntimeError(f"{call} cannot be called {self.refusal}.")
        if self.failure:
            raise type(self.failure)(str(self.failure))
        if self._left:
            raise RankFailed(
                f"Rank {next(iter(self._left.copy()))} left the job without calling {call}, which rank "
                f"{self.members[self.position]} has called. Every rank must make the same collective calls."
            )

    def wait_until_ended(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: self.ended, self.settings.network_timeout)

    def fail(self, failure: Failure) -> None:
        """End the communicator on every rank. They all report the first failure."""
        mismatch = isinstance(failure, CollectiveMismatch)
        self._spread({"kind": "failed", "text": str(failure), "mismatch": mismatch, **self._progress()})

    def announce_stop(self, reason: int) -> None:
        self._spread({"kind": "stop", "reason": reason})

    def send_to_chief(self, message: Notice, topic: str) -> Any:
        with self._lock:
            number = self._messages_sent = self._messages_sent + 1
            self._send({"kind": "message", "number": number, "topic": topic, "message": message})
            # The watcher reads the reply, so it must not wait for one.
            while number not in self._replies and threading.current_thread() is not self._watcher:
                if self.refusal or self.failure or self.members[0] in self._left:
                    break
                self._changed.wait()
            return self._replies.pop(number, None)

    def on_message(self, callback: Callable[[Notice], Any], topic: str) -> None:
        self._on_message[topic] = callback
        self._handle_messages()

    def report(self, wait: Wait) -> None:
        if self.position == 0:
            self._note_wait(wait)
        else:
            self.chief_answers = False
            self._send({"kind": "waiting", "wait": dataclasses.asdict(wait)})

    def close(self) -> None:
        """Peers' watchers confirm by closing their end, so this does not wait for their scripts."""
        with self._lock:
            if self.refusal:
                return
            self.refusal = "after the DistributedContext was closed"
            self._end()
        control = list(self._control.values())
        try:
            self._send({"kind": "left", "rank": self.members[self.position], **self._progress()})
            for connection in control:
                connection.shutdown()
            self._watcher.join(_CLOSE_TIMEOUT if self.position or self.failure else _CHIEF_CLOSE_TIMEOUT)
        finally:
            for connection in control:
                connection.shutdown(socket.SHUT_RD)  # The watcher then reads the end of each connection.
            self._watcher.join()
            for channel in self.channels:
                channel.close()

    def disown(self) -> list[int]:
        """In a forked child: refuse all use, and return the descriptors to release."""
        self.refusal, self.ended = "in a process forked from a rank", True
        groups = [self._control, *(channel.connections for channel in self.channels)]
        descriptors = (connection.socket.fileno() for group in groups for connection in group.values())
        return [descriptor for descriptor in descriptors if descriptor >= 0]

    def _progress(self) -> Notice:
        return {"completed": [channel.completed for channel in self.channels]}

    def _end(self) -> None:
        with self._lock:
            self.ended = True
            self._changed.notify_all()

    def _send(self, notice: Notice, but: int | None = None) -> None:
        for position, connection in list(self._control.items()):
            if position != but:
                connection.send(notice)

    def _spread(self, notice: Notice, source: int | None = None) -> None:
        """Act on a notice that concerns every rank, and relay it unless they know already."""
        kind = notice["kind"]
        with self._lock:
            for channel, completed in zip(self.channels, notice.get("completed", ()), strict=False):
                channel.completed_elsewhere = max(channel.completed_elsewhere, completed)
            if kind == "failed":
                if self.failure:
                    return
                self.failure = (CollectiveMismatch if notice["mismatch"] else RankFailed)(notice["text"])
            elif kind == "stop":
                if notice["reason"] <= self._highest_stop:
                    return
                self._highest_stop = notice["reason"]
            elif kind == "left":
                self._left[notice["rank"]] = None
            # The first departure ends every rank's collectives, so later ones need no relay.
            if kind != "left" or len(self._left) == 1:
                self._send(notice, but=source)
        if kind == "stop":
            self._on_stop(notice["reason"])
            return
        self._end()
        if kind == "failed" and self.failure:
            self._on_failure(self.failure)

    def _note_wait(self, wait: Wait) -> None:
        with self._lock:
            self._board.add(wait)
            deadlock = self._board.deadlock(wait)
            pending = any(each.name == wait.group and each.completed < wait.number for each in self.channels)
            warning = self._board.warning(wait, time.monotonic()) if pending else None
        if deadlock:
            self.fail(CollectiveMismatch(deadlock))
        elif warning:
            logger.warning("%s", warning)

    def _handle_messages(self) -> None:
        with self._lock:
            waiting, self._unhandled = self._unhandled, []
            for connection, notice in waiting:
                if callback := self._on_message.get(notice["topic"]):
                    _reply(connection, notice["number"], callback(notice["message"]))
                else:
                    self._unhandled.append((connection, notice))

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            for position, connection in list(self._control.items()):
                selector.register(connection.socket, selectors.EVENT_READ, position)
                self._read_notices(position)  # Some may have come in the same read as the welcome.
            while self._control:
                for key, _ in selector.select():
                    if not (self._control[key.data].fill() and self._read_notices(key.data)):
                        selector.unregister(key.fileobj)
                        self._disconnect(key.data)

    def _read_notices(self, position: int) -> bool:
        connection = self._control[position]
        try:
            while notice := connection.take_notice():
                match notice["kind"]:
                    case "waiting":
                        connection.send({"kind": "noted"})
                        self._note_wait(Wait(**notice["wait"]))
                    case "noted":
                        self.chief_answers = True
                    case "message":
                        with self._lock:
                            self._unhandled.append((connection, notice))
                            self._handle_messages()
                    case "handled":
                        with self._lock:
                            self._replies[notice["number"]] = notice["reply"]
                            self._changed.notify_all()
                    case _:
                        self._spread(notice, source=position)
        except BadSignature:
            return False
        return True

    def _disconnect(self, position: int) -> None:
        self._control.pop(position).close()
        rank = self.members[position]
        if rank not in self._left and not self.refusal and not self.failure:
            text = f"Rank {rank} died, or its machine cannot be reached. Its own output may say why."
            if self.position <= 1:  # Ranks that are stuck in the user's own collectives never raise.
                logger.error("%s", text)
            self.fail(RankFailed(text))


def _reply(connection: Connection, number: int, reply: Any) -> None:
    if isinstance(reply, concurrent.futures.Future):
        reply.add_done_callback(lambda done: _reply(connection, number, done.result()))
    else:
        connection.send({"kind": "handled", "number": number, "reply": reply})
