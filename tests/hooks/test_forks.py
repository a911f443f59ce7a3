import pytest

from determined_lite import hooks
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
