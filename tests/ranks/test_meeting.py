import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import types

import pytest

from determined_lite import open_run
from determined_lite._internal.launch.supervisor import nodes
from determined_lite._internal.ranks.connection import MessageSigner
from determined_lite._internal.schedulers.rank_layout import TORCHRUN_NAMES
from determined_lite._internal.schedulers.slurm import first_step_node
from determined_lite.core._distributed import DistributedContext, detect
from determined_lite.errors import RankFailed
from tests.support.processes import Job, wait_until, write_script
from tests.support.ranks import NO_DNS, Ranks, free_port, rank_outcomes, run_ranks

NO_LAUNCHER = dict.fromkeys([*TORCHRUN_NAMES, "MASTER_ADDR", "MASTER_PORT", "DET_LITE_JOB_SECRET"])


def names(rank, name, late_rank=None, release=None):
    if rank == late_rank:
        wait_until(release.exists)
    with contextlib.closing(detect()) as ranks:
        return ranks.allgather((name, rank))


def srun(rank, job):
    return {
        **NO_LAUNCHER,
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_STEP_NODELIST": "localhost,other",
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": 0,
        "SLURM_NODEID": rank,
    }


@pytest.mark.parametrize("told_apart_by", ["secret", "MASTER_PORT", "Slurm step"])
def test_two_jobs_that_start_together_stay_apart(tmp_path, told_apart_by):
    port = free_port()

    def environment(job):
        marks = {
            "secret": lambda rank: {"MASTER_PORT": port},
            "MASTER_PORT": lambda rank: {"DET_LITE_JOB_SECRET": None},
            "Slurm step": lambda rank: srun(rank, f"{os.getpid()}{job}"),
        }
        return lambda rank: {**marks[told_apart_by](rank), "DET_LITE_SLOW_RANK_WARNING": 0.2}

    with (
        Ranks(names, 2, "a", 1, tmp_path / "go", env=environment(1)) as lacks_worker,
        Ranks(names, 2, "b", 0, tmp_path / "go", env=environment(2)) as lacks_chief,
    ):
        lacks_worker.wait_for("s for rank 1 to join the job", 0)
        lacks_chief.wait_for("s for rank 0 ", 1)
        (tmp_path / "go").touch()
        assert lacks_worker.results() == [[("a", 0), ("a", 1)]] * 2
        assert lacks_chief.results() == [[("b", 0), ("b", 1)]] * 2


def bare(rank, size, machines, options):
    place = {"local_rank": rank, "local_size": size, "cross_rank": 0, "cross_size": 1}
    if machines > 1:
        place = {"local_rank": 0, "local_size": 1, "cross_rank": rank, "cross_size": size}
    with contextlib.closing(DistributedContext(rank=rank, size=size, **place, **options)) as ranks:
        return ranks.allgather(os.getppid())


def spawner(_, release):
    """A job of its own, with nothing but its parent process to tell it from another."""
    multiprocessing.current_process().authkey = os.urandom(16)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        chief = pool.apply_async(bare, (0, 2, 1, {}))
        wait_until(release.exists)
        return [pool.apply(bare, (1, 2, 1, {})), chief.get()] == [[os.getpid()] * 2] * 2


def test_two_spawned_jobs_on_the_default_ports_do_not_collide(tmp_path):
    with Ranks(spawner, 2, tmp_path / "go", env={**NO_LAUNCHER, "DET_LITE_SLOW_RANK_WARNING": 0.2}) as jobs:
        for job in range(2):
            jobs.wait_for("for rank 1 to join", job)
        (tmp_path / "go").touch()
        assert jobs.results() == [True, True]


def test_the_bare_constructor_spans_machines_and_does_not_use_pub_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = {"chief_ip": "127.0.0.1", "pub_port": taken.getsockname()[1], "pull_port": free_port()}
        assert [len(found) for found in run_ranks(bare, 2, 2, 2, options, env=NO_LAUNCHER)] == [2, 2]


def test_several_machines_need_the_chiefs_address():
    with pytest.raises(ValueError, match="pass chief_ip, or set DET_CHIEF_IP"):
        bare(1, 2, 2, {})


def from_launcher(rank, launcher):
    if launcher == "horovod":
        numbers = {
            "rank": rank,
            "size": 2,
            "local_rank": 0,
            "local_size": 1,
            "cross_rank": rank,
            "cross_size": 2,
        }
        hvd = types.SimpleNamespace(**{name: value.__int__ for name, value in numbers.items()})
        ranks = DistributedContext.from_horovod(hvd)
    else:
        os.environ.update(LOCAL_SIZE="1", CROSS_RANK=str(rank), CROSS_SIZE="2")
        ranks = getattr(DistributedContext, f"from_{launcher}")()
    with contextlib.closing(ranks):
        return ranks.allgather((ranks.cross_rank, ranks.local_size))


@pytest.mark.parametrize("launcher", ["horovod", "deepspeed", "torch_distributed"])
def test_each_launchers_constructor_prefers_det_chief_ip(launcher):
    env = {"DET_CHIEF_IP": "127.0.0.1", "MASTER_ADDR": "unused.invalid"}
    assert run_ranks(from_launcher, 2, launcher, machines=2, env=env) == [[(0, 1), (1, 1)]] * 2


def test_a_slurm_node_name_that_does_not_resolve_is_put_to_scontrol(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$3" = n07.invalid ] && echo "   NodeAddr=127.0.0.1 NodeHostName=x"\n')
    scontrol.chmod(0o755)
    extra = {"PATH": tmp_path, "SLURM_STEP_NODELIST": "n[07-08].invalid"}
    found = run_ranks(names, 2, "a", env=lambda rank: {**srun(rank, os.getpid()), **extra})
    assert found == [[("a", 0), ("a", 1)]] * 2
    assert first_step_node({"SLURM_STEP_NODELIST": "rack[1-2]-n[07,09],login"}) == "rack1-n07"


@pytest.mark.parametrize(
    ("last_rank_has", "message"),
    [
        ({"RANK": 1}, "Two processes claim to be rank 1"),
        ({"LOCAL_RANK": 1}, "Number each machine's ranks from 0"),
    ],
)
def test_ranks_that_contradict_each_other_all_fail(last_rank_has, message):
    def environment(rank):
        size = {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}
        return {**size, **last_rank_has} if rank == 2 else size

    assert all(message in str(outcome.error) for outcome in rank_outcomes(names, 3, "a", env=environment))


def test_ranks_that_disagree_on_the_size_fail():
    outcomes = rank_outcomes(
        names, 2, "a", env=lambda rank: {"WORLD_SIZE": 2 + rank, "LOCAL_WORLD_SIZE": 2 + rank}
    )
    assert all("Rank 1 expects 3 ranks, but rank 0 expects 2" in str(each.error) for each in outcomes)


def test_a_rank_that_never_starts_is_named_at_the_timeout():
    env = {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "DET_LITE_JOIN_TIMEOUT": 0.3}
    (outcome,) = rank_outcomes(names, 1, "a", env=env)
    assert "waiting for ranks 1, 2 to join" in str(outcome.error)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_while_joining_fails_the_rest(victim):
    env = {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "DET_LITE_SLOW_RANK_WARNING": 0.2}
    with Ranks(names, 2, "a", env=env) as job:
        job.wait_for("for rank 2 to join", 0)
        job.send(victim, signal.SIGKILL)
        assert f"Rank {victim} died while the job was starting" in str(job.outcome(1 - victim).error)


def test_a_rank_with_another_secret_is_turned_away():
    def environment(rank):
        return {**srun(rank, os.getpid()), "DET_LITE_JOB_SECRET": f"secret-{rank}"}

    with Ranks(names, 2, "a", env=environment) as job:
        assert "DET_LITE_JOB_SECRET differs" in str(job.outcome(1).error)
        job.wait_for("Turned away a process", 0)
        assert "secret-" not in job.output()


class Noticed:
    def __reduce__(self):
        return print, ("was unpickled",)


def sends_with_another_key(rank, size):
    with contextlib.closing(detect()) as ranks:
        if rank == 1:
            ranks._groups._communicators[0].signer = MessageSigner("another job")
        ranks.gather([Noticed(), bytes(size)])
        ranks.allgather(None)


@pytest.mark.parametrize("size", [0, 1_000_000])
def test_a_message_without_the_jobs_key_is_never_unpickled(size):
    for outcome in rank_outcomes(sends_with_another_key, 2, size):
        assert "gather() was not signed with this job's key" in str(outcome.error)
        assert "was unpickled" not in outcome.output


def listening_addresses(rank):
    with contextlib.closing(detect()) as ranks:
        found = []
        for descriptor in map(int, os.listdir("/dev/fd")):
            with (
                contextlib.suppress(OSError),
                socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as each,
            ):
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.append(each.getsockname()[0])
        ranks.allgather(None)
        return found


@pytest.mark.skipif(sys.platform != "linux", reason="needs SO_ACCEPTCONN")
def test_one_machine_ignores_its_address_and_nothing_listens_after_joining():
    assert run_ranks(listening_addresses, 2, env={"MASTER_ADDR": "chief.invalid"}) == [[], []]


@pytest.mark.slow
def test_plain_torchrun_restarts_its_workers_on_the_same_store_and_a_file_stops_them(tmp_path):
    script = write_script(
        tmp_path / "train.py",
        """
        import os, sys, time
        from determined_lite import core
        from determined_lite.core._distributed import detect

        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        first = detect()
        first.allgather(None)
        if attempt == "0":
            first.broadcast(None) if first.rank == 0 else os._exit(1)
        first.close()

        if first.rank == 0:
            del os.environ["DET_LITE_STOP_FILE"]  # as if the file were on another machine
        with core.init(run="job", checkpoint_storage="storage") as ctx:
            step = 0
            while not ctx.preempt.should_preempt():
                if (step := step + 1) == 2 and first.rank == 0:
                    print("training")
                time.sleep(0.02)
            with ctx.checkpoint.store_path({"steps_completed": step}, shard=True) as (folder, _):
                (folder / f"rank-{first.rank}").write_text(str(step))

        second = detect()
        sys.stdout.write(f"result {second.allgather((attempt, second.rank))}\\n")
        if (child := os.fork()) == 0:
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        second.allgather(None)
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    env = {**NO_DNS, "DET_LITE_STOP_FILE": "halt", "PYTHONWARNINGS": "ignore:This process"}  # of the fork
    with Job(tmp_path, *torchrun, script, env=env) as job:
        job.wait_for("training", 120)
        (tmp_path / "halt").touch()
        assert job.wait() == 1 and "exitcode: 75" in job.output, job.output
    run = open_run("job", tmp_path / "storage")
    (checkpoint,) = run.checkpoints()
    shards = checkpoint.download(tmp_path / "copy").glob("rank-*")
    assert [int(shard.read_text()) for shard in shards] == [checkpoint.steps_completed] * 2
    assert run.state == "preempted"
    assert job.output.count("result [('1', 0), ('1', 1)]\n") == 2


def test_node_0_keeps_waiting_after_it_refuses_a_machine():
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        peers = nodes.Peers(nodes.Cluster(2, 0, "127.0.0.1", 0), "secret")
        gathered = thread.submit(peers.gather, print, print, lambda: False)
        with pytest.raises(RankFailed, match="Node 1 expects 3 nodes, but node 0 expects 2"):
            nodes.join(nodes.Cluster(3, 1, "127.0.0.1", peers.port), "secret", lambda: False)
        connection = nodes.join(nodes.Cluster(2, 1, "127.0.0.1", peers.port), "secret", lambda: False)
        gathered.result()
        thread.submit(peers.dismiss, 7)
        with contextlib.closing(connection):
            assert connection.receive() == {"leave": 7, "rejoin": False}
