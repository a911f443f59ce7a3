"""A chief and its ranks: their store, and the watch that they keep on each other."""

import contextlib
import dataclasses
import logging
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence

from determined_lite._internal.ranks.connection import Forged, Line, Notice
from determined_lite._internal.ranks.handshake import join_chief, receive_ranks
from determined_lite._internal.ranks.mailbox import Mailbox, Message, Server
from determined_lite._internal.ranks.rendezvous import Place
from determined_lite._internal.ranks.settings import Settings
from determined_lite._internal.ranks.waits import Wait, WaitBoard
from determined_lite.errors import CollectiveMismatch, RankFailed

logger = logging.getLogger(__name__)

Failure = RankFailed | CollectiveMismatch

# How long a closing rank lets unresponsive peers take to let go, in seconds.
_PATIENCE = 30.0
_PATIENCE_AFTER_FAILURE = 1.0
_CLOSING_TICK = 0.02
_LAST_WORDS = 1.0


@dataclasses.dataclass
class Channel:
    """One sequence of collectives. Each waits for every rank, so counts differ by one at most."""

    name: str
    index: int
    inbox: "queue.SimpleQueue[Message | None]" = dataclasses.field(default_factory=queue.SimpleQueue)
    entered: int = 0
    completed: int = 0
    busy: bool = False
    assured: int = 0  # completed by a rank that has gone, so that the answer is on its way to us


@dataclasses.dataclass
class Events:
    """What a circle tells its team, from any thread."""

    failure: Callable[[Failure], None]
    stop: Callable[[int], None]


class Communicator:
    """Collectives pass through the store. Notices pass over each rank's line to the chief, which relays them.

    `members` are the job's rank numbers, the chief's first; a position is an index into them.
    """

    def __init__(
        self,
        place: Place,
        members: Sequence[int],
        position: int,
        channels: Sequence[str],
        settings: Settings,
        events: Events,
    ) -> None:
        self.members = members
        self.position = position
        self.settings = settings
        self.channels = [Channel(name, index) for index, name in enumerate(channels)]
        self.ended = False  # no further collective can succeed
        self.failure: Failure | None = None
        self.chief_answers = True
        self._events = events
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._messages_sent = self._messages_handled = 0
        self._unhandled: list[tuple[Line, Notice]] = []
        self._on_message: Callable[[Notice], None] | None = None
        self._board = WaitBoard(members, settings.warning_interval)
        self._left: list[int] = []
        self._highest_stop = -1
        self._refusal: str | None = None
        self._store_lost_at: float | None = None
        self._closing_until: float | None = None
        self._chief_closing = False
        self._server: Server | None = None

        with contextlib.ExitStack() as undo:
            if position == 0:
                self._server = Server(place.interface, place.store_port)
                undo.callback(self._server.close)
                session = receive_ranks(place, members, settings, self._server.port)
            else:
                session = join_chief(place, members, position, settings)
            self.seal = session.seal
            self._lines = session.lines
            for line in self._lines.values():
                undo.callback(line.close)
                line.give_up_after(settings.network_timeout)
            address = session.store_host, session.store_port
            try:
                self.mailbox = Mailbox(address, position, self.seal, self._deliver, self._lose_store)
            except RuntimeError as error:
                raise RankFailed(
                    f"Rank {members[position]} cannot reach rank {members[0]}'s store at "
                    f"{address[0]}:{address[1]}. Behind a firewall, set DET_LITE_CHIEF_PORT, "
                    "and open that port and the next."
                ) from error
            undo.pop_all()
        self._bell, self._bell_push = socket.socketpair()
        self._thread = threading.Thread(target=self._watch, name="det-lite: rank watch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def check(self, channel: Channel, number: int, call: str) -> None:
        """Raise if this collective can never complete."""
        if self._refusal:
            raise RuntimeError(f"{call} cannot be called {self._refusal}.")
        if self._store_lost_at is None and number <= channel.assured:
            return
        if self.failure:
            raise type(self.failure)(str(self.failure))
        if self._left:
            raise RankFailed(
                f"Rank {self._left[0]} left the job without calling {call}, which rank "
                f"{self.members[self.position]} has called. Every rank must make the same collective calls."
            )
        # The line is about to say why the store has gone.
        if self._store_lost_at is not None and time.monotonic() > self._store_lost_at + _LAST_WORDS:
            raise RankFailed(f"The connection to rank {self.members[0]}'s store broke during {call}.")

    def fail(self, failure: Failure) -> None:
        """End the circle on every rank. The first failure is the one that they all report."""
        mismatch = isinstance(failure, CollectiveMismatch)
        self._spread({"kind": "failed", "text": str(failure), "mismatch": mismatch, **self._progress()})

    def announce_stop(self, reason: int) -> None:
        self._spread({"kind": "stop", "reason": reason})

    def send_to_chief(self, message: Notice) -> None:
        if self._refusal:  # Checked first, because a forked child may have inherited a held lock.
            return
        with self._lock:
            number = self._messages_sent = self._messages_sent + 1
            self._tell({"kind": "message", "number": number, "message": message})
            # The watcher reads the reply, so it must not wait for one.
            while self._messages_handled < number and threading.current_thread() is not self._thread:
                if self._refusal or self.failure or self.members[0] in self._left:
                    return
                self._changed.wait()

    def on_message(self, callback: Callable[[Notice], None]) -> None:
        self._on_message = callback
        self._handle_messages()

    def report(self, wait: Wait) -> None:
        if self.position == 0:
            self._consider(wait)
        else:
            self.chief_answers = False
            self._tell({"kind": "waiting", "wait": dataclasses.asdict(wait)})

    def close(self) -> None:
        """The chief's store stays until the others have read their last answers, but not until they exit."""
        with self._lock:
            if self._refusal:
                return
            self._refusal = "after the DistributedContext was closed"
            self._end()
        patience = _PATIENCE_AFTER_FAILURE if self.failure else _PATIENCE
        try:
            self._tell({"kind": "left", "rank": self.members[self.position], **self._progress()})
            self.mailbox.close(patience)
            if self.position != 0:
                patience = _PATIENCE_AFTER_FAILURE
                self._finish_lines()
        finally:
            self._closing_until = time.monotonic() + patience
            self._bell_push.close()
            self._thread.join()
            if self._server:
                self._server.close()

    def disown(self) -> list[int]:
        """In a forked child: refuse all use, and return the descriptors to let go of."""
        self._refusal, self.ended = "in a process forked from a rank", True
        sockets = [self._bell, self._bell_push, *(line.socket for line in self._lines.values())]
        descriptors = self._server.disown() if self._server else []
        return descriptors + [each.fileno() for each in sockets if each.fileno() >= 0]

    def _progress(self) -> Notice:
        return {"completed": [channel.completed for channel in self.channels]}

    def _deliver(self, channel: int, message: Message) -> None:
        self.channels[channel].inbox.put(message)

    def _lose_store(self) -> None:
        if self._store_lost_at is None:
            self._store_lost_at = time.monotonic()
        self._end()

    def _end(self) -> None:
        self.ended = True
        for channel in self.channels:
            channel.inbox.put(None)
        with self._lock:
            self._changed.notify_all()

    def _handle_messages(self) -> None:
        with self._lock:
            while self._on_message and self._unhandled:
                line, notice = self._unhandled.pop(0)
                self._on_message(notice["message"])
                line.send({"kind": "handled", "number": notice["number"]})

    def _tell(self, notice: Notice, but: int | None = None) -> None:
        for position, line in list(self._lines.items()):
            if position != but:
                line.send(notice)

    def _finish_lines(self) -> None:
        for line in list(self._lines.values()):
            line.finish()

    def _spread(self, notice: Notice, source: int | None = None) -> None:
        """Act on a notice that concerns everyone, and pass it on if it is news."""
        kind = notice["kind"]
        with self._lock:
            for channel, completed in zip(self.channels, notice.get("completed", ()), strict=False):
                channel.assured = max(channel.assured, completed)
            if kind == "failed":
                if self.failure:
                    return
                self.failure = (CollectiveMismatch if notice["mismatch"] else RankFailed)(notice["text"])
            elif kind == "stop":
                if notice["reason"] <= self._highest_stop:
                    return
                self._highest_stop = notice["reason"]
            elif kind == "left":
                self._left.append(notice["rank"])
                self._chief_closing = self._chief_closing or notice["rank"] == self.members[0]
            # One departure is enough to end everyone's collectives.
            if kind != "left" or len(self._left) == 1:
                self._tell(notice, but=source)
        if kind == "stop":
            self._events.stop(notice["reason"])
            return
        self._end()
        if kind == "failed" and self.failure:
            self._events.failure(self.failure)

    def _consider(self, wait: Wait) -> None:
        with self._lock:
            self._board.add(wait)
            deadlock = self._board.deadlock(wait)
            pending = any(each.name == wait.group and each.completed < wait.number for each in self.channels)
            warning = self._board.warning(wait, time.monotonic()) if pending else None
        if deadlock:
            self.fail(CollectiveMismatch(deadlock))
        elif warning:
            logger.warning("%s", warning)

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector, self._bell:
            selector.register(self._bell, selectors.EVENT_READ)
            for position, line in list(self._lines.items()):
                selector.register(line.socket, selectors.EVENT_READ, position)
                self._read_notices(position)  # Some may have come in the same read as the welcome.
            while self._lines and (self._closing_until is None or time.monotonic() < self._closing_until):
                closing = self._chief_closing or self._closing_until is not None
                for key, _ in selector.select(_CLOSING_TICK if closing else None):
                    if key.data is None:
                        selector.unregister(self._bell)
                    elif not (self._lines[key.data].fill() and self._read_notices(key.data)):
                        selector.unregister(key.fileobj)
                        self._hang_up(key.data)
                if self._chief_closing and self._lines:
                    self._let_chief_go()
        while self._lines:
            self._lines.popitem()[1].close()

    def _read_notices(self, position: int) -> bool:
        line = self._lines[position]
        try:
            while notice := line.take():
                if notice["kind"] == "waiting":
                    line.send({"kind": "noted"})
                    self._consider(Wait(**notice["wait"]))
                elif notice["kind"] == "noted":
                    self.chief_answers = True
                elif notice["kind"] == "message":
                    self._unhandled.append((line, notice))
                    self._handle_messages()
                elif notice["kind"] == "handled":
                    with self._lock:
                        self._messages_handled = notice["number"]
                        self._changed.notify_all()
                elif notice["kind"] == "reading":
                    if self._closing_until is not None and not self.failure:
                        self._closing_until = time.monotonic() + _PATIENCE
                else:
                    self._spread(notice, source=position)
        except Forged:
            return False
        return True

    def _let_chief_go(self) -> None:
        if any(channel.busy for channel in self.channels):
            self._tell({"kind": "reading"})
            return
        self._tell({"kind": "left", "rank": self.members[self.position], **self._progress()})
        self.mailbox.close(_PATIENCE)
        self._lines.pop(0).close()

    def _hang_up(self, position: int) -> None:
        self._lines.pop(position).close()
        rank = self.members[position]
        if rank not in self._left and not self._refusal and not self.failure:
            text = f"Rank {rank} died, or its machine cannot be reached. Its own output may say why."
            if self.position <= 1:  # Others may be stuck in the user's own collectives, and never raise.
                logger.error("%s", text)
            self.fail(RankFailed(text))
        if position == 0:
            self._lose_store()
            self.mailbox.sever()
