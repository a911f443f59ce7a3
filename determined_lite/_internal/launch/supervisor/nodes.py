"""The link between the supervisors of a job on several machines.

Node 0 decides when to start, stop, signal and give up, so that all machines restart together and a stop
request on any of them reaches all.
"""

import dataclasses
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.supervisor.exit_status import Exit
from determined_lite._internal.launch.supervisor.rank_probe import Pulse, RankState
from determined_lite._internal.ranks.connection import Connection
from determined_lite._internal.ranks.handshake import Acceptor, Membership, Settings, join_chief
from determined_lite._internal.ranks.rendezvous import interface_for, listen
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.stopping.progress import Counts
from determined_lite._internal.util import secrets

DEFAULT_PORT = 29400

_CLOSE_TIMEOUT = 5.0
_JOIN_ADVICE = "Run the same command on every machine, each with its --node-rank."


class Cluster(NamedTuple):
    """The machines of a job, as one of them sees it."""

    size: int
    rank: int
    host: str  # the first machine's
    port: int
    job: str = ""  # tells jobs apart that have no secret
    replaces_nodes: bool = False  # the scheduler replaces a machine that leaves, and lets the others run on

    def membership(self) -> Membership:
        # People start these by hand, so node 0 keeps waiting while a wrong command is corrected.
        return Membership("node", range(self.size), self.rank, _JOIN_ADVICE, replaceable=True)

    def torchrun_options(self, port: int) -> list[str]:
        options = {"nnodes": self.size, "node-rank": self.rank, "master-addr": self.host, "master-port": port}
        return [f"--{name}={value}" for name, value in options.items()]


class NodeExit(NamedTuple):
    node: int
    exit: Exit


Event = NodeExit | None  # None only wakes the supervisor


class Peers:
    """The other machines, as the first one sees them. Without a cluster there are none."""

    def __init__(self, cluster: Cluster | None = None, secret: str | None = None) -> None:
        """`secret` is one that all the machines know already. Without it, they are sent a new one."""
        self.size = cluster.size if cluster else 1
        self.lost = False
        self.secret = secret or os.urandom(24).hex()
        self.trouble: Callable[[], str | None] = lambda: None  # why they will never join, if known
        self.pulses: dict[int, Pulse] = {}  # the latest of each machine whose command is running
        self._states: dict[int, RankState] = {}
        self._cluster = cluster
        self._shared_secret = secret or ""
        self._connections: dict[int, Connection] = {}
        self._readers: list[threading.Thread] = []
        self._dismissed = False
        self._listener = _listen(cluster.host, cluster.port) if cluster else None
        self.port: int = self._listener.getsockname()[1] if self._listener else 0

    def gather(
        self,
        post: Callable[[Event], object],
        request_stop: Callable[[StopReason], object],
        stopping: Callable[[], bool],
    ) -> None:
        """Wait until every machine has joined, or until `stopping()`."""
        if self._cluster is None or self._listener is None:
            return

        def give_up() -> bool:
            if not stopping() and (trouble := self.trouble()):
                raise errors.RankFailed(trouble)
            return stopping()

        with self._listener:
            acceptor = Acceptor(self._cluster.membership(), _settings(self._shared_secret))
            joined = acceptor.accept([(self._cluster.job, self._listener)], give_up)
        self._connections = {node: connection for node, (connection,) in joined.items()}
        for node in self._connections:
            reader = threading.Thread(target=self._read, args=(node, post, request_stop), daemon=True)
            self._readers.append(reader)
            reader.start()

    @property
    def can_be_replaced(self) -> bool:
        return self._cluster is not None and self._cluster.replaces_nodes

    def renewed(self) -> "Peers":
        """The same machines or their replacements, before any has joined."""
        peers = Peers(self._cluster, self._shared_secret)
        peers.secret = self.secret
        return peers

    def start(self, launch_config: LaunchConfig) -> list[str]:
        """Have every machine start the command. Returns this machine's options for torchrun."""
        if self._cluster is None:
            return []
        with _listen(self._cluster.host, 0) as probe:
            port = probe.getsockname()[1]  # A new port keeps out the ranks of an earlier start.
        public = launch_config._replace(
            storage=_public(launch_config.storage), known_storage=_public(launch_config.known_storage)
        )
        self.tell(start=public._asdict(), port=port, secret=None if self._shared_secret else self.secret)
        return self._cluster.torchrun_options(port)

    def ask_for_states(self) -> dict[int, RankState]:
        """The result fills up, by rank, as the machines answer."""
        self._states = {}
        self.tell(states=True)
        return self._states

    def tell(self, **notice: Any) -> None:
        for connection in self._connections.values():
            connection.send(notice)

    def dismiss(self, exit_code: int, *, rejoin: bool = False) -> None:
        """With `rejoin`, the machines that were not asked to stop join the next group."""
        self._dismissed = True
        self.tell(leave=exit_code, rejoin=rejoin)
        for connection in self._connections.values():
            connection.shutdown()
        for reader in self._readers:
            reader.join(_CLOSE_TIMEOUT)
        for connection in self._connections.values():
            connection.close()

    def _read(
        self, node: int, post: Callable[[Event], object], request_stop: Callable[[StopReason], object]
    ) -> None:
        while notice := self._connections[node].receive():
            if "stop" in notice:
                request_stop(StopReason(notice["stop"]))
            elif "pulse" in notice:
                ranks, counts = notice["pulse"]
                self.pulses[node] = Pulse(ranks, Counts(*counts))
            elif "state" in notice:
                state = RankState(*notice["state"])
                self._states[state.rank] = state
            else:
                self.pulses.pop(node, None)
                post(NodeExit(node, Exit(*notice["exit"])))
        self.pulses.pop(node, None)
        if not self._dismissed:
            self.lost = True
            post(NodeExit(node, Exit(1, f"the lost node {node}")))


def join(cluster: Cluster, secret: str | None, stopping: Callable[[], bool]) -> Connection | None:
    """On another machine: connect to node 0. None if `stopping()` comes first."""
    addresses = [(cluster.job, (cluster.host, cluster.port))]
    connections = join_chief(lambda: addresses, cluster.membership(), _settings(secret), stopping)
    return connections[0] if connections else None


def _settings(secret: str | None) -> Settings:
    return dataclasses.replace(Settings.read(os.environ), secret=secret or "")


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(interface_for(host), port)
    except OSError as error:
        raise errors.RankFailed(
            f"Port {port} cannot be opened: {error.strerror}. Give every machine another --master-port."
        ) from None


def holds_secret(storage: str) -> bool:
    if not storage.lstrip().startswith("{"):
        return False
    config = json.loads(storage)
    return bool(secrets.mask(config) != config)


def _public(storage: str | None) -> str | None:
    """The link is signed but not encrypted, so credentials are not sent over it."""
    return None if storage is None or holds_secret(storage) else storage
