"""Where the ranks of a job find their chief. The address is chosen so that no two jobs share it."""

import abc
import contextlib
import datetime
import errno
import json
import multiprocessing
import os
import re
import socket
import sys
import time
from collections.abc import Sequence

from determined_lite._internal.ranks.connection import MessageSigner
from determined_lite._internal.schedulers import slurm, torchrun
from determined_lite._internal.schedulers.rank_layout import Environment, Layout, is_loopback, srun_layout
from determined_lite._internal.util.extras import missing_extra
from determined_lite.errors import RankFailed

Address = str | tuple[str, int]

_LOOPBACK = "127.0.0.1"
_EVERY_IPV4_INTERFACE, _EVERY_INTERFACE = "0.0.0.0", "::"

_DEFAULT_PORT = 12376

# Below the ports that kernels and Kubernetes hand out.
_DERIVED_PORTS = range(20000, 29000)
_AGENT_KEY = "determined_lite/chief"
_BUSY_PORT_TIMEOUT = 10.0

# Each of these is the same on all ranks of a job on one machine, and differs between jobs.
_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "DET_ALLOCATION_ID")


class Rendezvous(abc.ABC):
    """The chief's listeners, which are open only while ranks join."""

    @abc.abstractmethod
    def open_listeners(self) -> list[tuple[str, socket.socket]]:
        """On the chief: each listening socket with its job id."""

    @abc.abstractmethod
    def addresses(self) -> list[tuple[str, Address]]:
        """On other ranks: where the chief may be now, each with the job id to expect there."""

    def close(self) -> None:  # noqa: B027
        """Called once joining has ended."""


class UnixRendezvous(Rendezvous):
    """Abstract Unix sockets, which need no port or folder. Other ranks try only the first job id."""

    def __init__(self, jobs: Sequence[str]) -> None:
        self._addresses = [(job, f"\0det-lite-{job}") for job in jobs]

    def open_listeners(self) -> list[tuple[str, socket.socket]]:
        with contextlib.ExitStack() as opened:
            listeners = []
            for job, address in self._addresses:
                listener = opened.enter_context(socket.socket(socket.AF_UNIX))
                try:
                    listener.bind(address)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    raise RankFailed(
                        "Another rank 0 on this machine is waiting for its ranks, and nothing tells its job "
                        "from this one. Give each job its own DET_LITE_JOB_SECRET or port_offset."
                    ) from None
                listener.listen(socket.SOMAXCONN)
                listeners.append((job, listener))
            opened.pop_all()
        return listeners

    def addresses(self) -> list[tuple[str, Address]]:
        return [self._addresses[0]]


class PortRendezvous(Rendezvous):
    """The first free one of a few ports that every rank can compute."""

    def __init__(self, jobs: Sequence[str], host: str, ports: Sequence[int] = ()) -> None:
        self._interface = interface_for(host)
        self._host = host
        self._ports = {job: ports or _derived_ports(job) for job in jobs}

    def open_listeners(self) -> list[tuple[str, socket.socket]]:
        return [(job, _listen_on_any(self._interface, ports)) for job, ports in self._ports.items()]

    def addresses(self) -> list[tuple[str, Address]]:
        job, ports = next(iter(self._ports.items()))
        return [(job, (self._host, port)) for port in ports]


class TorchrunRendezvous(Rendezvous):
    """Any free port, posted in torchrun's own store.

    That store outlives restarts, and agents disagree on how many there were. So a rank may read an old
    port. Nothing of this job listens there, and the rank reads again.
    """

    def __init__(self, environment: Environment, host: str, port: int) -> None:
        self._interface = interface_for(host)
        self._host = host
        self._port = port
        self._posted = False
        try:
            from torch.distributed import TCPStore  # type: ignore[attr-defined]
        except ImportError as error:
            raise missing_extra("A job started by torchrun", "torch") from error
        address = torchrun.store_address(environment)
        try:
            self._agent = TCPStore(*address, timeout=datetime.timedelta(seconds=60))
        except RuntimeError as error:
            raise RankFailed(
                f"torchrun's store at {address[0]}:{address[1]} cannot be reached. Check that torchrun is "
                "still running, and that the script leaves MASTER_ADDR and MASTER_PORT as it set them."
            ) from error

    def open_listeners(self) -> list[tuple[str, socket.socket]]:
        job, listener = os.urandom(12).hex(), _listen_on_any(self._interface, [self._port])
        self._agent.set(_AGENT_KEY, json.dumps([job, listener.getsockname()[1]]))
        self._posted = True
        return [(job, listener)]

    def addresses(self) -> list[tuple[str, Address]]:
        posted = self._agent.get(_AGENT_KEY) if self._agent.check([_AGENT_KEY]) else b""
        if not posted:
            return []
        job, port = json.loads(posted)
        return [(job, (self._host, port))]

    def close(self) -> None:
        if self._posted:
            self._agent.set(_AGENT_KEY, "")  # Deleting it could block a rank between check and get.
        del self._agent


def machine_rendezvous(*jobs: str) -> Rendezvous:
    """A rendezvous that only this machine can reach."""
    return UnixRendezvous(jobs) if sys.platform == "linux" else PortRendezvous(jobs, _LOOPBACK)


def choose_rendezvous(
    environment: Environment, layout: Layout, chief_ip: str | None, port: int
) -> Rendezvous:
    """The best rendezvous that this job's launcher allows."""
    if text := environment.get("DET_LITE_CHIEF_PORT"):
        if not text.isdecimal():
            raise ValueError(f"DET_LITE_CHIEF_PORT must be a port number, not {text!r}.")
        port = int(text)
    if not 0 < port < 65536:
        raise ValueError(f"The chief's port must be from 1 to 65535, not {port}.")
    port_chosen = bool(text) or port != _DEFAULT_PORT
    one_machine = layout.cross_size == 1

    if torchrun.shares_store(environment, layout):
        host = _LOOPBACK if one_machine else _chief_host(environment, chief_ip, in_step=False)
        return TorchrunRendezvous(environment, host, port if port_chosen and not one_machine else 0)
    step = srun_layout(environment)
    in_step = step is not None and (step.rank, step.size) == (layout.rank, layout.size)
    if in_step:
        ids = [slurm.raw_job_id(environment) or "", slurm.step_id(environment)]
    else:
        ids = [torchrun.master_port(environment), environment.get("DET_LITE_JOB_SECRET", "")]
    if one_machine:
        return _one_machine_rendezvous(environment, [*ids, str(port)], distinct=any(ids))
    job = MessageSigner(*ids, str(port)).name("job")
    derive = (in_step or torchrun.master_port(environment)) and not port_chosen
    return PortRendezvous([job], _chief_host(environment, chief_ip, in_step), [] if derive else [port])


def listen(interface: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in interface else socket.AF_INET
    both = interface == _EVERY_INTERFACE
    return socket.create_server(
        (interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def _one_machine_rendezvous(environment: Environment, ids: list[str], distinct: bool) -> Rendezvous:
    jobs = [slurm.raw_job_id(environment) or "", *(environment.get(name, "") for name in _JOB_VARIABLES)]
    ids = [*ids, str(os.getuid()), *jobs]
    by_user = MessageSigner(*ids).name("job")
    if distinct:
        return machine_rendezvous(by_user)
    # Processes from `multiprocessing` inherit a random key, which names their job when nothing else does.
    by_parent = MessageSigner(*ids, multiprocessing.current_process().authkey.hex()).name("job")
    return (
        machine_rendezvous(by_parent)
        if multiprocessing.parent_process()
        else machine_rendezvous(by_user, by_parent)
    )


def interface_for(host: str) -> str:
    if is_loopback(host):
        return _LOOPBACK if host == "localhost" else host
    if re.fullmatch(r"[\d.]+", host) or not socket.has_dualstack_ipv6():
        return _EVERY_IPV4_INTERFACE
    return _EVERY_INTERFACE


def _derived_ports(job: str) -> list[int]:
    return [_DERIVED_PORTS[int(job[start : start + 6], 16) % len(_DERIVED_PORTS)] for start in (0, 6, 12, 18)]


def _listen_on_any(interface: str, ports: Sequence[int]) -> socket.socket:
    # Another job closes its listener as soon as its ranks have joined, so a busy port may soon be free.
    deadline = time.monotonic() + _BUSY_PORT_TIMEOUT
    while True:
        for port in ports:
            try:
                return listen(interface, port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        if time.monotonic() > deadline:
            raise RankFailed(
                f"Rank 0 found port {', '.join(map(str, ports))} in use. "
                "Give every rank another port_offset or DET_LITE_CHIEF_PORT."
            )
        time.sleep(0.1)


def _chief_host(environment: Environment, chief_ip: str | None, in_step: bool) -> str:
    if host := chief_ip or environment.get("DET_CHIEF_IP") or torchrun.master_host(environment):
        return host
    if in_step and (node := slurm.first_step_node(environment)):
        return slurm.node_host(node)
    raise ValueError(
        "A job on several machines needs rank 0's address: pass chief_ip, or set DET_CHIEF_IP or MASTER_ADDR."
    )
