"""The helpers, used as a user's unit tests use them."""

import os
import subprocess
import sys

import pytest
import requests

from determined_lite import core, get_cluster_info, testing
from tests.support.processes import write_script
from tests.support.ranks import NO_DNS


def train(ctx, total=5):
    state = {"seen": []}
    for step in range(ctx.checkpoint.resume(state) + 1, total + 1):
        state["seen"].append(step)
        ctx.train.report_training_metrics(step, {"loss": 1 / step})
        if (stop := ctx.preempt.should_preempt()) or step == total:
            ctx.checkpoint.save(state, step)
        if stop:
            break
    return state["seen"]


def test_a_context_is_preempted_at_the_chosen_step_and_resumed(core_context, scratch_run):
    scratch_run.preempt_at(2)
    assert train(core_context) == [1, 2]
    assert scratch_run.metrics() == [{"loss": 1, "steps_completed": 1}, {"loss": 0.5, "steps_completed": 2}]
    assert [checkpoint.steps_completed for checkpoint in scratch_run.run.checkpoints()] == [2]
    again = scratch_run.init()
    assert (again.info.attempt, train(again)) == (2, [1, 2, 3, 4, 5])
    again.close()
    assert (scratch_run.run.state, len(scratch_run.metrics())) == ("completed", 5)


def test_code_that_calls_init_itself_is_caught_too(scratch_run):
    with pytest.raises(RuntimeError, match="not been called"):
        scratch_run.preempt()
    scratch_run.preempt_at(3)
    for seen, state in (([1, 2, 3], "preempted"), ([1, 2, 3, 4, 5], "completed")):
        with core.init() as ctx:
            assert train(ctx) == seen
        assert scratch_run.run.state == state
    assert (scratch_run.storage / scratch_run.run.checkpoints()[0].uuid).is_dir()


def test_a_scratch_run_hides_the_surrounding_cluster_and_puts_it_back(fake_master, tmp_path):
    with fake_master.task():
        before = dict(os.environ)
        with testing.ScratchRun(tmp_path) as scratch:
            ctx = scratch.init(hparams={"lr": 1})
            scratch.preempt()
            assert (get_cluster_info(), ctx.preempt.should_preempt()) == (None, True)
        assert dict(os.environ) == before
    assert (fake_master.requests, scratch.run.state) == ([], "preempted")
    with pytest.raises(RuntimeError, match="`with` block"):
        scratch.init()


@pytest.mark.slow
def test_the_fixtures_work_in_another_project(tmp_path):
    source = """
        def test_it(core_context, scratch_run):
            core_context.train.report_validation_metrics(1, {"accuracy": 0.9})
            assert scratch_run.metrics("validation") == [{"accuracy": 0.9, "steps_completed": 1}]
    """
    write_script(tmp_path / "test_theirs.py", source)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout


def test_the_fake_master_refuses_what_a_master_refuses(fake_master):
    def post(path, body, token=fake_master.token):
        headers = {"Grpc-Metadata-x-allocation-token": f"Bearer {token}"}
        with fake_master.task():
            return requests.post(
                f"{fake_master.url}/api/v1{path}", body, headers=headers, timeout=60
            ).status_code

    stale = '{"group": "a", "metrics": {"trialRunId": 0, "stepsCompleted": 1, "metrics": {"avgMetrics": {}}}}'
    assert post("/trials/7/metrics", stale) == 400
    assert post("/trials/7/progress", '{"progress": NaN}') == 400
    assert post("/checkpoints", '{"uuid": "a", "metadata": {}}') == 400
    assert post("/trials/7/progress", '{"progress": 1}', token="wrong") == 401
    assert post("/trials/8/progress", '{"progress": 1}') == 501
    assert post("/trials/7/progress", '{"progress": 1}') == 200


def train_and_gather(rank, offset):
    with core.init() as ctx:
        train(ctx, 2)
        if rank == offset:
            raise ValueError("out of luck")
        return ctx.distributed.allgather(rank + offset), ctx.distributed.get_num_agents()


def test_a_function_runs_on_ranks(scratch_run):
    assert testing.run_ranks(train_and_gather, 2, 10, machines=2, env=NO_DNS) == [([10, 11], 2)] * 2
    assert (scratch_run.run.state, len(scratch_run.metrics())) == ("completed", 2)


@pytest.mark.slow
def test_a_failing_rank_shows_its_output():
    with pytest.raises(AssertionError, match=r"(?s)exited with \[1, 1\].*--- rank 1.*out of luck"):
        testing.run_ranks(train_and_gather, 2, 1, env=NO_DNS)
    with pytest.raises(TypeError, match="top of a module"):
        testing.run_ranks(lambda rank: rank, 2)
    with pytest.raises(ValueError, match="evenly"):
        testing.run_ranks(train_and_gather, 3, machines=2)
