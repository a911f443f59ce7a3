import math
import os
import threading
import time

import pytest

import determined_lite
from determined_lite import core
from determined_lite._internal.schedulers.slurm import parse_time_left
from determined_lite._internal.stopping.deadline import Deadline, configured_deadline
from tests.support.processes import wait_until


def moment_of_stop(deadline, gaps):
    now = 0
    while not deadline.is_due(now):
        now += next(gaps)
    return now


@pytest.mark.parametrize("save", [0.5, 20, 400])
@pytest.mark.parametrize("pattern", [[1], [0.1] * 50 + [300], [700]])
def test_the_last_save_fits_and_little_time_is_wasted(pattern, save):
    deadline = Deadline(10_000, 0)
    deadline.note_save(save)
    deadline.note_save(save / 2)
    stop = moment_of_stop(deadline, iter(pattern * 20_000))
    spare = 10_000 - stop - 2 * save
    assert 30 <= spare <= 30 + max(pattern)


@pytest.mark.parametrize(("length", "stop"), [(60, 47), (10_000, 9849)])
def test_before_any_save_a_guess_is_reserved_that_a_short_job_can_afford(length, stop):
    assert moment_of_stop(Deadline(length, 0), iter([1] * length)) == stop


@pytest.mark.parametrize(
    "text", ["1893456000", "1893456000.0", "2030-01-01T00:00:00Z", "2030-01-01 02:00+02:00"]
)
def test_a_deadline_is_a_timestamp_or_a_date(text):
    deadline, watcher = configured_deadline({"DET_LITE_DEADLINE": text, "SLURM_JOB_ID": "7"})
    assert (deadline.end, watcher) == (1893456000, None)


@pytest.mark.parametrize("text", ["3600", "tomorrow", "1893456000000", "1.2.3", "nan"])
def test_what_is_no_moment_is_refused(text):
    with pytest.raises(ValueError, match="Give the moment when the job ends"):
        configured_deadline({"DET_LITE_DEADLINE": text})


def test_a_bad_deadline_fails_before_a_run_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_DEADLINE", "3600")
    with pytest.raises(ValueError, match="DET_LITE_DEADLINE"):
        core.init(checkpoint_storage=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_slurms_limit_is_followed_unless_switched_off():
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": "1893456000"}
    deadline, watcher = configured_deadline(slurm)
    assert deadline.end == 1893456000
    assert watcher is not None
    assert configured_deadline({**slurm, "DET_LITE_DEADLINE": "off"}) == (None, None)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0:07\n", 7), ("1:02:03", 3723), ("2-00:00:01", 172801), ("UNLIMITED", math.inf), ("NOT_SET", None)],
)
def test_squeues_time_left_is_read(text, seconds):
    assert parse_time_left(text) == seconds


def test_a_run_saves_and_stops_in_time_with_no_signal(tmp_path, monkeypatch):
    """The wall clock is ours, and each step takes 100 s of it."""
    now = time.time()
    start = now
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setenv("DET_LITE_DEADLINE", str(start + 1000))
    monkeypatch.setenv("DET_LITE_DEADLINE_MARGIN", "150")
    with core.init(checkpoint_storage=tmp_path, run="job") as ctx:
        stop = False
        while not stop:
            now += 100
            stop = ctx.preempt.should_preempt()
            with ctx.checkpoint.store_path():
                pass
    assert now - start == pytest.approx(800)
    run = determined_lite.open_run("job", tmp_path)
    assert (run.state, len(run.checkpoints())) == ("preempted", 8)


def test_squeue_is_asked_about_this_array_task_alone(tmp_path, monkeypatch):
    squeue = tmp_path / "squeue"
    squeue.write_text('#!/bin/sh\n[ "$2" = --jobs=7_3 ] && [ -z "$SQUEUE_PARTITION" ] && echo 0:00\n')
    squeue.chmod(0o755)
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    before = set(threading.enumerate())
    with core.init(checkpoint_storage=tmp_path / "storage", run="job") as ctx:
        wait_until(ctx.preempt.should_preempt)
    assert set(threading.enumerate()) <= before
    assert determined_lite.open_run("job", tmp_path / "storage").state == "preempted"


def test_without_squeue_the_run_goes_on_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with core.init(checkpoint_storage=tmp_path) as ctx:
        wait_until(lambda: "Set DET_LITE_DEADLINE" in caplog.text)
        assert not ctx.preempt.should_preempt()
