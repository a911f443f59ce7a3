"""A real two-node Slurm on loopback. Mark its tests `services` and `xdist_group("slurm")`."""

import os
import pathlib
import re
import secrets
import socket
import subprocess
import tempfile
import time

import pytest

from tests.support.processes import wait_until

_SCRIPT = pathlib.Path(__file__).parents[2] / ".ci/slurm-up.sh"

CPUS_PER_NODE = 96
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

    def end_time_limit(self, job):
        """Retry, because Slurm rejects "now" as past if a second ends between scontrol and the controller."""

        def is_accepted():
            command = ["scontrol", "update", f"JobId={job}", "EndTime=now"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            assert done.returncode == 0 or "Invalid time" in done.stderr, done.stderr
            return done.returncode == 0

        wait_until(is_accepted)

    def wait(self, job, describe=lambda: "", timeout=150):
        """Wait until the job, or every task of an array, has ended for good. Return their states."""

        def ended():
            time.sleep(1)
            states = set(self.call("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").split())
            return states if states <= set(ENDED) else None

        return wait_until(ended, timeout, describe)


def _three_free_ports():
    while True:
        first = 20_000 + secrets.randbelow(9000)  # below those that the kernel hands out
        try:
            for port in range(first, first + 3):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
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
