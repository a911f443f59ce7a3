"""The guard in real processes."""

import math
import pathlib
import re
import sys

import numpy
import pytest

from determined_lite import core, errors, list_runs, open_run
from tests.health.support import marks
from tests.search import support as search
from tests.support.processes import Job, run_script, write_script
from tests.support.ranks import NO_DNS, run_ranks

PROJECT = pathlib.Path(__file__).parents[2]

DDP = """
    import torch
    from determined_lite import core, data

    torch.distributed.init_process_group("gloo")
    inputs = torch.ones(400, 2)
    inputs[61] = torch.nan  # Rank 1 gets it in the first half of step 16.
    with core.init(guard=core.Guard(), keep=core.Keep(latest=1)) as ctx:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batches = data.ResumableLoader(inputs, shuffle=False)
        state = {"model": model, "optimizer": optimizer, "data": batches}
        for step in range(ctx.checkpoint.resume(state) + 1, 31):
            optimizer.zero_grad()
            for _ in range(2):
                (loss := model(next(batches)).square().mean()).backward()
            optimizer.step()
            ctx.train.report_training_metrics(step, {"loss": loss})
            if ctx.preempt.should_preempt() or step % 5 == 0:
                ctx.checkpoint.save(state, step)
"""

HOPELESS = """
    from determined_lite import core, errors

    try:
        with core.init(guard=core.Guard(retries=2)) as ctx:
            ctx.train.report_training_metrics(1, {"loss": float("nan")})
    except errors.Diverged:
        pass
"""

TRIAL = """
    from determined_lite import core

    with core.init(guard=core.Guard()) as ctx:
        for step in range(ctx.checkpoint.resume({}) + 1, 9):
            loss = float("nan") if step > 3 and ctx.info.attempt == 1 else ctx.hparams["x"]
            ctx.train.report_training_metrics(step, {"loss": loss})
            ctx.train.report_validation_metrics(step, {"loss": loss})
            ctx.checkpoint.save({}, step)
"""


def supervised(folder, source, *options, expect=0):
    script = write_script(folder / "train.py", source)
    words = ["run", "--run", "job", "--storage", folder / "runs", "--max-restarts", 0, *options]
    command = ["-m", "determined_lite", *words, "--", sys.executable, script]
    return run_script(folder, *command, expect=expect, env=NO_DNS)


@pytest.mark.slow
def test_the_supervisor_starts_all_ranks_again_at_once(tmp_path):
    output = supervised(tmp_path, DDP, "--nproc-per-node", 2)
    run = open_run("job", tmp_path / "runs")
    assert [attempt.state for attempt in run.attempts] == ["failed", "completed"], output
    assert "resuming at step 15" in output and "does not repeat" not in output
    assert [row["steps_completed"] for row in run.metrics() if row["loss"] < 10] == list(range(1, 31))


@pytest.mark.slow
def test_a_diverged_run_never_exits_with_0(tmp_path):
    output = supervised(tmp_path, HOPELESS, expect=78)
    assert "gives up after 2 retries" in output
    assert len(open_run("job", tmp_path / "runs").attempts) == 3
    run_script(tmp_path, "train.py", expect=1)


@pytest.mark.slow
def test_a_trial_goes_back_without_using_up_its_restarts(tmp_path):
    search.set_up(tmp_path, TRIAL, {"name": "random", "max_trials": 1}, max_restarts=0)
    output = search.run(tmp_path)
    [run] = list_runs(tmp_path / "store")
    assert [attempt.state for attempt in run.attempts] == ["failed", "completed"], output


def diverge_on_rank_1(rank, storage, guard, ruined):
    try:
        with core.init(checkpoint_storage=storage, run="job", guard=guard) as ctx:
            state = {"weights": numpy.ones(2)}
            for step in range(ctx.checkpoint.resume(state) + 1, 5):
                value = math.nan if rank == 1 and step > 2 else 1.0
                state["weights"][0] = value if ruined == "weights" else 1
                ctx.train.report_training_metrics(step, {"loss": value if ruined == "loss" else 1.0})
                ctx.checkpoint.save(state, step)
                ctx.checkpoint.wait()
                ctx.preempt.should_preempt()
    except errors.Error as error:
        return type(error).__name__, str(error)
    return None


@pytest.mark.parametrize("ruined", ["weights", "loss"])
def test_one_ranks_trouble_counts_for_all(tmp_path, ruined):
    run_ranks(diverge_on_rank_1, 2, tmp_path / "plain", None, ruined)
    assert marks(tmp_path / "plain") == [(1, True), (2, True), (3, False), (4, False)]

    chief, other = run_ranks(diverge_on_rank_1, 2, tmp_path / "guarded", core.Guard(), ruined)
    assert (chief[0], other[0]) == ("Diverged", "RankFailed")
    assert "rank 1" in chief[1] and "goes back to its checkpoint of step 2" in other[1]


@pytest.mark.slow
@pytest.mark.parametrize("poison", [1, 3], ids=["to the beginning", "to a checkpoint"])
def test_a_crash_at_any_storage_operation_still_goes_back_once(tmp_path, poison):
    with Job(tmp_path, "-m", "tests.health.crashing", tmp_path, poison, env={"PYTHONPATH": PROJECT}) as job:
        assert job.wait(timeout=280) == 0, job.output[-3000:]
        assert int(re.search(r"crashed at (\d+) operations", job.output)[1]) >= 20
