import json
import sys

import pytest

from determined_lite import open_run
from determined_lite.record import _stops
from determined_lite.record._state import open_log
from determined_lite.storage._locate import open_store
from tests.cli.support import COMMAND, as_json, det_lite, script, supervised, training
from tests.support.processes import Job, wait_until
from tests.support.training import make_run, saved_steps


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
def test_a_stopped_run_saves_and_can_be_continued(each_storage, tmp_path):
    with training(tmp_path, "--hold", 13, lease=3) as job:
        job.wait_for("holding")
        assert "cancelled. Its last checkpoint is at step 13" in det_lite("stop", "job", "--wait").stdout
        assert job.wait() == 0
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
    assert open_log(open_store(), "job").state.attempts[0].stop_requested
    fail()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert _stops.StopLookout().is_asked(storage, "job", 2)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert not _stops.StopLookout().is_asked(storage, "job", 2)


def test_stopping_a_trial_leaves_the_search_to_go_on(storage, tmp_path):
    config = {
        "name": "sweep",
        "entrypoint": [sys.executable, str(script(tmp_path)), "--hold", "13"],
        "hyperparameters": {"x": {"type": "categorical", "vals": [1, 2]}},
        "searcher": {"name": "grid", "metric": "loss"},
    }
    (tmp_path / "sweep.json").write_text(json.dumps(config))
    with Job(tmp_path, "run", "sweep.json", command=COMMAND, env={"DET_LITE_LEASE_SECONDS": 2}) as search:
        store = open_store()
        wait_until(lambda: open_log(store, "sweep-trial-1").state.checkpoints, describe=lambda: search.output)
        assert "unfinished trial" in det_lite("gc", "--remove", "sweep-trial-1", "-y", expect=1).stderr
        det_lite("stop", "sweep-trial-1", "--wait")
        (tmp_path / "go").touch()
        assert search.wait() == 0, search.output
    trials = as_json("runs", "--experiment", "sweep")
    assert [(run["state"], run["attempts"]) for run in trials] == [("cancelled", 1), ("completed", 1)]

    det_lite("gc", "--remove", "--experiment", "sweep", "--yes")
    assert not [item for item in store.list("local") if item.size]
