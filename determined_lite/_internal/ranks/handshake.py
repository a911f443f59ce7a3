"""How ranks join rank 0, and how the supervisors of several machines join node 0.

The chief first sends a greeting signed with the job id. A member replies only if it verifies, so it never
joins another job. Later messages are signed with the job's secret and a new nonce, so nothing can be
replayed from an earlier session. The chief sends a welcome once every member has joined.
"""

import contextlib
import dataclasses
import logging
import os
import selectors
import socket
import time
from collections.abc import Callable, Sequence

from determined_lite._internal.ranks.connection import BadSignature, Connection, MessageSigner, Notice
from determined_lite._internal.ranks.rendezvous import Address
from determined_lite._internal.ranks.waits import name_ranks
from determined_lite._internal.schedulers.rank_layout import Environment
from determined_lite._internal.util.retry import Backoff
from determined_lite._internal.util.variables import read_seconds
from determined_lite.errors import RankFailed

logger = logging.getLogger(__name__)

_GREETING_TIMEOUT = 5.0
_TICK = 0.1
_BACKOFF = Backoff(first=0.002, longest=_TICK, factor=1.5)


@dataclasses.dataclass(frozen=True)
class Settings:
    secret: str = dataclasses.field(repr=False)
    join_timeout: float
    warning_interval: float
    network_timeout: float

    @classmethod
    def read(cls, environment: Environment) -> "Settings":
        return cls(
            secret=environment.get("DET_LITE_JOB_SECRET", ""),
            join_timeout=read_seconds(environment, "DET_LITE_JOIN_TIMEOUT", 900),
            warning_interval=read_seconds(environment, "DET_LITE_SLOW_RANK_WARNING", 60),
            network_timeout=read_seconds(environment, "DET_LITE_NETWORK_TIMEOUT", 30),
        )


@dataclasses.dataclass(frozen=True)
class Membership:
    """Who joins, as one member sees it."""

    noun: str  # "rank" or "node"
    members: Sequence[int]  # their numbers, the chief's first
    position: int  # this member's index in `members`
    advice: str  # what to check when joining fails
    connections: int = 1  # from each member to the chief
    replaceable: bool = False  # whether the chief keeps waiting after a member is refused or dies

    def name(self, *positions: int) -> str:
        return name_ranks((self.members[position] for position in positions), self.noun)


class _Patience:
    """Warns at intervals while joining takes long, and raises at the timeout."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self._name = membership.name(membership.position).capitalize()
        self._advice = membership.advice
        self._settings = settings
        self._start = time.monotonic()
        self._next_warning = settings.warning_interval

    def check(self, missing: Callable[[], str]) -> None:
        waited = time.monotonic() - self._start
        if waited > self._settings.join_timeout:
            raise RankFailed(
                f"{self._name} gave up after {waited:.0f} s of waiting for {missing()} to join the job. "
                f"{self._advice} DET_LITE_JOIN_TIMEOUT sets this limit."
            )
        if waited > self._next_warning:
            self._next_warning = waited + self._settings.warning_interval
            logger.warning("%s has waited %.0f s for %s to join the job.", self._name, waited, missing())


class Acceptor:
    """The chief's side of the handshake."""

    def __init__(self, membership: Membership, settings: Settings) -> None:
        self._membership = membership
        self._settings = settings
        self._nonce = os.urandom(16).hex()
        self._signer = MessageSigner(settings.secret, self._nonce)
        self._selector = selectors.DefaultSelector()
        self._hellos: dict[Connection, Notice] = {}
        self._joined: dict[tuple[int, int], Connection] = {}  # by position and connection index
        self._warned_of_stranger = False

    def accept(
        self, listeners: Sequence[tuple[str, socket.socket]], stopping: Callable[[], bool] = lambda: False
    ) -> dict[int, list[Connection]]:
        """Each member's connections by position, once all have joined or `stopping()` is true.

        `listeners` pairs each socket with its job id. They are closed afterwards.
        """
        size, count = len(self._membership.members), self._membership.connections
        try:
            for job, listener in listeners:
                listener.setblocking(False)
                self._selector.register(listener, selectors.EVENT_READ, job)
            patience = _Patience(self._membership, self._settings)
            while len(self._joined) < (size - 1) * count and not stopping():
                patience.check(lambda: self._membership.name(*filter(self._is_missing, range(1, size))))
                self._poll()
        except BaseException as error:
            chief = self._membership.name(0).capitalize()
            reason = str(error) if isinstance(error, RankFailed) else f"{chief} failed: {error!r}"
            for connection in self._hellos:
                self._answer(connection, refusal=reason)
            self._joined.clear()
            raise
        finally:
            # Listeners close before the welcome, so that a member's next session cannot connect to them.
            joined = {connection.socket for connection in self._joined.values()}
            for key in list(self._selector.get_map().values()):
                if isinstance(key.fileobj, socket.socket) and key.fileobj not in joined:
                    key.fileobj.close()
            self._selector.close()
        connections: dict[int, list[Connection]] = {}
        for (position, index), connection in sorted(self._joined.items()):
            connection.keep_alive(self._settings.network_timeout, while_sending=index == 0)
            self._answer(connection)
            connections.setdefault(position, []).append(connection)
        return connections

    def _is_missing(self, position: int) -> bool:
        return any((position, index) not in self._joined for index in range(self._membership.connections))

    def _poll(self) -> None:
        for key, _ in self._selector.select(_TICK):
            if isinstance(key.data, Connection):
                self._read(key.data)
            elif isinstance(key.fileobj, socket.socket):
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    connection = Connection(key.fileobj.accept()[0], MessageSigner(key.data))
                    connection.send({"nonce": self._nonce, "proof": self._signer.name("chief")})
                    connection.signer = self._signer
                    self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _read(self, connection: Connection) -> None:
        try:
            if connection.fill():
                if hello := connection.take_notice():
                    self._admit(connection, hello)
                return
        except BadSignature:
            if not self._warned_of_stranger:
                logger.warning("Turned away a process that tried to join without this job's secret.")
            self._warned_of_stranger = True
        if hello := self._hellos.get(connection):
            del self._joined[hello["position"], hello["index"]]
            member = self._membership.name(hello["position"]).capitalize()
            self._refuse(connection, f"{member} died while the job was starting.")
        else:
            self._drop(connection)

    def _admit(self, connection: Connection, hello: Notice) -> None:
        self._hellos[connection] = hello
        membership, position = self._membership, hello["position"]
        noun, size = membership.noun, len(membership.members)
        if hello["size"] != size:
            problem = f"{noun.capitalize()} {position} expects {hello['size']} {noun}s, "
            problem += f"but {membership.name(0)} expects {size}."
        elif (position, hello["index"]) in self._joined:
            problem = f"Two processes claim to be {membership.name(position)}."
        else:
            self._joined[position, hello["index"]] = connection
            return
        advice = "If these are two jobs, give each its own DET_LITE_JOB_SECRET or port."
        self._refuse(connection, f"{problem} {advice}")

    def _refuse(self, connection: Connection, reason: str) -> None:
        if not self._membership.replaceable:
            raise RankFailed(reason)
        logger.warning("%s", reason)
        self._answer(connection, refusal=reason)
        self._drop(connection)

    def _answer(self, connection: Connection, refusal: str | None = None) -> None:
        connection.send({"challenge": self._hellos[connection]["challenge"], "refusal": refusal})

    def _drop(self, connection: Connection) -> None:
        self._hellos.pop(connection, None)
        self._selector.unregister(connection.socket)
        connection.close()


def join_chief(
    addresses: Callable[[], Sequence[tuple[str, Address]]],
    membership: Membership,
    settings: Settings,
    stopping: Callable[[], bool] = lambda: False,
) -> list[Connection]:
    """The other side: connect to the chief, and wait for its welcome. Empty if `stopping()` comes first.

    `addresses()` lists where the chief may be now, each with the job id to expect there.
    """
    patience, chief = _Patience(membership, settings), membership.name(0)
    challenge = os.urandom(16).hex()
    hello = {"position": membership.position, "size": len(membership.members), "challenge": challenge}
    connections: list[Connection] = []
    candidates: Sequence[tuple[str, Address]] = []
    failures = 0

    def missing() -> str:
        tried = ", ".join(f"{at[0]}:{at[1]}" for _, at in candidates if isinstance(at, tuple))
        return f"{chief} (tried {tried})" if tried else chief

    with contextlib.ExitStack() as opened:
        # An answer before the last connection is open is a refusal, or the chief's death.
        while len(connections) < membership.connections and not (connections and _readable(connections[0])):
            if stopping():
                return []
            candidates = candidates if connections else addresses()
            for candidate in candidates:
                if found := _connect(*candidate):
                    connection, greeting = found
                    opened.callback(connection.close)
                    connection.keep_alive(settings.network_timeout, while_sending=not connections)
                    connection.signer = MessageSigner(settings.secret, greeting["nonce"])
                    connection.send({**hello, "index": len(connections)})
                    if greeting["proof"] != connection.signer.name("chief"):
                        me = membership.name(membership.position)
                        raise RankFailed(
                            f"DET_LITE_JOB_SECRET differs between {me} and {chief}. Set it alike."
                        )
                    connections.append(connection)
                    candidates = [candidate]
                    break
            else:
                patience.check(missing)
                failures += 1
                time.sleep(_BACKOFF.delay(failures))
        while not _readable(connections[0], _TICK):  # The others can take minutes to join.
            if stopping():
                return []
        for connection in connections:
            answer = connection.receive()
            if answer is None or answer["challenge"] != challenge:
                raise RankFailed(f"{chief.capitalize()} died while the job was starting.")
            if answer["refusal"]:
                raise RankFailed(answer["refusal"])
        opened.pop_all()
    return connections


def _connect(job: str, address: Address) -> tuple[Connection, Notice] | None:
    """A connection and its greeting, if the chief of `job` listens at `address`."""
    with contextlib.ExitStack() as opened, contextlib.suppress(OSError):
        if isinstance(address, str):
            connected = opened.enter_context(socket.socket(socket.AF_UNIX))
            connected.settimeout(_GREETING_TIMEOUT)
            connected.connect(address)
        else:
            connected = opened.enter_context(socket.create_connection(address, _GREETING_TIMEOUT))
        connection = Connection(connected, MessageSigner(job))
        if greeting := connection.receive(_GREETING_TIMEOUT):
            opened.pop_all()
            return connection, greeting
    return None


def _readable(connection: Connection, timeout: float = 0) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection.socket, selectors.EVENT_READ)
        return bool(selector.select(timeout))
