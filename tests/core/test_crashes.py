import pathlib
import re
import signal

import pytest

from determined_lite import open_run
from determined_lite._internal.storage import locate
from tests.support.processes import Job, run_script, write_script
from tests.support.training import saved_steps

PROJECT = pathlib.Path(__file__).parents[2]

SCRIPT = """
    import sys
    from determined_lite import core

    with core.init() as ctx:
        done = 0
        if ctx.info.latest_checkpoint:
            with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
                done = int((path / "step").read_text())
        for step in range(done + 1, 31):
            ctx.train.report_training_metrics(step, {"attempt": ctx.info.attempt})
            if (ctx.info.attempt, step) == (1, 5):
                print("ready for SIGTERM")
                input()
            stop = ctx.preempt.should_preempt()
            if stop or step % 10 == 0:
                with ctx.checkpoint.store_path({"steps_completed": step}) as (path, uuid):
                    (path / "step").write_text(str(step))
                    if (ctx.info.attempt, step) == (2, 20):
                        print("ready for SIGKILL in", uuid)
                        input()
            if stop:
                sys.exit()
"""


def test_the_same_command_continues_after_sigterm_and_after_sigkill(any_storage, tmp_path):
    script = write_script(tmp_path / "train.py", SCRIPT)
    env = {"DET_LITE_STORAGE": any_storage, "DET_LITE_STAGING": tmp_path / "staging"}
    with Job(tmp_path, script, env=env) as job:
        job.wait_for("ready for SIGTERM")
        job.send(signal.SIGTERM)
        job.release()
        assert job.wait() == 75, job.output
        name = re.search(r"Run (\S+), attempt 1", job.output)[1]
    with Job(tmp_path, script, env=env) as job:
        job.wait_for("ready for SIGKILL")
        assert "resuming at step 5" in job.output
        job.send(signal.SIGKILL)
        job.wait()
        unfinished = job.output.split()[-1]
    assert open_run(name, any_storage).state == "lost"
    assert saved_steps(any_storage, name) == [5, 10]

    output = run_script(tmp_path, script, env=env)

    assert f"Run {name}, attempt 3" in output and "resuming at step 10" in output
    assert output.count(unfinished) == 1
    assert list(locate.open_store(any_storage).list(unfinished)) == []
    run = open_run(name, any_storage)
    assert [attempt.state for attempt in run.attempts] == ["preempted", "lost", "completed"]
    assert saved_steps(any_storage, name) == [5, 10, 20, 30]
    expected = [(step, 1 if step <= 5 else 2 if step <= 10 else 3) for step in range(1, 31)]
    assert [(row["steps_completed"], row["attempt"]) for row in run.metrics()] == expected


@pytest.mark.slow
def test_a_crash_at_any_storage_operation_resumes_from_the_last_commit(any_storage, tmp_path, request):
    # Every bucket gets the same calls from a run, so one of them is enough to try each call.
    stride = 1 if request.node.callspec.params["any_storage"] in ("folder", "minio") else 3
    with Job(tmp_path, "-m", "tests.core.crashing", any_storage, stride, env={"PYTHONPATH": PROJECT}) as job:
        assert job.wait(timeout=280) == 0, job.output[-3000:]
        operations = re.search(r"crashed at (\d+) operations, and resumed at steps \[0, 1, 2\]", job.output)
    assert operations and int(operations[1]) >= 20
