"""Only a process whose runs have finished exits with 0."""

import os
import pty
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest

from determined_lite import open_run
from tests.support.processes import Job, run_script, write_script
from tests.support.training import saved_steps

PRELUDE = """
import atexit, multiprocessing, os, signal, sys
from determined_lite import core

def init(run="job"):
    return core.init(run=run, checkpoint_storage="runs")

def train(signum=signal.SIGTERM, leave=lambda: None, run="job"):
    with init(run) as ctx:
        ctx.preempt.should_preempt()
        if signum:
            signal.raise_signal(signum)
        if ctx.preempt.should_preempt():
            leave()
"""


def script(folder, source):
    return write_script(folder / "train.py", PRELUDE + textwrap.dedent(source))


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("train(leave=sys.exit)", 75),
        ("train(signal.SIGINT); sys.exit(0)", 130),
        ("train(leave=lambda: sys.exit(85))", 85),
        ("sys.exit(train() or 85)", 85),
        ("train(); 1 / 0", 1),
        ("train(); train(None, run='evaluation')", 75),
        ("train(); train(None)", 0),
        ("c = init(); c.start(); c.preempt.should_preempt(); os.kill(0, 15); c.preempt.should_preempt()", 75),
    ],
)
def test_a_stop_changes_only_an_exit_code_of_0(tmp_path, source, code):
    with Job(tmp_path, script(tmp_path, source)) as job:
        assert job.wait() == code, job.output


def test_exit_handlers_run_and_open_files_are_flushed(tmp_path):
    source = """
        log = open("log.txt", "w")
        atexit.register(log.write, "last words")
        train()
    """
    run_script(tmp_path, script(tmp_path, source), expect=75)
    assert (tmp_path / "log.txt").read_text() == "last words"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_process_that_multiprocessing_started_tells_its_parent(tmp_path, method):
    source = f"""
        if __name__ == "__main__":
            child = multiprocessing.get_context({method!r}).Process(target=train)
            child.start()
            child.join()
            sys.exit(child.exitcode)
    """
    run_script(tmp_path, script(tmp_path, source), expect=75)


def test_a_test_runner_keeps_its_exit_code(tmp_path):
    source = """
        import unittest

        class Stopping(unittest.TestCase):
            def test_it(self):
                train()

        unittest.main()
    """
    assert "OK" in run_script(tmp_path, script(tmp_path, source))


@pytest.mark.parametrize(
    ("inside", "code", "state"),
    [
        ("signal.signal(15, print); ctx.train.set_status('a'); os.kill(0, 15)", 75, "preempted"),
        (
            "signal.signal(15, lambda *_: sys.exit()); ctx.preempt.should_preempt(); os.kill(0, 15)",
            75,
            "preempted",
        ),
        ("signal.signal(15, print); os.kill(0, 15)", 75, "preempted"),
        ("signal.signal(10, print); os.kill(0, 10)", 0, "completed"),
        ("os.environ['SLURM_JOB_ID'] = '1'; signal.signal(10, print); os.kill(0, 10)", 75, "preempted"),
        ("signal.raise_signal(signal.SIGINT)", 130, "cancelled"),
        ("signal.signal(15, print); ctx.preempt.should_preempt()", 0, "completed"),
    ],
)
def test_a_signal_that_the_script_handles_leaves_the_run_unfinished(tmp_path, inside, code, state):
    source = f"""
        with init() as ctx:
            try:
                {inside}
            except KeyboardInterrupt:
                pass
        assert signal.getsignal(15) in (print, signal.SIG_DFL)
    """
    run_script(tmp_path, script(tmp_path, source), expect=code)
    assert open_run("job", tmp_path / "runs").state == state


CHATTY = """
    import time

    with init() as ctx:
        ctx.preempt.should_preempt()
        print("ready", flush=True)
        while not ctx.preempt.should_preempt():
            time.sleep(0.01)
        while os.fstat(1).st_rdev != os.stat(os.devnull).st_rdev:
            ctx.preempt.should_preempt()
        print("saving", flush=True)
        ctx.checkpoint.save({"numbers": [1]}, 1)
"""


def test_the_last_save_survives_a_closed_terminal(tmp_path):
    terminal, device = pty.openpty()
    command = [sys.executable, script(tmp_path, CHATTY)]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=device, stderr=device)
    try:
        os.close(device)
        with open(terminal) as screen:
            assert any("ready" in line for line in screen)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 75 and saved_steps(tmp_path / "runs") == [1]
    finally:
        process.kill()


def test_the_last_save_survives_ctrl_c_ending_the_reader_of_its_output(tmp_path):
    line = f"set -o pipefail; trap : INT; {shlex.join([sys.executable, str(script(tmp_path, CHATTY))])} | cat"
    with Job(tmp_path, "-c", line, command=["bash"]) as job:
        job.wait_for("ready")
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.wait() == 130 and saved_steps(tmp_path / "runs") == [1], job.output


def test_nohup_still_keeps_a_script_training(tmp_path):
    source = "signal.signal(signal.SIGHUP, signal.SIG_IGN); train(signal.SIGHUP, leave=lambda: sys.exit(3))"
    run_script(tmp_path, script(tmp_path, source))
    assert open_run("job", tmp_path / "runs").state == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("shell", [[], ["sh", "-c", '"$@" && touch published', "sh"]])
def test_stopped_ranks_finish_their_scripts_and_publish_nothing(tmp_path, shell):
    source = """
        import time

        train()
        if os.environ["RANK"] == "0":
            time.sleep(0.5)  # so that rank 1 exits first
            open("finished", "w")
    """
    supervisor = ["-m", "determined_lite", "run", "--nproc-per-node", "2", "--"]
    run_script(tmp_path, *supervisor, *shell, sys.executable, script(tmp_path, source), expect=75)
    assert (tmp_path / "finished").exists() and not (tmp_path / "published").exists()
    assert [attempt.state for attempt in open_run("job", tmp_path / "runs").attempts] == ["preempted"]


@pytest.mark.slow
def test_plain_torchrun_does_not_restart_a_cancelled_run(tmp_path):
    source = "train(signal.SIGINT if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' else None)"
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", *address, "--nproc-per-node=2", "--max-restarts=1"]
    assert "does not continue it" in run_script(tmp_path, *torchrun, script(tmp_path, source), expect=1)
    assert [attempt.state for attempt in open_run("job", tmp_path / "runs").attempts] == ["cancelled"]
