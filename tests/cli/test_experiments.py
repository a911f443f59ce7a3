"""`stop` and `gc` on experiments and their trials."""

import pytest

from determined_lite import errors, list_runs, open_run
from determined_lite._internal.checkpoint.names import url
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.search.errors import BadExperiment
from determined_lite._internal.search.management import StoredExperiment
from determined_lite._internal.storage.locate import open_store
from tests.cli.support import as_json, det_lite, search
from tests.search.support import begin, worker
from tests.support.processes import wait_until
from tests.support.training import make_run

RANDOM = {"name": "random", "max_trials": 3}
REMOVAL = ("gc", "--remove", "--yes", "--experiment")


def trials():
    return [(run["state"], run["attempts"]) for run in as_json("runs", "--experiment", "sweep")]


@pytest.mark.slow
def test_a_search_can_be_stopped_continued_without_one_trial_and_removed(storage, tmp_path):
    quick = {"DET_LITE_LEASE_SECONDS": 8}
    with search(tmp_path, "--hold", 13, env=quick) as job:
        wait_until((tmp_path / "held-1").exists, describe=lambda: job.output)
        assert "unfinished trial" in det_lite("gc", "--remove", "sweep-trial-1", "-y", expect=1).stderr
        assert "is running" in det_lite(*REMOVAL, "sweep", expect=1).stderr
        det_lite("stop", "--experiment", "sweep", "--wait")
        assert trials() == [("cancelled", 1)]
        assert job.wait() == 130, job.output

    with search(tmp_path, "--hold", 13, env=quick) as job:
        wait_until((tmp_path / "held-2").exists, describe=lambda: job.output)
        det_lite("stop", "sweep-trial-1")
        wait_until(lambda: open_run("sweep-trial-1").state == "cancelled", describe=lambda: job.output)
        (tmp_path / "go").touch()
        assert job.wait() == 0, job.output
    assert trials() == [("cancelled", 2), ("completed", 1)]
    assert "already ended" in det_lite("stop", "--experiment", "sweep").stdout

    det_lite(*REMOVAL, "sweep")
    assert not list_runs() and not [item for item in open_store().list("local") if item.size]
    with search(tmp_path, "--steps", 10, trials=1) as job:
        assert job.wait() == 0, job.output
    assert trials() == [("completed", 1)]


@pytest.fixture
def store_path(tmp_path, monkeypatch):
    """Where `begin` keeps its experiment."""
    monkeypatch.setenv("DET_LITE_STORAGE", str(tmp_path / "store"))
    return tmp_path / "store"


def test_a_misspelt_name_with_a_slash_gets_the_nearest_as_it_was_written(store_path, tmp_path):
    begin(tmp_path, RANDOM, name="team/sweep")
    for command in (["show"], ["stop", "--experiment"]):
        assert "Did you mean 'team/sweep'?" in det_lite(*command, "team/swep", expect=1).stderr
    assert "not a valid run name" in det_lite("show", "x/y", expect=2).stderr


def test_stop_repair_and_gc_take_the_url_of_an_experiment_in_another_storage(storage, tmp_path):
    experiment = begin(tmp_path, RANDOM, name="team/sweep")
    address = url(experiment.store, "team/sweep")
    det_lite("stop", "--experiment", address)
    assert StoredExperiment(experiment.store, "team/sweep").state.stops == 1
    assert "nothing to repair" in det_lite("repair", "--experiment", address).stdout
    assert "in another storage" in det_lite(*REMOVAL, address, "job", expect=2).stderr
    assert StoredExperiment(experiment.store, "team/sweep").exists
    det_lite(*REMOVAL, address)
    assert not StoredExperiment(experiment.store, "team/sweep").exists


@pytest.mark.parametrize("command", ["runs", "show job", "logs job", "gc", "stop --experiment exp"])
@pytest.mark.parametrize("path", ["notes.txt", "notes.txt/store"])
def test_a_file_is_not_taken_for_an_empty_storage(tmp_path, command, path):
    (tmp_path / "notes.txt").touch()
    result = det_lite(*command.split(), "--storage", tmp_path / path, expect=1)
    assert f"{tmp_path / path} cannot be the storage, because it is a file" in result.stderr


def test_a_removal_fences_workers_and_keeps_to_its_plan(store_path, tmp_path):
    old = begin(tmp_path, RANDOM)
    planned = StoredExperiment(old.store, "exp")
    trial = old.take(worker("old"))
    old.release(trial)
    with pytest.raises(errors.RunInUse, match="has changed"):
        planned.remove()

    assert [item["kind"] for item in as_json(*REMOVAL, "exp")["deleted"]] == ["experiment"]
    new = begin(tmp_path, {**RANDOM, "max_trials": 2})
    assert new.take(worker("old")).number == trial.number
    for act in (lambda: old.take(worker("old")), lambda: old.end(trial, "failed")):
        with pytest.raises(errors.Superseded, match="has been removed"):
            act()


def test_a_pinned_checkpoint_outlasts_its_experiment_and_holds_the_name(store_path, tmp_path):
    begin(tmp_path, RANDOM)
    [uuid] = make_run(store_path, [1], "exp-trial-1")
    about = {"experiment": "exp", "trial": 1}
    RunLog(open_store(), "exp-trial-1").append(lambda _: {"type": "about", "about": about})
    det_lite("checkpoints", "pin", uuid)

    assert "is pinned" in det_lite(*REMOVAL, "exp").stdout
    with pytest.raises(BadExperiment, match="exp-trial-1"):
        begin(tmp_path, RANDOM)
    det_lite("checkpoints", "verify", uuid)
    det_lite(*REMOVAL, "exp", "--ignore-pins")
    assert begin(tmp_path, RANDOM).state.created == 0


def test_a_stop_reaches_requeued_and_queued_tasks_but_no_new_job(store_path, tmp_path, monkeypatch):
    def start(array, task, restarts=0):
        variables = {"JOB_ID": 1, "ARRAY_JOB_ID": array, "ARRAY_TASK_ID": task, "RESTART_COUNT": restarts}
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return begin(tmp_path, RANDOM)

    first = start(7, 0)
    elsewhere = Holder.current()._replace(pid_space="another machine")._asdict()
    first.take({**worker("first"), "holder": elsewhere})
    det_lite("stop", "--experiment", "exp")

    assert first.take(worker("first")) is None and first.is_asked_to_stop
    assert start(7, 0, restarts=1).is_asked_to_stop and start(7, 1).is_asked_to_stop
    assert not start(7, 0).is_asked_to_stop and start(8, 0).take(worker("new")).number == 2
