import os
import signal
import sys
import time

import pytest

import determined_lite
from determined_lite import core
from determined_lite.errors import CollectiveMismatch
from tests.support.processes import wait_until
from tests.support.ranks import Ranks, rank_outcomes, run_ranks


def trains_until_stopped(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        step = 0
        while not ctx.preempt.should_preempt():
            step += 1
            if step == 3:
                print("training")
        with ctx.checkpoint.store_path({"steps_completed": step}, shard=True) as (folder, _):
            os.kill(os.getpid(), signal.SIGTERM)  # launchers repeat themselves
            (folder / f"rank-{rank}").write_text(str(step))
    return step


@pytest.mark.parametrize("signalled", [0, 2])
def test_a_signal_on_one_rank_stops_all_at_the_same_call(tmp_path, signalled):
    with Ranks(trains_until_stopped, 4, tmp_path / "storage", machines=2) as job:
        job.wait_for("training", signalled)
        job.send(signalled, signal.SIGTERM)
        (step,) = set(job.results())
    run = determined_lite.open_run("job", tmp_path / "storage")
    (checkpoint,) = run.checkpoints()
    assert (run.state, checkpoint.steps_completed) == ("preempted", step)
    folder = checkpoint.download(tmp_path / "copy")
    assert [(folder / f"rank-{rank}").read_text() for rank in range(4)] == [str(step)] * 4


def only_the_chief_asks(rank, storage):
    with core.init(checkpoint_storage=storage, run="job", preempt_mode=core.PreemptMode.ChiefOnly) as ctx:
        if rank:
            with pytest.raises(RuntimeError, match=f"Rank {rank} called should_preempt"):
                ctx.preempt.should_preempt()
        told = False
        while not ctx.distributed.broadcast(rank == 0 and ctx.preempt.should_preempt()):
            if not told and ctx.preempt._signals.graceful:
                print("training")
                told = True


def test_with_chief_only_a_workers_signal_reaches_the_chief_and_spares_the_worker(tmp_path):
    with Ranks(only_the_chief_asks, 3, tmp_path) as job:
        job.wait_for("training", 2)
        job.send(2, signal.SIGTERM)
        job.results()
    assert determined_lite.open_run("job", tmp_path).state == "preempted"


def each_asks_alone(rank, storage):
    mode = core.PreemptMode.WorkersAskMaster
    with core.init(checkpoint_storage=storage, run="job", preempt_mode=mode) as ctx:
        assert not any(ctx.preempt.should_preempt() for _ in range(1 + 5 * rank))
        ctx.distributed.allgather(None)
        print("training")
        wait_until(ctx.preempt.should_preempt)


@pytest.mark.parametrize(
    ("rank", "signum", "state"), [(0, "SIGUSR2", "preempted"), (2, "SIGINT", "cancelled")]
)
def test_ranks_that_ask_alone_all_hear_of_one_ranks_signal(tmp_path, rank, signum, state):
    with Ranks(each_asks_alone, 3, tmp_path) as job:
        job.wait_for("training", rank)
        job.send(rank, signal.Signals[signum])
        job.results()
    assert determined_lite.open_run("job", tmp_path).state == state


def test_ranks_that_ask_alone_hear_of_a_death(tmp_path):
    with Ranks(each_asks_alone, 3, tmp_path) as job:
        for rank in range(3):
            job.wait_for("training", rank)
        job.send(1, signal.SIGKILL)
        assert all("Rank 1 died" in str(job.outcome(rank).error) for rank in (0, 2))
    assert determined_lite.open_run("job", tmp_path).state == "failed"


def never_asks(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        ctx.distributed.allgather(None)
        print("training")
        while True:
            ctx.distributed.allgather(None)


@pytest.mark.parametrize("signalled", [0, 1])
def test_a_script_that_never_asks_still_ends_on_every_rank(tmp_path, signalled):
    with Ranks(never_asks, 2, tmp_path) as job:
        job.wait_for("training", signalled)
        job.send(signalled, signal.SIGTERM)
        assert job.outcome(signalled).exit_code == 128 + signal.SIGTERM
        assert "SIGTERM came before the first should_preempt()" in str(job.outcome(1 - signalled).error)


def saves_alone(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        if rank == 0:
            with ctx.checkpoint.store_path(shard=True):
                pass
        ctx.preempt.should_preempt()


def test_a_sharded_save_on_one_rank_is_an_error_that_names_both_calls(tmp_path):
    for outcome in rank_outcomes(saves_alone, 2, tmp_path):
        assert isinstance(outcome.error, CollectiveMismatch), outcome.output
        assert (
            "Rank 0 called checkpoint.store_path(shard=True) where rank 1 called should_preempt()"
            in outcome.output
        )
    assert determined_lite.open_run("job", tmp_path).checkpoints() == []


def one_exits_early(rank, storage, leaver):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        if rank == leaver:
            sys.exit()
        ctx.preempt.should_preempt()


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_exits_early_fails_the_run(tmp_path, leaver):
    for outcome in rank_outcomes(one_exits_early, 2, tmp_path, leaver):
        assert f"ank {leaver} called leaving core.init()" in str(outcome.error), outcome.output
    assert determined_lite.open_run("job", tmp_path).state == "failed"


def follows_the_searcher(rank, storage):
    seen = []
    for mode in core.SearcherMode:
        with core.init(checkpoint_storage=storage, run=mode.name, max_length={"batches": 7}) as ctx:
            if rank and mode is core.SearcherMode.ChiefOnly:
                with pytest.raises(RuntimeError, match="only rank 0 may"):
                    next(ctx.searcher.operations(mode))
                continue
            for operation in ctx.searcher.operations(mode):
                seen.append((mode.name, operation.length))
                if rank == 0:
                    operation.report_completed(0.5)
                else:
                    with pytest.raises(RuntimeError, match="only rank 0 may"):
                        operation.report_completed(0.5)
    return seen


def test_both_searcher_modes_in_two_runs_of_the_same_processes(tmp_path):
    together = ("WorkersAskChief", 7)
    assert run_ranks(follows_the_searcher, 3, tmp_path) == [
        [together, ("ChiefOnly", 7)],
        [together],
        [together],
    ]
    assert {run.state for run in determined_lite.list_runs(tmp_path)} == {"completed"}


def has_a_skewed_clock(rank, storage):
    real = time.time
    time.time = lambda: real() + 500 * rank
    os.environ["DET_LITE_DEADLINE"] = str(real() + 300)
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        assert not ctx.preempt.should_preempt()
        time.time = lambda: real() + 500 * rank + 300 * (step >= 5)
        for step in range(100):
            if ctx.preempt.should_preempt():
                return step


def test_the_chiefs_clock_decides_the_deadline_for_all(tmp_path):
    assert run_ranks(has_a_skewed_clock, 2, tmp_path) == [5, 5]
