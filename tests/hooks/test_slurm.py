"""The whole way from a compute node without internet to W&B, on a real Slurm."""

import pathlib
import re
import shlex
import sys

import pytest

from determined_lite import open_run
from tests.support.processes import run_script, wait_until, write_script

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("slurm")]

# The first attempt waits at step 2 to be stopped, and then reports once more.
SCRIPT = """
    import pathlib, time
    from determined_lite import core

    with core.init() as ctx:
        first = ctx.info.attempt == 1
        for step in (1, 2) if first else (3, 4):
            ctx.train.report_training_metrics(step, {"loss": float(ctx.info.attempt)})
        while first and not ctx.preempt.should_preempt():
            pathlib.Path("waiting").touch()
            time.sleep(0.1)
        if first:
            ctx.train.report_training_metrics(3, {"loss": 1.0})
"""


def test_an_offline_job_that_is_requeued_reaches_wandb_through_the_printed_command(
    slurm, wandb, tmp_path, monkeypatch
):
    storage = tmp_path / "shared runs"
    monkeypatch.setenv("WANDB_MODE", "online")
    options = ["--offline", "--hook", "wandb:project=p", "--run", "lm", "--storage", storage]
    command = ["--", sys.executable, write_script(tmp_path / "train.py", SCRIPT)]
    printed = run_script(tmp_path, "-m", "determined_lite", "launch", "slurm", *options, *command)
    job, log, advice = (re.search(f"{label}: (.*)", printed)[1] for label in ("Job", "Log", "run here"))
    output = lambda: pathlib.Path(log).read_text() if pathlib.Path(log).exists() else ""  # noqa: E731

    wait_until(lambda: (tmp_path / "waiting").exists() and list(storage.rglob("*.wandb")), 150, output)
    slurm.call("scontrol", "requeue", job)
    assert slurm.wait(job, output) == {"COMPLETED"}, output()
    assert [attempt.state for attempt in open_run("lm", storage).attempts] == ["preempted", "completed"]
    assert wandb.runs == {}

    program, *words = shlex.split(advice)
    assert (program, words) == ("det-lite", ["sync", "--watch", "--storage", str(storage)])
    words.remove("--watch")
    # A client that Slurm ended early leaves a journal, which counts as live for two leases.
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "0.01")
    said = run_script(tmp_path, "-m", "determined_lite", *words)
    assert re.findall(r"attempt (\d), to W&B: (\w+)", said) == [("1", "uploaded"), ("2", "uploaded")], said
    [run_id] = wandb.runs
    losses = [(row["steps_completed"], row["loss"]) for row in wandb.history(run_id) if "loss" in row]
    assert losses == [(1, 1.0), (2, 1.0), (3, 1.0), (3, 2.0), (4, 2.0)]
    assert wandb.config(run_id)["slurm_job_id"] == job
    assert "Nothing in" in run_script(tmp_path, "-m", "determined_lite", *words)
