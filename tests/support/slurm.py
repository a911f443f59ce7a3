"""A real two-node Slurm on loopback. Mark its tests `services` and `xdist_group("slurm")`."""

import os
import pathlib
import re
import socket
import subprocess
import tempfile
import time

import pytest

from tests.support.processes import wait_until
from tests.support.servers import free_port

_SCRIPT = pathlib.Path(__file__).parents[2] / ".ci/slurm-up.sh"

CPUS_PER_NODE = 48
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")


class Slurm:
    """Partitions: main, which is never preempted; low; and high, which preempts low."""

    def call(self, *command):
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def show(self, job):
        """The fields of `scontrol show job`, for a job or one task of an array."""
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def wait(self, job, describe=lambda: "", timeout=150):
        """Until the job and all its tasks have ended, skipping the delay after a requeue. Returns the states."""

        def ended():
            lines = self.call("squeue", "-h", "-r", "-t", "all", "-j", job, "-o", "%i %T %r").splitlines()
            rows = [line.split()[:3] for line in lines]
            for name, state, reason in rows:
                if (state, reason) == ("PENDING", "BeginTime"):
                    subprocess.run(
                        ["scontrol", "update", f"JobId={name}", "StartTime=now"], capture_output=True
                    )
            if all(state in ENDED for _, state, _ in rows):
                return {state for _, state, _ in rows}
            time.sleep(0.3)

        return wait_until(ended, timeout, describe)


def _three_free_ports():
    while True:
        first = free_port()
        try:
            for port in (first + 1, first + 2):
                socket.create_server(("127.0.0.1", port)).close()
        except (OSError, OverflowError):
            continue
        return first


@pytest.fixture(scope="session")
def slurm():
    with (
        tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        settings = {"PORT": _three_free_ports(), "CPUS": CPUS_PER_NODE, "GRACE": 60, "KILLWAIT": 20}
        environment = {**os.environ, **{f"SLURM_TEST_{name}": str(value) for name, value in settings.items()}}
        try:
            subprocess.run([_SCRIPT, "up", folder], env=environment, stdout=subprocess.DEVNULL, check=True)
            patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
            yield Slurm()
        finally:
            subprocess.run([_SCRIPT, "down", folder], check=True)
