import pytest

from determined_lite import hooks
from tests.cli.support import det_lite
from tests.course.support import column, train
from tests.hooks.support import with_long_timeout


@pytest.mark.slow
def test_a_tracker_gets_the_parents_curve_once(storage, wandb):
    train(storage, "lm", 6)
    for until in (4, 6):
        train(storage, "twin", until, fork="lm@2", hooks=[with_long_timeout(hooks.WandB("p", mode="online"))])
    [run_id] = wandb.runs
    history = wandb.history(run_id)
    assert [row["weight"] for row in history if "weight" in row] == column(storage, "lm")
    assert [row["steps_completed"] for row in history if "validation/loss" in row] == [2, 4, 6]


@pytest.mark.slow
def test_a_tracker_marks_a_run_that_was_rewound(storage, wandb):
    def train_online():
        train(storage, "lm", 4, hooks=[with_long_timeout(hooks.WandB("p", mode="online"))])

    train_online()
    assert "W&B keeps all values" in det_lite("rewind", "lm@2", "--yes", "--storage", storage).stdout
    train_online()
    [run_id] = wandb.runs
    assert wandb.runs[run_id]["displayName"] == "lm (rewound to step 2)"
    assert wandb.config(run_id)["det_lite_rewinds"] == "to step 2 after attempt 1"
