"""Workers that race, stop, freeze and die."""

import contextlib
import json
import os
import random
import re
import signal
import sys

import pytest

import determined_lite
from determined_lite import errors
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.loading import load_experiment
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.search.support import run, set_up, start, worker, write_experiment
from tests.support.processes import run_script, wait_until

# It waits before or after each save for as long as a file such as "hold-TRIAL-STEP-after" exists.
TRAIN = """
    import os, pathlib, time
    from determined_lite import core

    with core.init() as ctx:
        number, done = int(ctx.info.run_name.rpartition("-")[2]), 0

        def hold(when):
            gate = f"hold-{number}-{step}-{when}"
            if os.path.exists(gate):
                ctx.preempt.should_preempt(auto_ack=False)
                pathlib.Path(f"holding-{number}").write_text(str(os.getpid()))
                while os.path.exists(gate) and not (when == "after" and ctx.preempt.should_preempt()):
                    time.sleep(0.02)

        if ctx.info.latest_checkpoint:
            with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
                done = int((path / "step").read_text())
        for step in range(done + 1, 5):
            with open("trained", "a") as file:
                file.write(f"{number} {step}\\n")
            ctx.train.report_validation_metrics(step, {"loss": number + ctx.hparams["x"] / step})
            hold("before")
            with ctx.checkpoint.store_path({"steps_completed": step}) as (path, _):
                (path / "step").write_text(str(step))
            hold("after")
            if ctx.preempt.should_preempt():
                break
"""
HALVING = {"name": "async_halving", "num_rungs": 2, "divisor": 2, "time_metric": "batches", "max_time": 4}


def hold(folder, *gates):
    for gate in gates:
        (folder / f"hold-{gate}").touch()


def holder(folder, number, job=None):
    path = folder / f"holding-{number}"
    return int(wait_until(lambda: path.exists() and path.read_text(), describe=lambda: job and job.output))


def let_go(folder):
    for path in folder.glob("hold*"):
        path.unlink()


def live_trials(folder):
    runs = determined_lite.list_runs(folder / "store")
    holders = [Holder.stored(run._log.state.attempts[-1].holder) for run in runs]
    return [holder.pid for holder in holders if holder.is_running_here()]


def trained(folder):
    steps = {}
    for line in (folder / "trained").read_text().splitlines():
        number, step = map(int, line.split())
        steps.setdefault(number, []).append(step)
    return steps


def assert_whole(folder, count, storage=None):
    """Every trial is there once, on the point that its seed gives, with each step once in its history."""
    space = load_experiment(folder / "experiment.yaml").space
    runs = {run.name: run for run in determined_lite.list_runs(storage or folder / "store", experiment="exp")}
    assert len(runs) == count
    for number in range(1, count + 1):
        trial = runs[f"exp-trial-{number}"]
        assert (trial.state, trial.hparams) == ("completed", space.hparams(space.random_point(7, number)))
        assert [row["steps_completed"] for row in trial.metrics("validation")] == [1, 2, 3, 4]
        assert [checkpoint.steps_completed for checkpoint in trial.checkpoints()] == [4]
    return runs


@pytest.mark.parametrize(
    "any_storage", ["folder", pytest.param("minio", marks=pytest.mark.services)], indirect=True
)
@pytest.mark.slow
def test_commands_that_start_together_share_the_trials(tmp_path, any_storage):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 5})
    hold(tmp_path, *(f"{number}-1-after" for number in range(1, 5)))
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(start(tmp_path, "--workers=2", storage=any_storage)) for _ in range(2)]
        for number in range(1, 5):
            holder(tmp_path, number, jobs[0])
        let_go(tmp_path)
        assert [job.wait() for job in jobs] == [0, 0], [job.output for job in jobs]
    assert jobs[0].output.splitlines()[-4:] == jobs[1].output.splitlines()[-4:]
    assert_whole(tmp_path, 5, any_storage)
    assert list(trained(tmp_path).values()) == [[1, 2, 3, 4]] * 5


@pytest.mark.slow
def test_after_a_kill_trials_resume_and_decisions_stand(tmp_path):
    set_up(tmp_path, TRAIN, {**HALVING, "max_trials": 4})
    # Trial 1 has reached the top but not saved, trial 2 has lost, and trial 3 is short of its rung.
    hold(tmp_path, "1-4-before", "2-2-before", "3-1-after")
    with contextlib.ExitStack() as stack:
        for number in (1, 2, 3):
            holder(tmp_path, number, stack.enter_context(start(tmp_path)))
    wait_until(lambda: not live_trials(tmp_path))  # they die with their workers
    let_go(tmp_path)
    assert "(1 completed, 3 stopped early)" in run(tmp_path)
    assert trained(tmp_path) == {1: [1, 2, 3, 4, 4], 2: [1, 2, 2], 3: [1, 2], 4: [1, 2]}
    state = ExperimentLog(open_store(tmp_path / "store"), "exp").state
    assert [[int(score) for score in rung] for rung in state.rungs[0]] == [[1, 2, 3, 4], [1]]
    assert state.finish["checkpoint"]["steps_completed"] == 4


@pytest.mark.slow
def test_a_trial_that_is_killed_after_its_last_save_need_not_read_its_hparams_again(tmp_path):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 1})
    hold(tmp_path, "1-4-after")
    with start(tmp_path) as job:
        os.kill(holder(tmp_path, 1, job), signal.SIGKILL)
        assert job.wait() == 0 and "(1 completed)" in job.output, job.output
    assert trained(tmp_path) == {1: [1, 2, 3, 4]}


@pytest.mark.slow
def test_kills_at_arbitrary_moments_lose_and_repeat_no_trial(tmp_path):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 6})
    generator = random.Random(0)

    def entries():
        return len(list((tmp_path / "store").glob(".det-lite/*/*/log/0*.json")))

    for _ in range(30):
        target = entries() + generator.randrange(1, 30)
        with start(tmp_path, "--workers=2") as job:
            wait_until(lambda: entries() >= target or job.process.poll() is not None)  # noqa: B023
            if job.process.poll() == 0:
                break
        for pid in live_trials(tmp_path) if generator.random() < 0.8 else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert "6 trials ended (6 completed)" in run(tmp_path)
    assert_whole(tmp_path, 6)


@pytest.mark.parametrize(("signum", "code"), [(signal.SIGTERM, 75), (signal.SIGINT, 130), (None, 75)])
@pytest.mark.slow
def test_a_signal_or_the_stop_file_leaves_trials_for_the_next_worker(tmp_path, signum, code):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 2}, max_restarts=0)
    hold(tmp_path, "1-2-after")
    with start(tmp_path, env={"DET_LITE_STOP_FILE": "halt"}) as job:
        holder(tmp_path, 1, job)
        job.send(signum) if signum else (tmp_path / "halt").touch()
        assert job.wait() == code and "Run this again to continue" in job.output
    let_go(tmp_path)
    run(tmp_path)
    assert_whole(tmp_path, 2)
    assert trained(tmp_path) == {1: [1, 2, 3, 4], 2: [1, 2, 3, 4]}


@pytest.mark.slow
def test_a_trial_that_is_signalled_goes_on_and_one_that_is_cancelled_does_not(tmp_path):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 2}, max_restarts=0)
    hold(tmp_path, "1-2-after", "2-2-after")
    with start(tmp_path) as job:
        os.kill(holder(tmp_path, 1, job), signal.SIGTERM)
        os.kill(holder(tmp_path, 2, job), signal.SIGINT)
        assert job.wait() == 0 and "(1 completed, 1 cancelled)" in job.output
    assert trained(tmp_path) == {1: [1, 2, 3, 4], 2: [1, 2]}


@pytest.mark.slow
def test_a_trial_that_is_stopped_every_time_fails_unless_it_gets_further(tmp_path):
    script = """
        import os, signal
        from determined_lite import core

        with core.init() as ctx:
            step = ctx.info.attempt if ctx.info.run_name.endswith("-2") else 1
            ctx.preempt.should_preempt()
            if step < 7:
                os.kill(os.getpid(), signal.SIGTERM)
                while not ctx.preempt.should_preempt():
                    pass
            with ctx.checkpoint.store_path({"steps_completed": step}) as (path, _):
                (path / "weights").write_text("w")
    """
    set_up(tmp_path, script, {"name": "random", "max_trials": 2}, hyperparameters={}, max_restarts=0)
    output = run(tmp_path, "--workers=2", expect=1)
    assert "(1 completed, 1 failed)" in output and "stopped 5 times in a row" in output


@pytest.mark.slow
def test_a_frozen_worker_loses_its_trial_to_another(tmp_path):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 1})
    hold(tmp_path, "1-2-after")
    with start(tmp_path, env={"DET_LITE_LEASE_SECONDS": 1}) as frozen:
        trial = holder(tmp_path, 1, frozen)
        for pid in (frozen.process.pid, trial):
            os.kill(pid, signal.SIGSTOP)
        let_go(tmp_path)
        try:
            run(tmp_path)
        finally:
            for pid in (frozen.process.pid, trial):
                os.kill(pid, signal.SIGCONT)
        assert frozen.wait() == 0 and "1 trial ended (1 completed)" in frozen.output
    assert [attempt.state for attempt in assert_whole(tmp_path, 1)["exp-trial-1"].attempts] == [
        "lost",
        "completed",
    ]


@pytest.mark.slow
def test_under_a_scheduler_a_worker_with_nothing_to_do_leaves_and_claims_no_success(tmp_path):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 1})
    hold(tmp_path, "1-2-after")
    with start(tmp_path, env={"DET_LITE_LEASE_SECONDS": 9}) as busy:
        holder(tmp_path, 1, busy)
        idle = {"BEAKER_TASK_ID": "idle"}
        assert "Other workers are running" in run(tmp_path, env=idle, expect=75)
        let_go(tmp_path)
        assert busy.wait() == 0
    assert len(assert_whole(tmp_path, 1)["exp-trial-1"].attempts) == 1


def test_several_workers_are_refused_where_create_only_puts_are_ignored(tmp_path):
    class Overwriting(FilesystemStore):
        def create(self, key, data):
            self.put(key, data)
            return True

    file = load_experiment(write_experiment(tmp_path, {"name": "random", "max_trials": 2}))
    with pytest.raises(errors.StorageError, match="Run one worker"):
        Experiment(file, Overwriting(tmp_path / "store"), workers=2)
    assert Experiment(file, Overwriting(tmp_path / "store")).take(worker("only")).number == 1


def launch(folder, *arguments, **options):
    command = ["-m", "determined_lite", "launch", "slurm", "experiment.yaml", "--storage=store", *arguments]
    return run_script(folder, *command, **options)


def test_the_batch_script_is_an_array_without_secrets(tmp_path):
    set_up(tmp_path, TRAIN, {"name": "random", "max_trials": 9}, resources={"slots_per_trial": 2})
    overrides = [
        "searcher.max_trials=5",
        "environment.environment_variables=[A=hunter2]",
        "data.api_key=hunter2",
    ]
    script = launch(
        tmp_path, "--dry-run", "--workers=3", "--gpus=4", *(f"--config={item}" for item in overrides)
    )
    assert "--array=0-2" in script and "--workers=2" in script and "searcher.max_trials=5" in script
    assert "export DET_LITE_ARRAY_WORKER=1" in script
    assert "hunter2" not in script and not (tmp_path / "store").exists()


@pytest.mark.services
@pytest.mark.xdist_group("slurm")
def test_a_job_array_runs_the_search_and_a_warned_task_requeues(tmp_path, slurm):
    script = TRAIN.replace(
        "        if ctx.info.latest", "        assert os.environ['A'] == 'b c'\n        if ctx.info.latest"
    )
    set_up(tmp_path, script, {"name": "random", "max_trials": 4}, entrypoint=f"{sys.executable} train.py")
    hold(tmp_path, "1-2-after", "2-2-after")
    variables = f"--config=environment.environment_variables={json.dumps(['A=b c'])}"
    job = re.search(r"Job: (\d+)", launch(tmp_path, "--workers=2", "--partition=main", variables))[1]

    def logs():
        return "".join(path.read_text() for path in tmp_path.glob("slurm-logs/latest-run/*.log"))

    try:
        wait_until(lambda: len(list(tmp_path.glob("holding-*"))) == 2, describe=logs)
        slurm.call("scancel", "--batch", "--signal=USR1", f"{job}_0")
        wait_until(lambda: "Requeueing" in logs(), describe=logs)
        let_go(tmp_path)
        assert slurm.wait(job, logs) == {"COMPLETED"}, logs()
    finally:
        slurm.call("scancel", job)
    runs = assert_whole(tmp_path, 4).values()
    assert sorted(len(trial.attempts) for trial in runs) == [1, 1, 1, 2]
    assert list(trained(tmp_path).values()) == [[1, 2, 3, 4]] * 4
    assert "Best checkpoint" in logs()
