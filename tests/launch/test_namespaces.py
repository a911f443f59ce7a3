"""Two machines that share only a network link and a bucket. Needs root."""

import contextlib
import signal
import subprocess

import pytest

from tests.launch.support import DET_LITE, PYTHON, final_weights, write_paced_ddp
from tests.support.processes import Job
from tests.support.ranks import NO_DNS
from tests.support.servers import ACCESS_KEY, SECRET_KEY, find_program
from tests.support.stores import BUCKET, s3_environment

# In the same worker as the Slurm tests, so that the uninterrupted run is made once.
pytestmark = [pytest.mark.services, pytest.mark.xdist_group("slurm")]

CHIEF = "192.0.2.1"
STORAGE = f"s3://{BUCKET}/runs"
ENVIRONMENT = {**NO_DNS, **s3_environment(f"http://{CHIEF}:9000"), "no_proxy": "*"}


class Machine:
    """Network and mount namespaces of its own, in which `disk` is a private filesystem."""

    def __init__(self, stack, folder):
        self._stack, self._folder, self.disk = stack, folder, folder / "disk"
        self.disk.mkdir(exist_ok=True)
        script = 'mount -t tmpfs disk "$0" && ip link set lo up && echo booted && exec cat'
        holder = Job(folder, "sh", "-c", script, self.disk, command=["unshare", "--net", "--mount"])
        stack.enter_context(holder).wait_for("booted")
        self.pid = holder.process.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "env", f"--chdir={self.disk}"]

    def ip(self, arguments):
        subprocess.run([*self.enter, "ip", *arguments.split()], check=True)

    def start(self, *command, **env):
        own = {
            "TMPDIR": self.disk,
            "HOME": self.disk,
            "XDG_DATA_HOME": self.disk,
            "XDG_CACHE_HOME": self.disk,
        }
        job = Job(self._folder, *command, command=self.enter, env={**ENVIRONMENT, **own, **env})
        return self._stack.enter_context(job)


def test_ddp_is_stopped_and_continues_exactly_with_only_a_bucket_in_common(tmp_path, uninterrupted_weights):
    script = write_paced_ddp(tmp_path)
    with contextlib.ExitStack() as stack:
        machines = [Machine(stack, tmp_path) for _ in range(2)]
        machines[0].ip(f"link add name cable type veth peer name cable netns {machines[1].pid}")
        for number, machine in enumerate(machines, 1):
            machine.ip(f"address add 192.0.2.{number}/24 dev cable")
            machine.ip("link set cable up")
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        (tmp_path / "objects" / BUCKET).mkdir(parents=True)
        server = [find_program("minio"), "server", "--address", f"{CHIEF}:9000", tmp_path / "objects"]
        machines[0].start(
            *server, MINIO_ROOT_USER=ACCESS_KEY, MINIO_ROOT_PASSWORD=SECRET_KEY, **quiet
        ).wait_for("API:")

        def launch():
            options = ["--nodes=2", f"--master-addr={CHIEF}", f"--storage={STORAGE}"]
            return [
                machine.start(
                    *[*DET_LITE, "run", *options, f"--node-rank={rank}", "--", PYTHON, script, "--steps=300"],
                    GLOO_SOCKET_IFNAME="cable",
                )
                for rank, machine in enumerate(machines)
            ]

        first, second = launch()
        second.wait_for("training\ntraining", 120)
        second.send(signal.SIGTERM)
        assert (first.wait(), second.wait()) == (75, 75), first.output + second.output
        first, second = launch()
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
        assert "attempt 2" in first.output and "resuming at step" in first.output
        assert final_weights(first.output) == uninterrupted_weights
        assert not list((tmp_path / "disk").iterdir())
