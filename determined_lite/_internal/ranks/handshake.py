"""The handshake by which ranks join their chief.

The chief greets under the job's name, so a rank says nothing at a stranger's door. Everything after that
is sealed with a key made of the job's secret and a fresh nonce, so nothing carries over from another session.
"""

import contextlib
import dataclasses
import logging
import os
import selectors
import socket
import time
from collections.abc import Sequence

from determined_lite._internal.ranks.connection import Forged, Line, MessageSigner, Notice
from determined_lite._internal.ranks.rendezvous import LOOPBACK, Address, Place, own_address
from determined_lite._internal.ranks.settings import Settings
from determined_lite._internal.ranks.waits import name_ranks
from determined_lite.errors import RankFailed

logger = logging.getLogger(__name__)

_KNOCK_TIMEOUT = 5.0
_TICK = 0.2


@dataclasses.dataclass
class Session:
    """What a rank has once everyone has joined."""

    seal: MessageSigner
    lines: dict[int, Line]  # by the position of the rank at the other end
    store_host: str
    store_port: int


class _Patience:
    """Warns at intervals while joining drags on, and ends it at the timeout."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start = time.monotonic()
        self._next_warning = settings.warning_interval

    def check(self, waiter: int, missing: str) -> None:
        waited = time.monotonic() - self._start
        if waited > self._settings.join_timeout:
            raise RankFailed(
                f"Rank {waiter} gave up after {waited:.0f} s of waiting for {missing} to join the job. "
                "Every rank must call core.init() or DistributedContext(), with the same ports, MASTER_PORT "
                "and DET_LITE_JOB_SECRET. DET_LITE_JOIN_TIMEOUT sets this limit."
            )
        if waited > self._next_warning:
            self._next_warning = waited + self._settings.warning_interval
            logger.warning("Rank %d has waited %.0f s for %s to join the job.", waiter, waited, missing)


class _Reception:
    """The chief's side."""

    def __init__(self, members: Sequence[int], settings: Settings) -> None:
        self._members = members
        self._settings = settings
        self._nonce = os.urandom(16).hex()
        self._seal = MessageSigner(settings.secret, self._nonce)
        self._selector = selectors.DefaultSelector()
        self._lines: dict[int, Line] = {}
        self._challenges: dict[Line, str] = {}
        self._warned_of_stranger = False

    def run(self, place: Place, store_port: int) -> Session:
        try:
            self._wait_for_everyone(place)
        except BaseException as error:
            reason = str(error) if isinstance(error, RankFailed) else f"Rank 0 failed: {error!r}"
            for line, challenge in self._challenges.items():
                line.send({"challenge": challenge, "refused": reason})
            self._lines.clear()
            raise
        finally:
            # The doors shut before anyone is welcomed, so a rank's next session cannot come in by them.
            joined = {line.socket for line in self._lines.values()}
            for key in list(self._selector.get_map().values()):
                if isinstance(key.fileobj, socket.socket) and key.fileobj not in joined:
                    key.fileobj.close()
            self._selector.close()
            place.close()
        for line in self._lines.values():
            line.send({"challenge": self._challenges[line], "store_port": store_port})
        return Session(self._seal, self._lines, own_address(place.interface), store_port)

    def _wait_for_everyone(self, place: Place) -> None:
        for job, door in place.open_doors():
            door.setblocking(False)
            self._selector.register(door, selectors.EVENT_READ, job)
        patience = _Patience(self._settings)
        while missing := [rank for at, rank in enumerate(self._members) if at and at not in self._lines]:
            patience.check(self._members[0], name_ranks(missing))
            for key, _ in self._selector.select(_TICK):
                if isinstance(key.data, Line):
                    self._hear(key.data)
                elif isinstance(key.fileobj, socket.socket):
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        self._greet(Line(key.fileobj.accept()[0], MessageSigner(key.data)))

    def _greet(self, line: Line) -> None:
        line.send({"nonce": self._nonce, "proof": self._seal.name("chief")})
        line.seal = self._seal
        self._selector.register(line.socket, selectors.EVENT_READ, line)

    def _hear(self, line: Line) -> None:
        try:
            if line.fill():
                if hello := line.take():
                    self._admit(line, hello)
                return
        except Forged:
            if not self._warned_of_stranger:
                logger.warning("Turned away a process that tried to join without this job's secret.")
            self._warned_of_stranger = True
        for position, joined in self._lines.items():
            if joined is line:
                raise RankFailed(f"Rank {self._members[position]} died while the job was starting.")
        self._selector.unregister(line.socket)
        line.close()

    def _admit(self, line: Line, hello: Notice) -> None:
        self._challenges[line] = hello["challenge"]
        position, size = hello["position"], hello["size"]
        advice = "If these are two jobs, give each its own DET_LITE_JOB_SECRET or port_offset."
        if size != len(self._members):
            raise RankFailed(
                f"Rank {position} expects {size} ranks, but rank 0 expects {len(self._members)}. {advice}"
            )
        if position in self._lines:
            raise RankFailed(f"Two processes claim to be rank {self._members[position]}. {advice}")
        self._lines[position] = line


def receive_ranks(place: Place, members: Sequence[int], settings: Settings, store_port: int) -> Session:
    """On the chief: wait for all the other members, and tell them where the store is."""
    return _Reception(members, settings).run(place, store_port)


def join_chief(place: Place, members: Sequence[int], position: int, settings: Settings) -> Session:
    """On other ranks: find the chief, and wait with it for the rest."""
    patience = _Patience(settings)
    me, chief = members[position], members[0]
    with contextlib.closing(place):
        line, greeting = _find_chief(place, patience, me, chief)
    try:
        line.give_up_after(settings.network_timeout)
        line.seal = MessageSigner(settings.secret, greeting["nonce"])
        challenge = os.urandom(16).hex()
        line.send({"position": position, "size": len(members), "challenge": challenge})
        if greeting["proof"] != line.seal.name("chief"):
            raise RankFailed(f"DET_LITE_JOB_SECRET differs between rank {me} and rank {chief}. Set it alike.")
        host = LOOPBACK if line.socket.family == socket.AF_UNIX else line.socket.getpeername()[0]
        welcome = _next_notice(line, None)
        if welcome is None or welcome["challenge"] != challenge:
            raise RankFailed(f"Rank {chief} died while the job was starting.")
        if "refused" in welcome:
            raise RankFailed(welcome["refused"])
    except BaseException:
        line.close()
        raise
    return Session(line.seal, {0: line}, host, welcome["store_port"])


def _find_chief(place: Place, patience: _Patience, me: int, chief: int) -> tuple[Line, Notice]:
    pause = 0.002
    while True:
        doors = place.doors()
        for job, address in doors:
            if found := _knock(job, address):
                return found
        tried = ", ".join(f"{door[0]}:{door[1]}" for _, door in doors if isinstance(door, tuple))
        patience.check(me, f"rank {chief} (tried {tried})" if tried else f"rank {chief}")
        time.sleep(pause)
        pause = min(pause * 1.5, _TICK)


def _knock(job: str, address: Address) -> tuple[Line, Notice] | None:
    with contextlib.ExitStack() as opened, contextlib.suppress(OSError, Forged):
        if isinstance(address, str):
            connection = opened.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(_KNOCK_TIMEOUT)
            connection.connect(address)
        else:
            connection = opened.enter_context(socket.create_connection(address, _KNOCK_TIMEOUT))
        line = Line(connection, MessageSigner(job))
        if greeting := _next_notice(line, _KNOCK_TIMEOUT):
            opened.pop_all()
            return line, greeting
    return None


def _next_notice(line: Line, timeout: float | None) -> Notice | None:
    line.socket.settimeout(timeout)
    while (notice := line.take()) is None and line.fill():
        pass
    line.socket.settimeout(None)
    return notice
