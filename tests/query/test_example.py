import pathlib

import pytest

from determined_lite import open_run
from tests.support.processes import Job, run_script

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples/evaluator"


@pytest.mark.slow
def test_the_example_keeps_the_checkpoint_that_its_evaluator_finds_best(storage, tmp_path):
    env = {"OMP_NUM_THREADS": 1}
    with Job(tmp_path, EXAMPLE / "evaluate.py", env=env) as evaluator:
        run_script(tmp_path, EXAMPLE / "train.py", env=env)
        assert evaluator.wait() == 0, evaluator.output
    run = open_run("circle")
    scores = {row["steps_completed"]: row["accuracy"] for row in run.metrics("validation")}
    assert list(scores) == [200, 400, 600, 800, 1000] and max(scores.values()) > 0.95
    assert {it.steps_completed for it in run.checkpoints()} == {max(scores, key=scores.get), 1000}
