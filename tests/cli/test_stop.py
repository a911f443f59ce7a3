import pytest

from determined_lite import open_run
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import stops
from determined_lite._internal.storage.locate import open_store
from tests.cli.support import det_lite, supervised, training
from tests.support.training import make_run, saved_steps


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
@pytest.mark.slow
def test_a_stopped_run_saves_and_can_be_continued(each_storage, tmp_path):
    with training(tmp_path, "--hold", 13, lease=6) as job:
        job.wait_for("holding")
        assert "cancelled. Its last checkpoint is at step 13" in det_lite("stop", "job", "--wait").stdout
        assert job.wait() == 130
    with training(tmp_path) as job:
        assert job.wait() == 0
    assert saved_steps(each_storage) == [10, 13, 20, 30]
    assert "already ended: completed" in det_lite("stop", "job").stdout


@pytest.mark.parametrize("on_stop", ["save", "crash", "never-ask"])
def test_a_supervisor_does_not_restart_a_stopped_run(storage, tmp_path, on_stop):
    with supervised(tmp_path, "--hold", 13, "--on-stop", on_stop, lease=1) as job:
        job.wait_for("holding")
        det_lite("stop", "job")
        assert job.wait() == 130, job.output
    assert [attempt.state for attempt in open_run("job").attempts] == ["cancelled"]


def test_a_request_reaches_a_requeued_job_but_not_a_start_by_hand(storage, monkeypatch):
    def fail():
        with pytest.raises(TypeError):
            make_run(storage, [None, object()])

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    fail()
    assert "Slurm job 7 is still queued" in det_lite("stop", "job").stdout
    assert RunLog(open_store(), "job").state.attempts[0].stop_requested
    fail()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert stops.StopRequestWatcher().is_asked(storage, "job", 2)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert not stops.StopRequestWatcher().is_asked(storage, "job", 2)
