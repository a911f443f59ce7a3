import json
import pathlib

import pytest

from determined_lite import open_run
from tests.cli.support import det_lite
from tests.frameworks.support import series, weights

pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.slow]


@pytest.fixture
def start(server, tmp_path):
    def start(framework, **settings):
        script = pathlib.Path(__file__).with_name(f"{framework}_script.py")
        return server.run(tmp_path, script, json.dumps(settings))

    return start


def losses(tmp_path, run):
    return series(open_run(run, tmp_path / "storage"), "loss")


def test_lightning_forks_in_the_middle_of_an_epoch(start, tmp_path):
    parent = start("lightning", callback={"save_steps": 4})
    twin = start("lightning", callback={"run": "twin", "fork": "job@8"}, seed=1)
    assert weights(twin) == weights(parent)
    assert losses(tmp_path, "twin") == losses(tmp_path, "job")

    slow = start("lightning", callback={"run": "slow", "fork": "job@4"}, lr=0.001)
    rates = [float(output.split("final rate: ")[1].split()[0]) for output in (parent, slow)]
    assert rates[1] == pytest.approx(rates[0] / 10)


def test_transformers_forks_and_rewinds_at_a_step_that_it_saved_twice(start, tmp_path):
    arguments = {"save_strategy": "steps", "save_steps": 6}
    expected = weights(start("transformers", arguments=arguments))
    start("transformers", arguments=arguments, callback={"run": "done", "fork": "job@18"})
    twin = start("transformers", arguments=arguments, callback={"run": "twin", "fork": "job@6"})
    assert weights(twin) == expected
    assert losses(tmp_path, "twin") == losses(tmp_path, "done") == losses(tmp_path, "job")

    det_lite("rewind", "job@12", "--yes", "--storage", tmp_path / "storage")
    assert weights(start("transformers", arguments=arguments)) == expected
    assert losses(tmp_path, "job") == losses(tmp_path, "twin")


def test_a_transformers_fork_has_the_model_that_was_the_best_at_its_step(start, tmp_path):
    arguments = {"save_strategy": "epoch", "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    callback = {"save_seconds": 0}
    expected = weights(start("transformers", arguments=arguments, callback=callback))
    [best] = [it for it in open_run("job", tmp_path / "storage").checkpoints() if it.pinned]
    assert best.steps_completed > 8
    twin = start("transformers", arguments=arguments, callback={"run": "twin", "fork": "job@8"})
    assert weights(twin) == expected
