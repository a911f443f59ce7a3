"""Where the ranks of a job find their chief, so that no two jobs choose the same place."""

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

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from determined_lite._internal.ranks.connection import MessageSigner
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.schedulers.rank_layout import Environment, Layout, is_loopback, srun_layout
from determined_lite.errors import RankFailed

Address = str | tuple[str, int]

LOOPBACK = "127.0.0.1"
_EVERY_IPV4_INTERFACE, _EVERY_INTERFACE = "0.0.0.0", "::"

DEFAULT_STORE_PORT, DEFAULT_DOOR_PORT = 12360, 12376

# Below the ports that kernels and Kubernetes hand out.
_DERIVED_PORTS = range(20000, 29000)
_AGENT_KEY = "determined_lite/chief"
_BUSY_PORT_PATIENCE = 10.0

# Each of these is the same on all ranks of a job on one machine, and differs between jobs.
_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "DET_ALLOCATION_ID")


class Place(abc.ABC):
    """The chief's doors, which are open only while ranks join. Each bears the name of its job."""

    interface = LOOPBACK  # where the chief listens
    store_port = 0  # the port that its store would like

    @abc.abstractmethod
    def open_doors(self) -> list[tuple[str, socket.socket]]:
        """On the chief: each listening socket with its job's name."""

    @abc.abstractmethod
    def doors(self) -> list[tuple[str, Address]]:
        """On other ranks: where the chief may be now, each with the name to expect there."""

    def close(self) -> None:  # noqa: B027
        """Joining is over."""


class NamedPlace(Place):
    """Abstract Unix sockets, which need neither a port nor a folder. Workers try the first name only."""

    def __init__(self, jobs: Sequence[str]) -> None:
        self._doors = [(job, f"\0det-lite-{job}") for job in jobs]

    def open_doors(self) -> list[tuple[str, socket.socket]]:
        with contextlib.ExitStack() as opened:
            doors = []
            for job, address in self._doors:
                door = opened.enter_context(socket.socket(socket.AF_UNIX))
                try:
                    door.bind(address)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    raise RankFailed(
                        "Another rank 0 on this machine is waiting for its ranks, and nothing tells its job "
                        "from this one. Give each job its own DET_LITE_JOB_SECRET or port_offset."
                    ) from None
                door.listen(socket.SOMAXCONN)
                doors.append((job, door))
            opened.pop_all()
        return doors

    def doors(self) -> list[tuple[str, Address]]:
        return [self._doors[0]]


class PortPlace(Place):
    """The first free one of a few ports that every rank can work out."""

    def __init__(self, jobs: Sequence[str], host: str, ports: Sequence[int] = ()) -> None:
        self.interface = _interface_for(host)
        self._host = host
        self._ports = {job: ports or _derived_ports(job) for job in jobs}

    def open_doors(self) -> list[tuple[str, socket.socket]]:
        return [(job, _listen_on_any(self.interface, ports)) for job, ports in self._ports.items()]

    def doors(self) -> list[tuple[str, Address]]:
        job, ports = next(iter(self._ports.items()))
        return [(job, (self._host, port)) for port in ports]


class AgentPlace(Place):
    """Any free port, posted in torchrun's own store.

    That store outlives restarts, and agents disagree on how many there were. So ranks may read an old
    posting: its door is shut, and they read again.
    """

    def __init__(self, environment: Environment, host: str, port: int) -> None:
        self.interface = _interface_for(host)
        self._host = host
        self._port = port
        self._posted = False
        address = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
        try:
            self._agent = TCPStore(*address, timeout=datetime.timedelta(seconds=60))
        except RuntimeError as error:
            raise RankFailed(
                f"torchrun's store at {address[0]}:{address[1]} cannot be reached. Check that torchrun is "
                "still running, and that the script leaves MASTER_ADDR and MASTER_PORT as it set them."
            ) from error

    def open_doors(self) -> list[tuple[str, socket.socket]]:
        job, door = os.urandom(12).hex(), _listen_on_any(self.interface, [self._port])
        self._agent.set(_AGENT_KEY, json.dumps([job, door.getsockname()[1]]))
        self._posted = True
        return [(job, door)]

    def doors(self) -> list[tuple[str, Address]]:
        posting = self._agent.get(_AGENT_KEY) if self._agent.check([_AGENT_KEY]) else b""
        if not posting:
            return []
        job, port = json.loads(posting)
        return [(job, (self._host, port))]

    def close(self) -> None:
        if self._posted:
            self._agent.set(_AGENT_KEY, "")  # Deleting it could strand a rank between check and get.
        del self._agent


def machine_place(*jobs: str) -> Place:
    """A place that only this machine can reach."""
    return NamedPlace(jobs) if sys.platform == "linux" else PortPlace(jobs, LOOPBACK)


def choose_place(
    environment: Environment, layout: Layout, chief_ip: str | None, store_port: int, door_port: int
) -> Place:
    """The best place that this job's launcher allows."""
    if text := environment.get("DET_LITE_CHIEF_PORT"):
        if not text.isdecimal():
            raise ValueError(f"DET_LITE_CHIEF_PORT must be a port number, not {text!r}.")
        door_port, store_port = int(text), int(text) + 1
    if not (0 < door_port < 65536 and 0 < store_port < 65536):
        raise ValueError(f"The chief's ports must be from 1 to 65535, not {door_port} and {store_port}.")
    ports_chosen = bool(text) or (store_port, door_port) != (DEFAULT_STORE_PORT, DEFAULT_DOOR_PORT)
    one_machine = layout.cross_size == 1

    place: Place
    if _started_by_agent(environment, layout):
        host = LOOPBACK if one_machine else _chief_host(environment, chief_ip, in_step=False)
        place = AgentPlace(environment, host, door_port if ports_chosen and not one_machine else 0)
    else:
        step = srun_layout(environment)
        in_step = step is not None and (step.rank, step.size) == (layout.rank, layout.size)
        if in_step:
            marks = [slurm.raw_job_id(environment) or "", slurm.step_id(environment)]
        else:
            marks = [environment.get(name, "") for name in ("MASTER_PORT", "DET_LITE_JOB_SECRET")]
        if one_machine:
            return _unlaunched_place(environment, [*marks, str(door_port)], told_apart=any(marks))
        job = MessageSigner(*marks, str(door_port)).name("job")
        derive = (in_step or environment.get("MASTER_PORT")) and not ports_chosen
        place = PortPlace([job], _chief_host(environment, chief_ip, in_step), [] if derive else [door_port])
        ports_chosen = not derive
    if ports_chosen and not one_machine:
        place.store_port = store_port
    return place


def listen(interface: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in interface else socket.AF_INET
    both = interface == _EVERY_INTERFACE
    return socket.create_server(
        (interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def own_address(interface: str) -> str:
    """Where the chief reaches what it has opened on `interface`."""
    return LOOPBACK if interface in (_EVERY_IPV4_INTERFACE, _EVERY_INTERFACE) else interface


def _unlaunched_place(environment: Environment, marks: list[str], told_apart: bool) -> Place:
    jobs = [slurm.raw_job_id(environment) or "", *(environment.get(name, "") for name in _JOB_VARIABLES)]
    marks = [*marks, str(os.getuid()), *jobs]
    anyone = MessageSigner(*marks).name("job")
    if told_apart:
        return machine_place(anyone)
    # Processes from `multiprocessing` inherit a random key, which names their job when nothing else does.
    family = MessageSigner(*marks, multiprocessing.current_process().authkey.hex()).name("job")
    return machine_place(family) if multiprocessing.parent_process() else machine_place(anyone, family)


def _started_by_agent(environment: Environment, layout: Layout) -> bool:
    found = [environment.get(name) for name in ("TORCHELASTIC_USE_AGENT_STORE", "RANK", "WORLD_SIZE")]
    return found == ["True", str(layout.rank), str(layout.size)]


def _interface_for(host: str) -> str:
    if is_loopback(host):
        return LOOPBACK if host == "localhost" else host
    if re.fullmatch(r"[\d.]+", host) or not socket.has_dualstack_ipv6():
        return _EVERY_IPV4_INTERFACE
    return _EVERY_INTERFACE


def _derived_ports(job: str) -> list[int]:
    return [_DERIVED_PORTS[int(job[start : start + 6], 16) % len(_DERIVED_PORTS)] for start in (0, 6, 12, 18)]


def _listen_on_any(interface: str, ports: Sequence[int]) -> socket.socket:
    # Another job's door shuts as soon as its ranks have joined, so a busy port is worth a short wait.
    deadline = time.monotonic() + _BUSY_PORT_PATIENCE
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
    if host := chief_ip or environment.get("DET_CHIEF_IP") or environment.get("MASTER_ADDR"):
        return host
    if in_step and (node := slurm.first_step_node(environment)):
        return slurm.node_host(node)
    raise ValueError(
        "A job on several machines needs rank 0's address: pass chief_ip, or set DET_CHIEF_IP or MASTER_ADDR."
    )
