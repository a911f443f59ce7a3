import fcntl
import json
import os
import pathlib
import shutil
import signal
import time

import pytest

from tests.frameworks.command import det_lite
from tests.frameworks.forking import EXAMPLES
from tests.frameworks.support import check_kill_and_resume, only_run, series, steps, weights

pytestmark = pytest.mark.xdist_group("frameworks")

SCRIPT = pathlib.Path(__file__).with_name("transformers_script.py")
# With the direction reversed, the first checkpoint is the best.
WORST_IS_BEST = {"metric_for_best_model": "loss", "greater_is_better": True}


@pytest.fixture
def train(server, tmp_path):
    def train(folder="job", *, stop_at=None, expect=0, **settings):
        shutil.rmtree(tmp_path / folder / "scratch", ignore_errors=True)  # as on another machine
        options = {"signal_at": stop_at and (stop_at, signal.SIGTERM), "expect": expect}
        return server.run(tmp_path / folder, SCRIPT, json.dumps(settings), **options)

    return train


def test_the_example_survives_a_kill_and_a_preemption(server, tmp_path, setting):
    command = [EXAMPLES / "transformers_trainer.py", "--steps", 45]
    run, twin = check_kill_and_resume(server, tmp_path, command, setting, kill_at=28, stop_at=35, last=45)
    assert series(run, "eval_loss", "validation") == series(twin, "eval_loss", "validation")
    assert list(series(run, "eval_loss", "validation")) == [25, 45]
    assert not any("eval_loss" in row or "train_runtime" in row for row in run.metrics())


@pytest.mark.parametrize(
    ("arguments", "stops", "saves", "evaluations"),
    [
        ({}, [1, 5, 8], [2, 6, 9, 18], [6, 12, 18]),
        ({"save_strategy": "steps", "save_steps": 6}, [5], [6, 6, 12, 12, 18], [6, 12, 18]),
        ({**WORST_IS_BEST, "save_strategy": "best"}, [11], [6, 12, 18], [6, 12, 18]),
        ({"gradient_accumulation_steps": 4, "save_strategy": "epoch"}, [2], [2, 3, 4, 6], [2, 4, 6]),
    ],
)
def test_stopping_anywhere_changes_nothing_from_the_plain_trainer(
    train, tmp_path, arguments, stops, saves, evaluations
):
    for step in stops:
        train(arguments=arguments, stop_at=step)
    output = train(arguments=arguments, way="attach")
    assert weights(output) == weights(train("bare", arguments=arguments, way="without"))
    run = only_run(tmp_path / "job")
    assert steps(run) == saves
    assert list(series(run, "eval_loss", "validation")) == evaluations


def test_a_finished_run_takes_no_further_step_and_can_be_extended(train, tmp_path):
    expected = weights(train(arguments={"max_steps": 8}))
    assert weights(train(arguments={"max_steps": 8}, train={"resume_from_checkpoint": True})) == expected
    assert "at step 10" in train(arguments={"max_steps": 10})
    assert steps(only_run(tmp_path / "job")) == [8, 10]


def test_the_best_model_outlives_the_output_folder(train):
    arguments = {**WORST_IS_BEST, "load_best_model_at_end": True, "save_strategy": "epoch"}
    train(arguments=arguments, stop_at=13)
    assert weights(train(arguments=arguments)) == weights(train("bare", arguments=arguments, way="without"))


def test_imported_work_is_resumed_and_a_warm_start_takes_only_weights(train, tmp_path):
    expected = weights(train("old", way="without", arguments={"save_strategy": "epoch"}))
    (tmp_path / "old/scratch/checkpoint-18/trainer_state.json").unlink()
    det_lite("import", tmp_path / "old/scratch", "--run", "job", "--storage", tmp_path / "job/storage")
    output = train()
    assert "resuming at step 12" in output and weights(output) == expected

    train("warm", callback={"warm_start": str(tmp_path / "old/scratch/checkpoint-12")})
    warm = series(only_run(tmp_path / "warm"), "loss")
    assert list(warm) == list(range(1, 19)) and warm[1] < 2.6  # An untrained model's loss is ln 16.


def test_another_runs_leftovers_in_the_output_folder_cost_no_checkpoint(train, tmp_path):
    newer = tmp_path / "common/checkpoint-900"
    newer.mkdir(parents=True)
    os.utime(newer, (time.time() + 3600,) * 2)  # The trainer keeps what seems the newest.
    arguments = {"output_dir": str(newer.parent), "save_total_limit": 1}
    with open(newer.parent / "_det-lite.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert "Give each run its own output_dir" in train(arguments=arguments, stop_at=3)
    output = train(arguments=arguments)
    assert "resuming at step 4" in output and "its own output_dir" not in output
    assert len(list(newer.parent.glob("checkpoint-*"))) == 1


def test_a_master_takes_the_evaluation_of_each_dataset(server, fake_master, tmp_path):
    settings = {"two_evaluations": True, "arguments": {"max_steps": 6}}
    server.run(tmp_path, SCRIPT, json.dumps(settings), env=fake_master.allocate())
    (row,) = fake_master.metrics("validation")
    assert {"eval_a_loss", "eval_b_loss"} <= row.keys()
    assert fake_master.checkpoints[fake_master.latest_checkpoint]["metadata"]["steps_completed"] == 6


def test_settings_that_would_lose_work_are_refused(train):
    assert "callback.attach(trainer)" in train(way="add_callback", expect=1)
    assert "save_only_model" in train(arguments={"save_only_model": True}, expect=1)
