"""Two ranks on two network stacks, joined by one cable and nothing else. Needs root and iproute2."""

import contextlib
import ctypes
import os
import subprocess

import pytest

from determined_lite import core
from determined_lite.core._distributed import detect
from tests.support.processes import wait_until
from tests.support.ranks import Ranks
from tests.support.stores import BUCKET, s3_client, s3_environment

pytestmark = pytest.mark.services

CLONE_NEWNET = 0x40000000
CHIEF = "192.0.2.1"
S3 = f"http://{CHIEF}:9000"


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def enter_own_network(rank, meeting):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    (meeting / f"{rank}.new").write_text(str(os.getpid()))
    (meeting / f"{rank}.new").rename(meeting / str(rank))
    if rank == 0:
        wait_until((meeting / "1").exists)
        ip(f"link add cable0 type veth peer name cable1 netns {(meeting / '1').read_text()}")
        (meeting / "cable").touch()
    wait_until((meeting / "cable").exists)
    ip(f"address add 192.0.2.{rank + 1}/24 dev cable{rank}")
    ip(f"link set cable{rank} up")
    ip("link set lo up")


def saves_to_s3(rank, scratch):
    enter_own_network(rank, scratch)
    os.environ.update(DET_LITE_STAGING=str(scratch / f"disk-{rank}"))
    if rank == 0:
        from moto.server import ThreadedMotoServer

        ThreadedMotoServer(CHIEF, 9000, verbose=False).start()
        s3_client(S3).create_bucket(Bucket=BUCKET)
    ranks = detect()
    with core.init(distributed=ranks, checkpoint_storage=f"s3://{BUCKET}/runs", run="job") as ctx:
        with ctx.checkpoint.store_path(shard=True) as (folder, stored):
            (folder / f"shard-{rank}").write_text(str(rank))
        with ctx.checkpoint.restore_path(stored) as folder:
            return sorted(path.name for path in folder.glob("shard-*"))


def test_ranks_with_no_shared_folder_store_one_checkpoint(tmp_path):
    env = {**s3_environment(S3), "MASTER_ADDR": CHIEF, "no_proxy": "*"}
    with Ranks(saves_to_s3, 2, tmp_path, machines=2, env=env) as job:
        assert job.results(120) == [["shard-0", "shard-1"]] * 2


def loses_the_cable(rank, scratch):
    enter_own_network(rank, scratch)
    with contextlib.closing(detect()) as ranks:
        ranks.allgather(None)
        if rank == 1:
            ip("link set cable1 down")
        ranks.allgather(bytes(20_000_000))  # Rank 1 blocks while sending, rank 0 while waiting.


def test_a_machine_that_vanishes_without_a_word_fails_both_sides(tmp_path):
    env = {"MASTER_ADDR": CHIEF, "DET_LITE_NETWORK_TIMEOUT": 2}
    with Ranks(loses_the_cable, 2, tmp_path, machines=2, env=env) as job:
        for rank, outcome in enumerate(job.wait()):
            assert f"Rank {1 - rank} died, or its machine cannot be reached" in str(outcome.error), (
                job.output()
            )
