import concurrent.futures
import contextlib
import os
import pathlib
import re
import shutil
import signal
import sys
import threading

import pytest

from determined_lite import list_runs
from determined_lite._internal.launch.job import Job
from determined_lite._internal.launch.supervisor.supervisor import Supervisor
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.launch.support import (
    DET_LITE,
    PYTHON,
    det_lite,
    is_alive,
    start,
    states,
    stored_output,
    write_counter,
)
from tests.support.processes import Job as Process, run_script, wait_until, write_script

TRAIN = ("--", PYTHON, "train.py")


def only_run(folder):
    (run,) = list_runs(folder / "storage")
    return run


def pids(output):
    return [int(pid) for pid in re.findall(r"pid (\d+)", output)]


def test_each_stop_signal_saves_and_the_same_command_continues(tmp_path):
    write_counter(tmp_path, inside="[signal.signal(s, lambda *_: print('SIGNALLED')) for s in (10, 12, 15)]")
    step = "0"
    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        with start(tmp_path, "run", *TRAIN) as job:
            job.wait_for("listening")
            os.killpg(job.process.pid, signum)
            assert job.wait() == 75, job.output
            assert f"began at {step} " in job.output
            assert "SIGNALLED" not in job.output
            step = re.search(r"saved (\d+)", job.output)[1]
    (tmp_path / "finish").touch()
    det_lite(tmp_path, "run", *TRAIN)
    assert states(only_run(tmp_path)) == ["preempted"] * 4 + ["completed"]

    assert "began at 0 " in det_lite(tmp_path, "run", *TRAIN)
    assert len(list_runs(tmp_path / "storage")) == 2


def test_a_hang_up_under_nohup_stops_nothing(tmp_path):
    write_counter(tmp_path, done="os.kill(os.getppid(), signal.SIGHUP) or step == 30")
    output = run_script(tmp_path, "run", "--storage=storage", *TRAIN, command=("nohup", *DET_LITE))
    assert "saved 30" in output
    assert states(only_run(tmp_path)) == ["completed"]


@pytest.mark.slow
def test_ctrl_c_cancels_and_a_second_one_kills(tmp_path):
    write_counter(tmp_path, leaving="ctx.info.attempt == 2 and (print('stuck'), time.sleep(600))")
    with start(tmp_path, "run", *TRAIN) as job:
        job.wait_for("listening")
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.wait() == 130
        assert "saved" in job.output
    with start(tmp_path, "run", *TRAIN) as job:
        job.wait_for("listening")
        job.send(signal.SIGINT)
        job.wait_for("stuck")
        job.send(signal.SIGINT)
        assert job.wait() == 130
    assert states(only_run(tmp_path)) == ["cancelled", "cancelled"]


def test_after_the_grace_time_signals_follow(tmp_path):
    write_counter(tmp_path, inside="signal.signal(signal.SIGTERM, signal.SIG_DFL)", leaving="time.sleep(600)")
    with start(tmp_path, "run", "--grace=1", *TRAIN) as job:
        job.wait_for("listening")
        job.send(signal.SIGTERM)
        assert job.wait() == 75
    assert "gets SIGTERM" in job.output
    (attempt,) = only_run(tmp_path).attempts
    assert (attempt.state, attempt.reason) == (
        "preempted",
        "the supervisor asked, and the command was killed by SIGTERM",
    )


@pytest.mark.parametrize("place", ["before", "inside"])
def test_a_script_that_is_not_asking_yet_is_stopped_at_once(tmp_path, place):
    write_counter(tmp_path, **{place: "print('busy'); time.sleep(600)"})
    with start(tmp_path, "run", *TRAIN) as job:
        job.wait_for("busy")
        job.send(signal.SIGTERM)
        assert job.wait(60) == 75


@pytest.mark.slow
def test_the_last_save_may_outlast_a_shell_that_the_signal_has_killed(tmp_path):
    write_counter(tmp_path, leaving="time.sleep(3)")  # longer than leftover processes are given
    with start(tmp_path, "run", "--", "sh", "-c", '"$0" train.py; echo done', PYTHON) as job:
        job.wait_for("listening")
        os.killpg(os.getpgid(*pids(job.output)), signal.SIGTERM)  # Slurm signals every process.
        assert job.wait() == 75, job.output
    assert len(only_run(tmp_path).checkpoints()) == 1, job.output


def test_crashes_restart_from_the_last_checkpoint_and_each_keeps_its_output(tmp_path):
    crashes = ["os.kill(os.getpid(), 9)", "1 / 0", "os._exit(0)", "sys.exit(3)", "0"]
    write_counter(
        tmp_path,
        before="print('token', os.environ['HF_TOKEN'], os.environ['PROXY'], *sys.argv[1:])",
        arguments="resume='never'",
        inside=f"step += 10; save(); eval({crashes!r}[ctx.info.attempt - 1])",
        done="True",
    )
    env = {"HF_TOKEN": "hf_0123456789", "PROXY": "http://me:0123456789@host"}
    output = det_lite(tmp_path, "run", *TRAIN, "--api-key", "key-0123456789", "--lr=0.123456789", env=env)
    assert re.findall(r"began at (\d+)", output) == ["0", "10", "20", "30", "40"]
    run = only_run(tmp_path)
    assert states(run) == ["failed"] * 4 + ["completed"]
    assert run.attempts[0].reason == "the command was killed by SIGKILL"
    kept = [stored_output(tmp_path / "storage", run.name, number) for number in (1, 2)]
    assert "began at 0 " in kept[0] and "SIGKILL" in kept[0] and "began at 10" not in kept[0]
    assert "ZeroDivisionError" in kept[1]
    assert "token ******** http://********@host --api-key ******** --lr=0.123456789" in kept[0]


@pytest.mark.parametrize(
    ("inside", "options", "attempts"),
    [
        ("sys.exit(7)", [], 3),
        ("save(); sys.exit(7)", [], 4),
        ("step += 1; save(); sys.exit(7)", ["--max-restarts=1"], 2),
    ],
    ids=["no checkpoint", "the same step again", "limit"],
)
@pytest.mark.slow
def test_it_gives_up_with_the_failures_code(tmp_path, inside, options, attempts):
    write_counter(tmp_path, inside=inside)
    det_lite(tmp_path, "run", *options, *TRAIN, expect=7)
    assert states(only_run(tmp_path)) == ["failed"] * attempts


@pytest.mark.slow
def test_an_error_that_a_restart_would_repeat_is_not_restarted(tmp_path):
    write_counter(tmp_path, arguments="hparams={'lr': sys.argv[1]}", done="True")
    det_lite(tmp_path, "run", "--run=one", *TRAIN, "1")
    changed = det_lite(tmp_path, "run", "--run=one", *TRAIN, "2", expect=78)
    missing = det_lite(tmp_path, "run", "--", "no-such-program", expect=127)
    assert "other hparams" in changed and "'no-such-program' cannot be started" in missing
    ranks = det_lite(tmp_path, "run", "--nproc-per-node=2", "--", "no-such-program", expect=127)
    assert "'no-such-program' cannot be started" in ranks
    assert "Restart" not in changed + missing + ranks


@pytest.mark.parametrize(
    ("second_run", "body", "code"),
    [("evaluate", "pass", 75), ("evaluate", "1 / 0", 75), ("train", "pass", 0)],
)
def test_a_preempted_run_counts_until_the_script_has_completed_that_run(tmp_path, second_run, body, code):
    source = f"""
        from determined_lite import core
        with core.init(run="train") as ctx:
            assert ctx.preempt.should_preempt()
        with core.init(run={second_run!r}):
            {body}
    """
    write_script(tmp_path / "train.py", source)
    output = det_lite(tmp_path, "run", *TRAIN, expect=code, env={"DET_LITE_DEADLINE": "2020-01-01"})
    assert "det-lite: Run train " in output and "Restart" not in output


def test_a_restart_survives_a_cleaner_of_temporary_folders(tmp_path):
    (tmp_path / "temp").mkdir()
    script = "[ -e cleaned ] || { touch cleaned; rm -r temp/*; exit 1; }"
    det_lite(tmp_path, "run", "--", "sh", "-c", script, env={"TMPDIR": tmp_path / "temp"})


def test_a_superseded_attempt_is_not_restarted(tmp_path):
    write_counter(tmp_path, done="ctx.info.attempt > 1")
    with start(tmp_path, "run", "--run=one", *TRAIN, env={"DET_LITE_LEASE_SECONDS": 1}) as first:
        first.wait_for("listening")
        det_lite(tmp_path, "run", "--run=one", *TRAIN, env={"DET_LITE_RESUME": "take_over"})
        assert first.wait() == 1
        assert "taken it over" in first.output and "Restart" not in first.output
    assert len(only_run(tmp_path).attempts) == 2


def test_a_crash_after_a_stop_was_requested_in_the_record_is_not_restarted(tmp_path):
    write_counter(tmp_path, inside="print('busy'); time.sleep(600)")
    with start(tmp_path, "run", "--run=one", *TRAIN) as job:
        job.wait_for("busy")
        RunLog(open_store(tmp_path / "storage"), "one").request_stop()
        with contextlib.suppress(ProcessLookupError):  # The supervisor may have seen the request already.
            os.kill(*pids(job.output), signal.SIGKILL)
        assert job.wait() == 130
    assert states(only_run(tmp_path)) == ["cancelled"]


def test_the_last_save_survives_a_cleaner_of_temporary_folders(tmp_path):
    write_counter(tmp_path)
    (tmp_path / "temp").mkdir()
    with start(tmp_path, "run", *TRAIN, env={"TMPDIR": tmp_path / "temp"}) as job:
        job.wait_for("listening")
        (reports,) = (tmp_path / "temp").glob("*/*/reports")
        shutil.rmtree(reports.parents[1])
        job.send(signal.SIGTERM)
        assert job.wait() == 75, job.output
    assert len(only_run(tmp_path).checkpoints()) == 1


LEAVES_PROCESSES = """
import subprocess
deaf = "import os, signal as s; s.signal(15, s.SIG_IGN); print('pid', os.getpid()); s.pause()"
for options in ({"start_new_session": True}, {}):
    print(subprocess.Popen([sys.executable, "-c", deaf], stdout=subprocess.PIPE, **options).stdout.readline())
"""


@pytest.mark.parametrize("ending", ["completed", "supervisor killed"])
def test_no_process_is_left(tmp_path, ending):
    write_counter(tmp_path, before=LEAVES_PROCESSES)
    (tmp_path / "temp").mkdir()
    with start(tmp_path, "run", *TRAIN, env={"TMPDIR": tmp_path / "temp"}) as job:
        job.wait_for("listening")
        assert sum(map(is_alive, pids(job.output))) == 3
        if ending == "completed":
            (tmp_path / "finish").touch()
            assert job.wait() == 0
            assert not any(map(is_alive, pids(job.output)))
        else:
            os.killpg(job.process.pid, signal.SIGKILL)
            wait_until(lambda: not any(map(is_alive, pids(job.output))))
        wait_until(lambda: not list((tmp_path / "temp").glob("det-lite-????????")))


def test_a_command_without_its_environment_ends_with_a_killed_supervisor(tmp_path):
    script = 'echo "pid $$ began"; exec sleep 120'
    with start(tmp_path, "run", "--", "env", "-i", "/bin/sh", "-c", script) as job:
        job.wait_for("began")
        job.send(signal.SIGKILL)
        wait_until(lambda: not is_alive(*pids(job.output)))


def test_a_closed_output_does_not_end_training(tmp_path):
    write_counter(tmp_path, inside="[print('x' * 1000) for _ in range(1000)]", done="True")
    script = '"$0" -m determined_lite run --storage storage -- "$0" train.py | head -c 1'
    with Process(tmp_path, "-c", script, PYTHON, command=["sh"]) as job:
        job.wait()
    run = only_run(tmp_path)
    assert run.state == "completed"
    assert stored_output(tmp_path / "storage", run.name, 1).count("x" * 1000) == 1000


def test_the_users_own_stop_file_stops_the_run_even_if_it_cannot_be_read(tmp_path):
    write_counter(tmp_path)
    with start(tmp_path, "run", *TRAIN, env={"DET_LITE_STOP_FILE": "halt"}) as job:
        job.wait_for("listening")
        (tmp_path / "halt").mkdir()  # Permissions would not stop root from reading a file.
        assert job.wait() == 75
    assert len(only_run(tmp_path).checkpoints()) == 1


def test_supervisors_run_side_by_side_and_leave_no_thread(tmp_path):
    source = """
        import os
        from determined_lite import core
        with core.init() as ctx:
            print("value", os.environ["VALUE"])
            if os.environ["VALUE"] == "1":
                os.kill(os.getpid(), 9)
    """
    write_script(tmp_path / "a.py", source)
    threads = set(threading.enumerate())

    def supervise(number):
        shared = {"storage": tmp_path / "storage", "folder": tmp_path, "max_restarts": 0, "echo": False}
        job = Job(command=["a.py"], run=f"r{number}", environment={"VALUE": str(number)}, **shared)
        return Supervisor(job).run()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(supervise, range(3)))
    assert [result[:2] for result in results] == [("completed", 0), ("failed", 137), ("completed", 0)]
    assert [f"value {number}" in result.tail for number, result in enumerate(results)] == [True] * 3
    assert set(threading.enumerate()) <= threads


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the threads in /proc")
def test_a_signal_counts_whichever_thread_it_wakes(tmp_path):
    with start(tmp_path, "run", "--", "sh", "-c", "echo began; exec sleep 600") as job:
        job.wait_for("began")
        threads = pathlib.Path(f"/proc/{job.process.pid}/task")
        wait_until(lambda: all(b") S" in stat.read_bytes() for stat in threads.glob("*/stat")))
        other = next(int(name) for name in os.listdir(threads) if int(name) != job.process.pid)
        os.kill(other, signal.SIGTERM)  # Linux prefers the thread that is named.
        assert job.wait(60) == 75
