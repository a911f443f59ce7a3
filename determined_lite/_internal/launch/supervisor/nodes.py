"""The link between the supervisors of a job on several machines.

The first one decides everything: when to start, stop, signal and give up. So every machine restarts
together, and a stop request on any of them reaches all.
"""

import contextlib
import ipaddress
import json
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.launch.supervisor.exit_status import Exit
from determined_lite._internal.ranks.connection import Forged, Line, MessageSigner, Notice
from determined_lite._internal.ranks.settings import Settings
from determined_lite._internal.schedulers.rank_layout import is_loopback
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

DEFAULT_PORT = 29400

_HANDSHAKE_SECONDS = 5.0
_TICK = 0.1


class Cluster(NamedTuple):
    """The machines of a job, as one of them sees it."""

    size: int
    rank: int
    host: str  # the first machine's
    port: int
    job: str = ""  # tells jobs apart that have no secret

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
        self.trouble: Callable[[], str | None] = lambda: None  # why they will never come, if known
        self._cluster = cluster
        self._shared_secret = secret or ""
        self._lines: dict[int, Line] = {}
        self._readers: list[threading.Thread] = []
        self._dismissed = False
        self._door = _listen(cluster.host, cluster.port) if cluster else None
        self.port: int = self._door.getsockname()[1] if self._door else 0

    def gather(
        self,
        post: Callable[[Event], object],
        request_stop: Callable[[StopReason], object],
        stopping: Callable[[], bool],
    ) -> None:
        """Wait until every machine has joined, or until `stopping()`."""
        if self._door is None:
            return
        settings = Settings.read(os.environ)
        patience = _Patience(settings)
        with self._door:
            while (missing := sorted(set(range(1, self.size)) - set(self._lines))) and not stopping():
                if trouble := self.trouble():
                    raise errors.RankFailed(trouble)
                patience.check(f"node {', '.join(map(str, missing))}")
                if select.select([self._door], [], [], _TICK)[0]:
                    self._admit(self._door.accept()[0], missing)
        for node, line in self._lines.items():
            line.give_up_after(settings.network_timeout)
            reader = threading.Thread(target=self._read, args=(node, post, request_stop), daemon=True)
            self._readers.append(reader)
            reader.start()

    def start(self, launch_config: LaunchConfig) -> list[str]:
        """Have every machine start the command. Returns this machine's options for torchrun."""
        if self._cluster is None:
            return []
        with _listen(self._cluster.host, 0) as probe:
            port = probe.getsockname()[1]  # A new one each time, so that no rank meets an earlier start's.
        public = launch_config._replace(
            storage=_public(launch_config.storage), known_storage=_public(launch_config.known_storage)
        )
        self.tell(start=public._asdict(), port=port, secret=None if self._shared_secret else self.secret)
        return self._cluster.torchrun_options(port)

    def tell(self, **notice: Any) -> None:
        for line in self._lines.values():
            line.send(notice)

    def dismiss(self, exit_code: int) -> None:
        self._dismissed = True
        self.tell(leave=exit_code)
        for line in self._lines.values():
            line.finish()
        for reader in self._readers:
            reader.join(_HANDSHAKE_SECONDS)
        for line in self._lines.values():
            line.close()

    def _admit(self, connection: socket.socket, missing: list[int]) -> None:
        assert self._cluster is not None
        line, nonce = Line(connection, MessageSigner(self._cluster.job)), os.urandom(16).hex()
        line.send({"nonce": nonce})
        line.seal = MessageSigner(self._cluster.job, self._shared_secret, nonce)
        hello = receive(line, _HANDSHAKE_SECONDS)
        if hello and hello["node"] in missing and hello["size"] == self.size:
            line.send({"welcome": hello["challenge"]})
            self._lines[hello["node"]] = line
        else:
            logger.warning("Turned away a machine whose --nodes, --node-rank or job secret does not fit.")
            line.close()

    def _read(
        self, node: int, post: Callable[[Event], object], request_stop: Callable[[StopReason], object]
    ) -> None:
        while notice := receive(self._lines[node]):
            if "stop" in notice:
                request_stop(StopReason(notice["stop"]))
            else:
                post(NodeExit(node, Exit(*notice["exit"])))
        if not self._dismissed:
            self.lost = True
            post(NodeExit(node, Exit(1, f"the lost node {node}")))


def join(cluster: Cluster, secret: str | None, stopping: Callable[[], bool]) -> Line | None:
    """From another machine: reach the first one. None if `stopping()` comes first."""
    settings = Settings.read(os.environ)
    patience = _Patience(settings)
    while not stopping():
        with contextlib.suppress(OSError):
            address = cluster.host, cluster.port
            line = Line(socket.create_connection(address, _HANDSHAKE_SECONDS), MessageSigner(cluster.job))
            if greeting := receive(line, settings.network_timeout):
                line.seal = MessageSigner(cluster.job, secret or "", greeting["nonce"])
                challenge = os.urandom(16).hex()
                line.send({"node": cluster.rank, "size": cluster.size, "challenge": challenge})
                if receive(line, settings.network_timeout) == {"welcome": challenge}:
                    line.give_up_after(settings.network_timeout)
                    return line
                line.close()
                raise errors.RankFailed(
                    "Node 0 turned this machine away. Give every machine the same --nodes and "
                    "DET_LITE_JOB_SECRET, and a --node-rank of its own."
                )
            line.close()
        patience.check(f"node 0 at {cluster.host}:{cluster.port}")
        time.sleep(_TICK)
    return None


def receive(line: Line, timeout: float | None = None) -> Notice | None:
    """The next notice, or None if the connection ends, stays silent or is a stranger's."""
    try:
        line.socket.settimeout(timeout)
        while (notice := line.take()) is None and line.fill():
            pass
        line.socket.settimeout(None)
    except (Forged, OSError):
        return None
    return notice


class _Patience:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start = self._warned = time.monotonic()

    def check(self, missing: str) -> None:
        now = time.monotonic()
        if now - self._start > self._settings.join_timeout:
            raise errors.RankFailed(
                f"Gave up after {now - self._start:.0f} s of waiting for {missing}. Run the same command on "
                "every machine, each with its --node-rank. DET_LITE_JOIN_TIMEOUT sets this limit."
            )
        if now - self._warned > self._settings.warning_interval:
            self._warned = now
            logger.warning("Still waiting for %s after %.0f s.", missing, now - self._start)


def _listen(host: str, port: int) -> socket.socket:
    try:
        if is_loopback(host):
            return socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        if _is_ipv4(host) or not socket.has_dualstack_ipv6():
            return socket.create_server(("", port))
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    except OSError as error:
        raise errors.RankFailed(
            f"Port {port} cannot be opened: {error.strerror}. Give every machine another --master-port."
        ) from None


def _is_ipv4(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 4
    except ValueError:
        return False


def holds_secret(storage: str) -> bool:
    if not storage.lstrip().startswith("{"):
        return False
    config = json.loads(storage)
    return bool(secrets.mask(config) != config)


def _public(storage: str | None) -> str | None:
    """The link is signed but not encrypted, so each machine brings its own credentials."""
    return None if storage is None or holds_secret(storage) else storage
