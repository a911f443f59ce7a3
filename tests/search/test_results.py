"""A search succeeds only if it did its work, and deletes nothing that its script or its user wanted."""

import json
import sys

import pytest

from determined_lite import core, list_runs, open_run
from determined_lite._internal.record.runs import hparams
from determined_lite._internal.search.errors import ExperimentChanged
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.management import StoredExperiment
from tests.search.support import begin, run, set_up, start, worker
from tests.support.processes import wait_until, write_script
from tests.support.training import make_run, restore, save, saved_steps

GRID = {"name": "grid"}
XS = {"x": {"type": "categorical", "vals": [1, 2]}}
TRAIN = """
    from determined_lite import core

    with core.init(keep={keep}) as ctx:
        state = {{"progress": {{}}}}
        for step in range(ctx.checkpoint.resume(state) + 1, 6):
            ctx.train.report_validation_metrics(step, {{"loss": {x} + abs(step - 2), "epoch": step}})
            ctx.checkpoint.save(state, step)
            if ctx.preempt.should_preempt():
                break
"""


def script(keep=None, x='ctx.hparams["x"]'):
    return TRAIN.format(keep=keep, x=x)


def result(folder, *arguments, **options):
    return json.loads(run(folder, "--json", *arguments, **options).splitlines()[-1])


def attempts(folder):
    return {trial.name: len(trial.attempts) for trial in list_runs(folder / "store")}


def steps(folder, trial=1):
    return saved_steps(folder / "store", f"exp-trial-{trial}")


@pytest.mark.slow
def test_unread_hparams_fail_the_search_and_the_mended_script_trains_afresh(tmp_path):
    set_up(tmp_path, script(x=0), GRID, hyperparameters=XS)
    found = result(tmp_path, expect=1)
    assert (found["state"], found["best"], found["trials"]["failed"]) == ("failed", None, 1)
    assert "never read its hparams" in found["errors"][0] and attempts(tmp_path) == {"exp-trial-1": 1}

    write_script(tmp_path / "train.py", script())
    found = result(tmp_path)
    assert (found["best"]["hparams"], found["best"]["value"]) == ({"x": 1}, 1)
    assert (found["trials"]["completed"], found["deleted_checkpoints"], found["warnings"]) == (2, 6, [])
    assert [steps(tmp_path, trial) for trial in (1, 2, 3)] == [[1, 2, 3, 4, 5], [2, 5], [2, 5]]


@pytest.mark.slow
def test_hparams_may_be_read_by_a_script_that_starts_the_training(tmp_path):
    launcher = """
        import subprocess, sys
        import determined_lite as det

        x = det.get_cluster_info().trial.hparams["x"]
        subprocess.run([sys.executable, "train.py", str(x)], check=True)
    """
    entrypoint = [sys.executable, str(write_script(tmp_path / "launcher.py", launcher))]
    text = "    import sys\n" + script(x="float(sys.argv[1])")
    set_up(tmp_path, text, {"name": "random", "max_trials": 1}, entrypoint=entrypoint)
    found = result(tmp_path)
    assert found["best"]["value"] == found["best"]["hparams"]["x"] and not found["warnings"]


@pytest.mark.parametrize(
    ("key", "wrong", "right"),
    [("metric", "los", "loss"), pytest.param("time_metric", "epochs", "epoch", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_misspelt_name_ends_the_search_at_its_first_trial_and_can_be_corrected(tmp_path, key, wrong, right):
    searcher = {"name": "async_halving", "num_rungs": 2, "max_time": 5, "max_trials": 2}
    set_up(tmp_path, script(), {**searcher, "time_metric": "epoch", key: wrong})
    output = run(tmp_path, expect=1)
    assert f"Error: searcher.{key} is {wrong!r}" in output and "reported 'epoch', 'loss'" in output
    assert "Best" not in output and attempts(tmp_path) == {"exp-trial-1": 1}

    found = result(tmp_path, f"--config=searcher.{key}={right}")
    assert found["best"]["checkpoint"]["steps_completed"] == 2 and not found["errors"]
    assert attempts(tmp_path) == {"exp-trial-1": 2, "exp-trial-2": 1}


def test_one_trial_with_the_metric_lets_the_search_go_on_and_fixes_its_name(tmp_path):
    searcher = {"name": "random", "max_trials": 3}
    experiment = begin(tmp_path, searcher)
    first, second = experiment.take(worker("a")), experiment.take(worker("b"))
    experiment.end(first, "completed", {"metric": "It is missing."})
    assert experiment.take(worker("a")) is None and not experiment.state.has_failed
    experiment.end(second, "completed", {"metric": None})
    experiment.release(experiment.take(worker("a")))
    with pytest.raises(ExperimentChanged, match=hparams.describe({"searcher.metric": ("loss", "error")})):
        begin(tmp_path, {**searcher, "metric": "error"})


def test_restarts_and_late_errors_survive_a_snapshot(tmp_path):
    searcher = {"name": "random", "max_trials": 20}
    experiment = begin(tmp_path, searcher)
    first = experiment.take(worker("a"))
    experiment.end(first, "failed", {"hparams": "They were not read."})
    experiment = begin(tmp_path, searcher)
    while trial := experiment.take(worker("a")):
        assert (trial.point == first.point) == (trial.number == 2)
        experiment.end(trial, "completed", {"hparams": None}, "It exited with code 3" * (trial.number == 5))
    assert experiment.state.has_failed
    assert vars(ExperimentLog(experiment.store, "exp").state) == vars(experiment.state)
    assert list(begin(tmp_path, searcher).state.open) == [5]


@pytest.mark.slow
def test_a_crashed_trial_fails_the_search_which_keeps_its_result_and_tries_that_trial_again(tmp_path):
    crash = "            assert step < 3 or ctx.hparams['x'] == 1 or __import__('os').path.exists('mended')\n"
    set_up(tmp_path, script() + crash, GRID, hyperparameters=XS, max_restarts=0)
    found = result(tmp_path, expect=1)
    assert (found["state"], found["best"]["hparams"]) == ("failed", {"x": 1})
    assert "AssertionError" in found["errors"][0] and found["deleted_checkpoints"] == 0
    (tmp_path / "mended").touch()
    found = result(tmp_path)
    assert (found["trials"]["completed"], found["trials"]["failed"], found["errors"]) == (2, 0, [])
    assert sorted(attempts(tmp_path).values()) == [1, 2]


def test_a_failed_trial_that_is_tried_again_gives_up_its_last_place_at_the_rung(tmp_path):
    searcher = {"name": "async_halving", "num_rungs": 2, "max_time": 5, "max_trials": 2, "time_metric": "t"}
    experiment = begin(tmp_path, searcher)
    experiment.end(experiment.take(worker("a")), "completed")
    experiment.end(experiment.take(worker("a")), "failed", error="out of memory")
    assert len(experiment.state.rungs[0][0]) == 1
    state = begin(tmp_path, searcher).state
    assert (list(state.open), len(state.rungs[0][0])) == ([2], 0)


@pytest.mark.slow
def test_a_search_with_only_nan_fails_and_is_not_trained_again(tmp_path):
    set_up(tmp_path, script(x='ctx.hparams["x"] * float("nan")'), {"name": "random", "max_trials": 1})
    for _ in range(2):
        assert "Every trial's loss was NaN" in run(tmp_path, expect=1)
    assert attempts(tmp_path) == {"exp-trial-1": 1} and steps(tmp_path) == [1, 2, 3, 4, 5]


def test_a_varied_name_that_the_script_does_not_read_ends_the_search(tmp_path):
    set_up(tmp_path, script(x='ctx.hparams.get("lr", 1)'), GRID, hyperparameters=XS)
    assert "varies 'x', but the script reads only 'lr'" in run(tmp_path, expect=1)
    assert attempts(tmp_path) == {"exp-trial-1": 1}


def test_a_search_whose_trials_were_all_cancelled_has_failed(tmp_path):
    experiment = begin(tmp_path, {"name": "random", "max_trials": 2})
    while trial := experiment.take(worker("a")):
        experiment.end(trial, "cancelled")
    assert experiment.state.has_failed


@pytest.mark.slow
def test_a_step_after_training_that_fails_or_is_interrupted_runs_again(tmp_path):
    evaluate = "if [ -e slow ]; then touch waiting; sleep 60; fi && cat data && touch evaluated"
    entrypoint = f"{sys.executable} train.py && {evaluate}"
    set_up(tmp_path, script(), {"name": "random", "max_trials": 1}, entrypoint=entrypoint)
    found = result(tmp_path, expect=1)
    assert found["state"] == "failed" and "exited with code 1" in found["errors"][0]
    assert found["best"]["checkpoint"]["steps_completed"] == 2 and steps(tmp_path) == [1, 2, 3, 4, 5]

    for name in ("data", "slow"):
        (tmp_path / name).touch()
    with start(tmp_path, "--grace=0") as job:
        wait_until((tmp_path / "waiting").exists)
        job.process.terminate()
        assert job.wait() == 75, job.output
    (tmp_path / "slow").unlink()
    assert result(tmp_path)["best"] == found["best"]
    assert (tmp_path / "evaluated").exists() and steps(tmp_path) == [2, 5]


@pytest.mark.parametrize(
    ("keep", "saves", "kept"),
    [(None, {}, [1, 2, 3, 4, 5]), ("core.Keep(latest=1, every=3)", {"save_trial_best": 1}, [2, 3, 5])],
)
def test_neither_the_script_nor_the_file_deletes_what_the_other_wants(tmp_path, keep, saves, kept):
    set_up(tmp_path, script(keep), {"name": "single"}, checkpoint_storage=saves)
    assert "(step 2, loss" in run(tmp_path) and steps(tmp_path) == kept


@pytest.mark.slow
def test_a_trial_that_is_continued_by_hand_changes_no_result_and_loses_nothing(tmp_path):
    set_up(tmp_path, script(), {"name": "random", "max_trials": 1})
    before = result(tmp_path)["best"]
    values = open_run("exp-trial-1", tmp_path / "store").hparams
    with core.init(checkpoint_storage=tmp_path / "store", run="exp-trial-1", hparams=values) as ctx:
        state = {"progress": {}}
        for step in range(ctx.checkpoint.resume(state) + 1, 9):
            ctx.train.report_validation_metrics(step, {"loss": -step})
            ctx.checkpoint.save(state, step)
    assert result(tmp_path)["best"] == before
    run(tmp_path, "--config=searcher.max_trials=2")
    assert steps(tmp_path) == [2, 5, 6, 7, 8]


@pytest.mark.slow
def test_an_interrupted_trial_waits_until_the_scripts_own_hparams_are_restored(tmp_path):
    def with_data(name):
        text = script().replace("keep=None", f"hparams={{'data': {name!r}}}")
        return text + "            assert step != 3 or ctx.info.attempt > 1\n"

    set_up(tmp_path, with_data("english"), {"name": "single"}, max_restarts=0)
    run(tmp_path, expect=1)
    write_script(tmp_path / "train.py", with_data("french"))
    assert "Trial 1 cannot continue" in run(tmp_path, expect=1)
    write_script(tmp_path / "train.py", with_data("english"))
    run(tmp_path)
    assert attempts(tmp_path) == {"exp-trial-1": 2} and steps(tmp_path)[-1] == 5


def test_a_warm_start_is_pinned_for_as_long_as_its_experiment_exists(tmp_path):
    [source] = make_run(tmp_path / "store", [1])
    experiment = begin(tmp_path, {"name": "single", "source_checkpoint_uuid": source})
    with core.init(checkpoint_storage=tmp_path / "store", run="job", keep=core.Keep(latest=1)) as ctx:
        save(ctx, restore(ctx) + 1)
        assert saved_steps(tmp_path / "store") == [1, 2]
        StoredExperiment(experiment.store, "exp").remove()
        save(ctx, 3)
    assert saved_steps(tmp_path / "store") == [3]
