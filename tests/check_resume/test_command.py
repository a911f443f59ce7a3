import json
import signal

import numpy
import pytest

from determined_lite import core
from tests.check_resume import scripts
from tests.launch.support import PYTHON, det_lite, is_alive, start, write_ranks_script
from tests.support.processes import write_script

ONE_THREAD = {"OPENBLAS_NUM_THREADS": 1}


def check(folder, *flags, options=(), arguments="", expect, env=None):
    script = write_script(folder / "train.py", scripts.NUMPY.format(arguments=arguments))
    env = {**ONE_THREAD, **(env or {})}
    return det_lite(folder, "check-resume", *options, "--", PYTHON, script, *flags, expect=expect, env=env)


def runs_in(output):
    report = json.loads(output[output.index("{\n") :])
    return {run["name"]: run for run in report["runs"]}


def keys(differences):
    return {difference["key"] for difference in differences}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_correct_script_passes_and_its_own_storage_and_hooks_are_left_alone(tmp_path):
    real, temporary = tmp_path / "real", tmp_path / "temporary"
    temporary.mkdir()
    with core.init(run="mine", checkpoint_storage=real) as ctx:
        state = {"model": {"weights": numpy.ones(3)}, "optimizer": {"momentum": numpy.ones(3), "lr": 0.1}}
        uuid = ctx.checkpoint.save({**state, "scheduler": {"steps": 0}, "data": {"position": 0}}, 5).uuid
    before = contents(real)
    hook = "type('Loud', (__import__('determined_lite.hooks').hooks.Hook,), dict(check=lambda _: 1 / 0))()"
    arguments = f"run='mine', checkpoint_storage='real', resume='must', warm_start={uuid!r}, hooks=[{hook}]"
    output = check(tmp_path, arguments=arguments, expect=0, env={"TMPDIR": temporary})
    assert "Stopped gracefully, resumed from step 4 and 9: the same in 12 metric value(s) and 4 " in output
    assert "Killed, resumed from step 6: the same in 12 metric value(s) and 4 checkpoint(s)" in output
    assert output.endswith("The script resumes exactly.\n") and "own output" not in output
    assert contents(real) == before and not contents(temporary) and not (tmp_path / "storage").exists()


@pytest.mark.slow
def test_a_forgotten_optimizer_is_found(tmp_path):
    output = check(tmp_path, "forget-optimizer", "is_due", options=["--stop-at=2"], expect=1)
    assert "Stopped gracefully, resumed from step 2: first differs at step 4\n" in output
    assert "Killed, resumed from step 6: first differs at step 8\n" in output
    assert "training/loss at step 4: " in output and "Look for what it changes" in output
    assert "Final checkpoint at step 12:\n    state['model']['weights']\n" in output


@pytest.mark.slow
def test_a_forgotten_data_position_is_found_in_a_script_that_seldom_saves(tmp_path):
    runs = runs_in(check(tmp_path, "forget-data", "rare", options=["--json", "--stop-at=5"], expect=1))
    for run in (runs["graceful"], runs["hard"]):
        assert (run["verdict"], run["resumed_from"][-1], run["first_step"]) == ("inexact", 5, 6)
        assert keys(run["final_checkpoint"]) == {
            "state['model']['weights']",
            "state['optimizer']['momentum']",
        }


@pytest.mark.slow
def test_a_forgotten_scheduler_is_found_without_any_metrics(tmp_path):
    output = check(tmp_path, "forget-scheduler", "silent", options=["--stop-at=4"], expect=1)
    assert "resumed from step 4: first differs at step 6\n" in output
    assert f"Checkpoint at step 6:\n    state['optimizer']['lr']: 0.05 instead of {0.1 / 6}\n" in output


@pytest.mark.slow
def test_a_nondeterministic_script_is_not_blamed_for_its_resuming(tmp_path):
    output = check(tmp_path, "unseeded", options=["--stop-at=4"], expect=3)
    assert "Uninterrupted again: first differs at step 1\n" in output and "is nondeterministic" in output


@pytest.mark.slow
def test_store_path_is_compared_by_value_and_a_timing_is_left_out(tmp_path):
    output = check(tmp_path, "store_path", "timed", options=["--stop-at=4"], expect=0)
    assert "vary between uninterrupted runs: training/clock\n" in output and "not checked" not in output


@pytest.mark.slow
def test_a_store_path_script_that_never_asks_is_still_killed_and_its_keys_are_named(tmp_path):
    options = ["--json", "--ignore=clock", "--ignore=['optimizer']*mom", "--scratch=kept"]
    flags = ["store_path", "deaf", "timed", "forget-scheduler"]
    runs = runs_in(check(tmp_path, *flags, options=options, expect=1))
    assert runs["graceful"]["verdict"] == "inconclusive" and keys(runs["hard"]["metrics"]) == {
        "training/loss"
    }
    expected = {"state.pkl['model']['weights']", "state.pkl['optimizer']['lr']"}
    assert keys(runs["hard"]["final_checkpoint"]) == expected
    assert len(list(tmp_path.glob("kept/*/hard/*/state.pkl"))) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["start-over", "deaf"], "Killed: the script started over"),
        pytest.param(
            ["start-over", "deaf", "store_path"], "Killed: the script started over", marks=pytest.mark.slow
        ),
        (["crash", "deaf"], "failed after resuming: AssertionError: cannot go on"),
    ],
)
@pytest.mark.slow
def test_a_script_that_loses_its_work_fails_even_with_equal_results(tmp_path, flags, message):
    output = check(tmp_path, *flags, expect=1)
    assert message in output and output.endswith("The script does not resume exactly.\n")


@pytest.mark.slow
def test_what_cannot_be_checked_is_not_called_exact(tmp_path):
    assert "never makes a second checkpoint" in check(tmp_path, "deaf", "rare", expect=4)
    output = check(tmp_path, "unsaved", "rare", options=["--stop-at=4"], expect=4)
    assert "left no checkpoint to resume from" in output
    assert "never called core.init()" in det_lite(tmp_path, "check-resume", "--", "true", expect=4)
    assert "  | oops" in det_lite(tmp_path, "check-resume", "--", "sh", "-c", "echo oops; exit 9", expect=4)
    assert "should_preempt() 12 times" in check(tmp_path, options=["--stop-at=12"], expect=2)


def test_ctrl_c_ends_the_check_and_its_command(tmp_path):
    command = ["sh", "-c", "echo $$ > pid; echo began; exec sleep 600"]
    with start(tmp_path, "check-resume", "-v", "--", *command, env={"TMPDIR": tmp_path}) as job:
        job.wait_for("began")
        job.send(signal.SIGINT)
        assert job.wait() == 130, job.output
    assert not is_alive(int((tmp_path / "pid").read_text())) and not list(tmp_path.glob("check-resume-*"))


@pytest.mark.slow
def test_ranks_are_started_as_by_the_supervisor(tmp_path):
    det_lite(tmp_path, "check-resume", "--nproc-per-node=2", "--", "sh", "-c", "touch rank-$RANK", expect=4)
    assert sorted(path.name for path in tmp_path.glob("rank-*")) == ["rank-0", "rank-1"]


@pytest.mark.slow
def test_two_ranks_are_interrupted_together_and_each_ranks_state_counts(tmp_path):
    script = write_ranks_script(tmp_path / "train.py", scripts.TWO_RANKS)
    command = ["check-resume", "--json", "--stop-at=5", "--", PYTHON, script]
    runs = runs_in(det_lite(tmp_path, *command, expect=1, env=ONE_THREAD))
    assert (runs["graceful"]["verdict"], runs["graceful"]["resumed_from"]) == ("exact", [5])
    assert (runs["hard"]["resumed_from"], runs["hard"]["metrics"]) == ([6], [])
    assert keys(runs["hard"]["final_checkpoint"]) == {"state['total'] on rank 1"}
