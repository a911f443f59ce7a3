import json
import pathlib
import re
import shutil
import signal

import pytest

from tests.cli.support import det_lite
from tests.frameworks.forking import EXAMPLES
from tests.frameworks.support import check_kill_and_resume, only_run, series, steps, weights

pytestmark = pytest.mark.xdist_group("frameworks")

SCRIPT = pathlib.Path(__file__).with_name("transformers_script.py")
# With the direction reversed, the first checkpoint is the best.
WORST_IS_BEST = {"metric_for_best_model": "loss", "greater_is_better": True}


@pytest.fixture
def train(server, tmp_path):
    def train(folder="job", *, stop_at=None, expect=0, ranks=1, **settings):
        shutil.rmtree(tmp_path / folder / "scratch", ignore_errors=True)  # as on another machine
        options = {"signal_at": stop_at and (stop_at, signal.SIGTERM), "expect": expect, "ranks": ranks}
        return server.run(tmp_path / folder, SCRIPT, json.dumps(settings), **options)

    return train


@pytest.mark.slow
def test_the_example_survives_a_kill_and_a_preemption(server, tmp_path, setting):
    command = [EXAMPLES / "transformers_trainer.py", "--steps", 45]
    run, twin = check_kill_and_resume(server, tmp_path, command, setting, kill_at=28, stop_at=35, last=45)
    assert series(run, "eval_loss", "validation") == series(twin, "eval_loss", "validation")
    assert list(series(run, "eval_loss", "validation")) == [25, 45]
    assert not any("eval_loss" in row or "train_runtime" in row for row in run.metrics())


@pytest.mark.parametrize(
    ("arguments", "stops", "saves", "evaluations"),
    [
        ({}, [1, 5, 8], [1, 5, 8, 18], [6, 12, 18]),
        ({"save_strategy": "steps", "save_steps": 6}, [6], [6, 6, 12, 18, 18], [6, 12, 18]),
        ({**WORST_IS_BEST, "save_strategy": "best"}, [11], [6, 11, 18], [6, 12, 18]),
        ({"gradient_accumulation_steps": 4, "save_strategy": "epoch"}, [2], [2, 4, 6], [2, 4, 6]),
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


@pytest.mark.slow
def test_a_finished_run_takes_no_further_step_and_can_be_extended(train, tmp_path):
    expected = weights(train(arguments={"max_steps": 8}))
    assert weights(train(arguments={"max_steps": 8}, train={"resume_from_checkpoint": True})) == expected
    assert "at step 10" in train(arguments={"max_steps": 10})
    assert steps(only_run(tmp_path / "job")) == [8, 10]


@pytest.mark.slow
def test_the_best_model_outlives_the_output_folder(train):
    arguments = {**WORST_IS_BEST, "load_best_model_at_end": True, "save_strategy": "epoch"}
    train(arguments=arguments, stop_at=13)
    assert weights(train(arguments=arguments)) == weights(train("bare", arguments=arguments, way="without"))


@pytest.mark.slow
def test_imported_work_is_resumed_and_a_warm_start_takes_only_weights(train, tmp_path):
    expected = weights(train("old", way="without", arguments={"save_strategy": "epoch"}))
    (tmp_path / "old/scratch/checkpoint-18/trainer_state.json").unlink()
    det_lite("import", tmp_path / "old/scratch", "--run", "job", "--storage", tmp_path / "job/storage")
    output = train()
    assert "resuming at step 12" in output and weights(output) == expected

    train("warm", callback={"warm_start": str(tmp_path / "old/scratch/checkpoint-12")})
    warm = series(only_run(tmp_path / "warm"), "loss")
    assert list(warm) == list(range(1, 19)) and warm[1] < 2.6  # An untrained model's loss is ln 16.


def test_runs_that_share_an_output_folder_each_write_to_their_own(train, tmp_path):
    common = tmp_path / "common"
    (common / "checkpoint-900").mkdir(parents=True)
    arguments = {"output_dir": str(common), "save_total_limit": 1, "max_steps": 4}
    train("first", arguments=arguments, stop_at=3)
    train("second", arguments=arguments)  # The name is the same, but the storage is not.
    train("first", arguments=arguments)
    assert len(list(common.glob("*/checkpoint-4"))) == len(list(common.glob("*/checkpoint-*"))) == 2
    assert (common / "checkpoint-900").exists()


def test_evaluations_outside_training_are_kept_apart_from_validation(train, tmp_path):
    train(evaluate=True, arguments={"num_train_epochs": 2})
    run = only_run(tmp_path / "job")
    progress = [(row["batches"], row["epochs"], row["epoch"]) for row in run.metrics("validation")]
    assert progress == [(6, 1, 1), (12, 2, 2)]
    assert list(series(run, "baseline_loss", "evaluation")) == [0]
    assert series(run, "eval_loss", "evaluation") == series(run, "test_loss", "test")
    assert series(run, "eval_loss", "evaluation")[12] != series(run, "eval_loss", "validation")[12]
    assert run.state == "completed"


def test_an_evaluation_after_a_stop_does_not_complete_the_run(train, tmp_path):
    assert "at step 3" in train(evaluate=True, goes_on=True, stop_at=3)
    assert only_run(tmp_path / "job").state == "preempted"


@pytest.mark.slow
def test_more_patience_continues_a_run_that_stopped_early(train):
    arguments = {"metric_for_best_model": "loss", "num_train_epochs": 5}
    assert "at step 12" in train(arguments=arguments, patience=1)
    assert "stopped early at step 12" in train(arguments=arguments, patience=1)
    output = train(arguments=arguments, patience=2)
    assert "stopped early" not in output and weights(output) == weights(
        train("whole", arguments=arguments, patience=2)
    )


@pytest.mark.slow
def test_a_changed_rate_and_length_take_effect(train, tmp_path):
    train(arguments={"max_steps": 4})
    changed = {"max_steps": 8, "learning_rate": 0.001}
    assert "Changed settings take effect" in train(arguments=changed)
    source = only_run(tmp_path / "job").checkpoints()[0].download(tmp_path / "source")
    train("warm", arguments=changed, callback={"warm_start": str(source)})
    continued, warm = (series(only_run(tmp_path / name), "learning_rate") for name in ("job", "warm"))
    assert warm == pytest.approx({step: 0.001 * (9 - step) / 8 for step in range(1, 9)})
    assert [continued[step] for step in range(5, 9)] == [warm[step] for step in range(5, 9)]


@pytest.mark.slow
def test_other_batches_are_refused_and_the_earlier_settings_still_resume(train, tmp_path):
    usual = {"max_steps": 5}
    train(arguments=usual, stop_at=3)
    changed = {**usual, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    assert (
        "StateMismatch: This job changes the number of ranks from 1 to 2 and the batch size from 4 to 2 and "
        "the gradient accumulation from 1 to 3 and the dataset's length from 24 to 20"
    ) in train(arguments=changed, length=20, ranks=2, expect=1)
    run = only_run(tmp_path / "job")
    assert (steps(run), run.summary()["trainer.batch_size"]) == ([3], 4)
    expected = weights(train("bare", arguments=usual, way="without"))
    assert weights(train(arguments=usual)) == expected
    assert weights(train(arguments=changed)) == expected  # The run is over, so it needs no data.
    output = train(arguments={**changed, "max_steps": 6}, callback={"reshard": True})
    assert "because of reshard=True" in output and "at step 6" in output


def test_smaller_batches_with_more_accumulation_keep_each_steps_samples(train):
    def samples(folder, batch_size, **settings):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 4 // batch_size}
        arguments = {"num_train_epochs": 2, "eval_strategy": "no", **sizes}
        output = train(folder, arguments=arguments, length=10, shows_samples=True, **settings)
        return [row for batch in re.findall(r"samples: (.*)", output) for row in json.loads(batch)]

    assert samples("job", 4, stop_at=2) + samples("job", 1) == samples("bare", 4, way="without")


def test_optimizer_state_follows_its_parameters_to_another_order(train):
    arguments = {"max_steps": 6, "max_grad_norm": 0}
    train(arguments=arguments, order=1, stop_at=3)
    assert weights(train(arguments=arguments, order=-1)) == weights(
        train("whole", arguments=arguments, order=1)
    )


@pytest.mark.slow
def test_three_ranks_resume_exactly(train):
    arguments = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "ddp_find_unused_parameters": False}
    train(arguments=arguments, ranks=3, stop_at=3)
    output = train(arguments=arguments, ranks=3)
    assert weights(output) == weights(train("bare", arguments=arguments, ranks=3, way="without"))


def test_a_master_takes_the_evaluation_of_each_dataset(server, fake_master, tmp_path):
    settings = {"two_evaluations": True, "arguments": {"max_steps": 6}}
    server.run(tmp_path, SCRIPT, json.dumps(settings), env=fake_master.allocate())
    (row,) = fake_master.metrics("validation")
    assert {"eval_a_loss", "eval_b_loss", "batches", "epochs"} <= row.keys()
    assert fake_master.checkpoints[fake_master.latest_checkpoint]["metadata"]["steps_completed"] == 6


def test_settings_that_would_lose_work_are_refused(train):
    assert "callback.attach(trainer)" in train(way="add_callback", expect=1)
    assert "save_only_model" in train(arguments={"save_only_model": True}, expect=1)
    assert "saves on SIGTERM itself" in train(arguments={"enable_jit_checkpoint": True}, expect=1)


def test_a_release_outside_the_extras_range_is_refused_at_import(server, tmp_path):
    script = tmp_path / "old.py"
    script.write_text(
        "import importlib, lightning.pytorch, sys, transformers\n"
        "lightning.pytorch.__version__ = transformers.__version__ = '2.5.1'\n"
        "importlib.reload(sys.modules['determined_lite.integrations.' + sys.argv[1]])\n"
    )
    requirements = (EXAMPLES.parent / "pyproject.toml").read_text()
    for name in ("lightning", "transformers"):
        (wanted,) = re.findall(r"needs (\S+), and 2.5.1", server.run(tmp_path, script, name, expect=1))
        assert f'"{wanted}"' in requirements
