"""On a real Slurm. The scenarios mostly wait, so they all run side by side, and each test collects one."""

import concurrent.futures
import json
import os
import pathlib
import re
import shlex
import signal
import time

import pytest

from determined_lite import list_runs, open_run
from tests.launch.support import (
    DET_LITE,
    PYTHON,
    det_lite,
    final_weights,
    is_alive,
    start,
    states,
    stored_output,
    write_counter,
    write_paced_ddp,
    write_ranks_script,
)
from tests.support.processes import wait_until
from tests.support.slurm import CPUS_PER_NODE

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("slurm")]

SCENARIOS = {}
SECOND_ATTEMPT = "ctx.info.attempt > 1"


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def wait_for(read, text, count=1):
    """Polls slowly, since a dozen scenarios wait at once."""
    wait_until(lambda: read().count(text) >= count or time.sleep(0.3), 150, read)


class Submitted:
    def __init__(self, cluster, folder, *arguments, env=None):
        self.cluster, self.storage = cluster, folder / "storage"
        printed = det_lite(folder, "launch", "slurm", *arguments, env=env)
        self.id, self.run, log = (
            re.search(f"^{label}: (.*)", printed, re.M)[1] for label in ("Job", "Run", "Log")
        )
        self.log = pathlib.Path(log)

    def output(self):
        return "".join(path.read_text() for path in sorted(self.log.parent.glob(self.log.name)))

    def wait_for(self, text, count=1):
        wait_for(self.output, text, count)

    def finish(self, state="COMPLETED", restarts=0):
        assert self.cluster.wait(self.id, self.output) == {state}, self.output()
        assert self.cluster.show(self.id)["Restarts"] == str(restarts), self.output()
        return open_run(self.run, self.storage)


def _check_resumed_exactly(job, weights):
    run = job.finish(restarts=1)
    assert states(run) == ["preempted", "completed"], job.output()
    assert run.attempts[1].resumed_from
    assert final_weights(job.output()) == weights.result()
    assert [row["steps_completed"] for row in run.metrics()] == list(range(1, 301))
    assert job.output().count("Requeueing") == 1
    assert "training" in stored_output(job.storage, job.run, 1, node=1)
    return run


@scenario
def two_node_ddp_survives_preemption(cluster, folder, weights):
    """So does a job on one node, which has no step of its own for Slurm to warn."""
    low = ["--partition=low", f"--cpus={CPUS_PER_NODE // 4 + 1}"]
    job = Submitted(cluster, folder, *low, "--nodes=2", "--", PYTHON, write_paced_ddp(folder), "--steps=300")
    single = Submitted(cluster, folder, *low, "--", PYTHON, write_counter(folder, done=SECOND_ATTEMPT))
    job.wait_for("training", 6)
    single.wait_for("listening")
    high = ["--partition=high", "--nodes=2", f"--cpus-per-task={CPUS_PER_NODE * 3 // 4}"]
    cluster.call("sbatch", *high, "--output=/dev/null", "--wrap=true")
    assert states(single.finish(restarts=1)) == ["preempted", "completed"]
    assert "Requeueing" in single.output()  # by itself, long before the grace time was over
    _check_resumed_exactly(job, weights)


@scenario
def scancel_leaves_two_nodes_time_for_a_last_save(cluster, folder, _):
    source = """
        import time
        from determined_lite import core
        with core.init() as ctx:
            while not ctx.preempt.should_preempt():
                print("listening")
                time.sleep(0.3)
            with ctx.checkpoint.store_path(shard=True) as (path, _):
                time.sleep(3)
                (path / str(ctx.distributed.rank)).write_text("saved")
    """
    job = Submitted(
        cluster, folder, "--nodes=2", "--", PYTHON, write_ranks_script(folder / "ranks.py", source)
    )
    job.wait_for("listening", 2)
    cluster.call("scancel", job.id)
    run = job.finish("CANCELLED")
    assert (run.state, len(run.checkpoints())) == ("preempted", 1), job.output()


@scenario
def two_node_ddp_survives_the_time_limit_warning(cluster, folder, weights):
    command = ["--", PYTHON, write_paced_ddp(folder), "--steps=300"]
    job = Submitted(cluster, folder, "--nodes=2", "--time=60", *command, env={"DET_LITE_DEADLINE": "off"})
    job.wait_for("training", 6)
    cluster.call(
        "scontrol", "update", f"JobId={job.id}", "TimeLimit=4"
    )  # The warning is due 5 minutes ahead.
    job.wait_for("Requeueing")
    cluster.call("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert _check_resumed_exactly(job, weights).attempts[0].reason == "the deadline was near"


@scenario
def scancel_saves_and_never_requeues(cluster, folder, _):
    command = ["--partition=main", "--", PYTHON, write_counter(folder)]
    job = Submitted(cluster, folder, *command, env={"SBATCH_PARTITION": "a-sites-default"})
    job.wait_for("listening")
    cluster.call("scancel", job.id)
    assert len(job.finish("CANCELLED").checkpoints()) == 1
    assert not is_alive(int(re.search(r"pid (\d+)", job.output())[1]))

    (folder / "finish").touch()
    again = Submitted(cluster, folder, "--", PYTHON, folder / "train.py")
    assert again.run == job.run
    assert states(again.finish()) == ["preempted", "completed"]
    assert (folder / "slurm-logs/latest-run").resolve() == again.log.parent != job.log.parent


@scenario
def an_arrays_last_task_requeues_only_itself(cluster, folder, _):
    script = write_counter(folder, done=f"{SECOND_ATTEMPT} or os.path.exists('finish')")
    job = Submitted(cluster, folder, "--array=0-1", "--run=sweep", "--", PYTHON, script)
    assert job.run == "sweep-*"
    job.wait_for("listening", 2)
    cluster.call("scancel", "--batch", "--signal=USR1", f"{job.id}_1")
    job.wait_for("listening in attempt 2")
    (folder / "finish").touch()
    assert cluster.wait(job.id, job.output) == {"COMPLETED"}
    found = {run.name: states(run) for run in list_runs(job.storage)}
    assert found == {"sweep-0": ["completed"], "sweep-1": ["preempted", "completed"]}


@scenario
def a_requeued_job_keeps_its_run_through_an_edit(cluster, folder, _):
    script = write_counter(folder, arguments="hparams={'lr': 1}", done=SECOND_ATTEMPT)
    job = Submitted(cluster, folder, "--", PYTHON, script)
    job.wait_for("listening")
    write_counter(folder, before="# edited", arguments="hparams={'lr': 1}", done=SECOND_ATTEMPT)
    cluster.call("scontrol", "requeue", job.id)
    assert states(job.finish(restarts=1)) == ["preempted", "completed"]
    assert "continues although" in job.output()


@scenario
def three_attempts_without_progress_end_the_requeueing(cluster, folder, _):
    job = Submitted(cluster, folder, "--", PYTHON, write_counter(folder, leaving="break"))
    for attempt in (1, 2, 3):
        job.wait_for(f"listening in attempt {attempt}")
        cluster.call("scancel", "--batch", "--signal=USR1", job.id)
    assert states(job.finish("FAILED", restarts=2)) == ["preempted"] * 3
    assert "Give the job more time" in job.output()


@scenario
def slurms_own_signal_at_the_time_limit_counts_as_running_out_of_time(cluster, folder, _):
    script = write_counter(folder, leaving="break")
    job = Submitted(cluster, folder, "--", PYTHON, script, env={"DET_LITE_DEADLINE": "off"})
    for attempt in (1, 2):
        job.wait_for(f"listening in attempt {attempt}")
        cluster.call("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for("listening in attempt 3")
    cluster.end_time_limit(job.id)
    assert states(job.finish("TIMEOUT", restarts=2)) == ["preempted"] * 3
    assert "Give the job more time" in job.output()


@scenario
def a_deadline_that_has_passed_ends_the_requeueing(cluster, folder, _):
    job = Submitted(
        cluster, folder, "--", PYTHON, write_counter(folder), env={"DET_LITE_DEADLINE": "2020-01-01"}
    )
    assert states(job.finish("FAILED")) == ["preempted"]
    assert "DET_LITE_DEADLINE had passed" in job.output()


def _submit_own_script(cluster, folder, option, line):
    (folder / "own.sh").write_text(f"#!/bin/bash\n#SBATCH {option}\nexport RES_OPTIONS=attempts:0\n{line}\n")
    job = cluster.call(
        "sbatch", "--parsable", "-D", folder, "-o", "log", "--open-mode=append", folder / "own.sh"
    )
    return job.strip(), lambda: (folder / "log").read_text() if (folder / "log").exists() else ""


@scenario
def a_users_own_script_requeues_at_the_time_limit_with_no_signal(cluster, folder, _):
    script = write_counter(folder, done=SECOND_ATTEMPT)
    command = shlex.join([*DET_LITE, "run", "--run=own", "--storage=storage", "--", PYTHON, str(script)])
    margin = "DET_LITE_DEADLINE_MARGIN=$((SLURM_RESTART_COUNT ? 1 : 105))"  # The second start may be slow.
    job, log = _submit_own_script(cluster, folder, "--time=2", f"{margin} {command}")
    assert cluster.wait(job, log) == {"COMPLETED"}, log()
    run = open_run("own", folder / "storage")
    assert states(run) == ["preempted", "completed"]
    assert run.attempts[0].reason == "the deadline was near"


@scenario
def a_supervisor_for_each_srun_task_acts_as_one(cluster, folder, _):
    source = """
        import os, time
        from determined_lite import core
        with core.init() as ctx:
            assert ctx.distributed.size == 2
            while not ctx.preempt.should_preempt() and ctx.info.attempt == 1:
                print("listening")
                time.sleep(0.3)
    """
    script = write_ranks_script(folder / "ranks.py", source)
    command = shlex.join([*DET_LITE, "run", "--storage=storage", "--", PYTHON, str(script)])
    job, log = _submit_own_script(cluster, folder, "--nodes=2", f"srun {command}")
    wait_for(log, "listening")
    cluster.call("scancel", "--signal=TERM", f"{job}.0")
    assert cluster.wait(job, log) == {"COMPLETED"}, log()
    (run,) = list_runs(folder / "storage")
    assert states(run) == ["preempted", "completed"]
    assert log().count("Requeueing") == 1


@scenario
def arguments_and_folders_arrive_as_typed(cluster, folder, _):
    folder = folder / 'it\'s a "dir" #1 %j $HOME'
    folder.mkdir()
    words = ["a b", "", "'", '"', "$HOME", "`id`", "*", "x\r\n#SBATCH -N9", "--", "\\", "é", "\udcff", "%j"]
    words += ["--api-key", "hunter2-hunter2"]
    source = "import json, os, sys; json.dump([sys.argv[1:], os.environ['SETUP']], open('got.json', 'w'))"
    options = [
        "--follow",
        "--setup",
        "export SETUP='set up' HF_TOKEN=hunter2",
        "--sbatch",
        '--comment=a "b" \\ #c',
        "-J",
        "my job",
    ]
    printed = det_lite(folder, "launch", "slurm", *options, "--", PYTHON, "-c", source, *words)
    assert json.loads((folder / "got.json").read_text()) == [words, "set up"]
    assert "The command completed" in printed and "COMPLETED" in printed
    assert "hunter2" not in (folder / "slurm-logs/latest-run/job.sh").read_text()
    shown = cluster.call("scontrol", "show", "job", re.search(r"Job: (\d+)", printed)[1])
    assert 'Comment=a "b" \\ #c' in shown and "JobName=my job" in shown


@scenario
def following_ends_with_the_job_and_never_ends_the_job(cluster, folder, _):
    arguments = ["launch", "slurm", "--follow", "--sbatch=--hold", "--", "true"]
    with start(folder, *arguments) as interrupted, start(folder, *arguments) as patient:
        for follower in (interrupted, patient):
            follower.wait_for("Log:")
        jobs = [re.search(r"Job: (\d+)", follower.output)[1] for follower in (interrupted, patient)]
        os.killpg(interrupted.process.pid, signal.SIGINT)
        assert interrupted.wait() == 130
        assert cluster.show(jobs[0])["JobState"] == "PENDING"
        cluster.call("scancel", *jobs)
        assert patient.wait() == 1
        assert "ended without a log" in patient.output and "CANCELLED" in patient.output


@scenario
def a_crash_fails_the_job_and_a_refusal_leaves_nothing(cluster, folder, _):
    output = det_lite(folder, "launch", "slurm", "--partition=nowhere", "--", "true", expect=1)
    assert "invalid partition" in output.lower() and "Traceback" not in output
    assert not list((folder / "slurm-logs").iterdir())
    job = Submitted(
        cluster, folder, "--max-restarts=0", "--", PYTHON, write_counter(folder, inside="sys.exit(7)")
    )
    assert states(job.finish("FAILED")) == ["failed"]
    assert cluster.show(job.id)["ExitCode"] == "7:0"


@scenario
def a_sites_defaults_do_not_break_a_job(cluster, folder, _):
    source = """
        import os, time
        from determined_lite import core
        with core.init() as ctx:
            # One write, because a node's ranks share their output.
            print("seen {CREDENTIAL} {SLURM_CPUS_ON_NODE}\\n".format(**os.environ), end="")
            ctx.distributed.allgather(None)
    """
    script = write_ranks_script(folder / "ranks.py", source)
    site = {"SBATCH_EXPORT": "NONE", "SQUEUE_PARTITION": "high", "CREDENTIAL": "inherited"}
    # This cluster has no GPUs, so the variable stands for the one that `sbatch --gpus=16` sets.
    options = ["--nodes=2", "--nproc-per-node=2", "--setup=export SLURM_GPUS=16", "--max-restarts=0"]
    output = det_lite(folder, "launch", "slurm", *options, "--follow", "--", PYTHON, script, env=site)
    assert output.count("seen inherited 2") == 4, output


@pytest.fixture(scope="module")
def running(slurm, tmp_path_factory, request):
    selected = [
        item.callspec.params["name"] for item in request.session.items if item.module is request.module
    ]
    weights = concurrent.futures.Future()
    with concurrent.futures.ThreadPoolExecutor(len(SCENARIOS)) as pool:
        futures = {
            name: pool.submit(SCENARIOS[name], slurm, tmp_path_factory.mktemp("job"), weights)
            for name in selected
        }
        try:
            needed = any("ddp" in name for name in selected)
            weights.set_result(needed and request.getfixturevalue("uninterrupted_weights"))
        finally:
            weights.cancel()
        # Each test gets an environment of its own, so none may begin while scenarios still read this one.
        concurrent.futures.wait(futures.values())
    return futures


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(running, name):
    running[name].result()
