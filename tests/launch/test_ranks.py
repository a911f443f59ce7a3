"""Several ranks and several machines under the supervisor, and Determined's entry points."""

import contextlib
import os
import re
import signal

import pytest

from determined_lite import list_runs, open_run
from tests.launch.support import PYTHON, det_lite, is_alive, start, states, stored_output, write_ranks_script
from tests.support.processes import Job, run_script
from tests.support.ranks import NO_DNS
from tests.support.servers import free_port

# Rank 1 is killed in attempt 1. In attempt 2 both wait to be stopped, and then save slowly.
RANKS = """
    import os, time
    from determined_lite import core

    with core.init() as ctx:
        rank = ctx.distributed.rank
        assert ctx.distributed.size == 2 and os.environ["DET_LITE_JOB_SECRET"]
        if (ctx.info.attempt, rank) == (1, 1):
            os.kill(os.getpid(), 9)
        ctx.preempt.should_preempt()
        print(f"rank {rank} listening pid {os.getpid()} pid {os.getppid()}\\n", end="")
        while not ctx.preempt.should_preempt():
            time.sleep(0.02)
        with ctx.checkpoint.store_path({"steps_completed": 1}, shard=True) as (path, _):
            time.sleep(float(os.environ.get("SAVE_SECONDS", 0)))
            (path / f"shard-{rank}").write_text("saved")
"""


@pytest.mark.slow
def test_a_killed_rank_restarts_all_and_a_save_may_outlast_torchruns_timeout(tmp_path):
    write_ranks_script(tmp_path / "train.py", RANKS)
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1, "SAVE_SECONDS": 3}
    with start(tmp_path, "run", "--nproc-per-node=2", "--", PYTHON, "train.py", env=env) as job:
        job.wait_for("rank 0 listening")
        job.wait_for("rank 1 listening")
        processes = set(map(int, re.findall(r"pid (\d+)", job.output)))
        for pid in (job.process.pid, *processes):  # as Slurm does
            os.kill(pid, signal.SIGTERM)
        assert job.wait() == 75, job.output
    assert "rank 1 was killed by SIGKILL" in job.output
    assert not any(map(is_alive, processes))
    (run,) = list_runs(tmp_path / "storage")
    assert states(run) == ["failed", "preempted"]
    assert len(run.checkpoints()) == 1


@contextlib.contextmanager
def two_machines(folder, *command, secrets=("", ""), options=()):
    options = [*options, "--nodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--run=one"]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                start(
                    folder,
                    "run",
                    *options,
                    f"--node-rank={rank}",
                    "--",
                    *command,
                    env={"DET_LITE_JOB_SECRET": secret},
                )
            )
            for rank, secret in enumerate(secrets)
        ]


@pytest.mark.slow
def test_machines_restart_together_and_a_signal_to_any_stops_all(tmp_path):
    write_ranks_script(tmp_path / "train.py", RANKS)
    with two_machines(tmp_path, PYTHON, "train.py") as (first, second):
        first.wait_for("rank 0 listening", 120)
        second.wait_for("rank 1 listening")
        second.send(signal.SIGUSR2)
        assert (first.wait(), second.wait()) == (75, 75), first.output + second.output
    run = open_run("one", tmp_path / "storage")
    assert states(run) == ["failed", "preempted"]
    assert len(run.checkpoints()) == 1
    assert "rank 1 listening" in stored_output(tmp_path / "storage", "one", 2, node=1)


def test_a_machine_with_another_secret_is_rejected(tmp_path):
    with two_machines(tmp_path, "true", secrets=("one secret", "another")) as (first, second):
        assert second.wait() == 1
        assert "DET_LITE_JOB_SECRET" in second.output and "Traceback" not in second.output
        first.send(signal.SIGTERM)
        assert first.wait() == 75


@pytest.mark.slow
def test_losing_a_supervisor_ends_the_other_machine(tmp_path):
    script = 'echo "began pid $$"; exec sleep 600'
    with two_machines(tmp_path, "sh", "-c", script) as (first, second):
        first.wait_for("began")
        second.wait_for("began")
        second.send(signal.SIGKILL)
        assert first.wait() == 1
        assert "lost" in first.output and "Restart" not in first.output
        assert not is_alive(int(re.search(r"pid (\d+)", first.output)[1]))


@pytest.mark.slow
def test_torch_distributed_prefixes_output_and_passes_the_exit_code_on(tmp_path):
    script = """
        echo "$WORLD_SIZE $1"
        until [ -e both-have-spoken ]; do sleep 0.1; done
        exit $((RANK * 9))
    """
    entry = ["-m", "determined_lite.launch.torch_distributed", "--nproc_per_node", "2", "--"]
    with Job(tmp_path, *entry, "sh", "-c", script, "sh", "--n $$ ${local_rank}", env=NO_DNS) as job:
        for rank in (0, 1):
            job.wait_for(f"[rank={rank}] 2 --n $$ ${{local_rank}}\n")
        (tmp_path / "both-have-spoken").touch()
        assert job.wait() == 9


@pytest.mark.slow
def test_torch_distributed_starts_no_more_ranks_under_a_supervisor_that_has(tmp_path):
    entry = [PYTHON, "-m", "determined_lite.launch.torch_distributed"]
    output = det_lite(tmp_path, "run", "--nproc-per-node=2", "--", *entry, "sh", "-c", "echo of $WORLD_SIZE")
    assert sorted(re.findall(r"\[rank=(\d)\] of 2", output)) == ["0", "1"]


def test_wrap_rank(tmp_path):
    wrap = ["-m", "determined_lite.launch.wrap_rank"]
    script = r"""
        printf 'a\rb\r\n\377\n'
        trap 'printf end; exit 5' TERM
        echo ready >&2
        while :; do sleep 0.05; done
    """
    with Job(tmp_path, *wrap, "NONE,MINE", "--", "sh", "-c", script, env={"MINE": 3}) as job:
        job.wait_for("ready")
        job.send(signal.SIGTERM)
        assert job.wait() == 5
    expected = [f"[rank=3] {text}" for text in ("a", "b", "end", "ready", "\ufffd")]
    assert sorted(job.output.splitlines()) == expected
    assert "NONE is neither" in run_script(tmp_path, *wrap, "NONE", "true", expect=1)
