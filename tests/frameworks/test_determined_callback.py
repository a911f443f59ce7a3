import json
import pathlib
import shutil
import signal

import pytest

from tests.frameworks.support import only_run, series, steps, weights

pytestmark = [pytest.mark.xdist_group("frameworks"), pytest.mark.slow]

SCRIPT = pathlib.Path(__file__).with_name("determined_callback_script.py")


def test_it_resumes_exactly_with_determineds_names_and_layout(server, tmp_path):
    server.run(tmp_path / "job", SCRIPT, "{}", signal_at=(4, signal.SIGTERM))
    expected = weights(server.run(tmp_path / "twin", SCRIPT, "{}"))
    for _ in range(2):  # The second start finds training over.
        assert weights(server.run(tmp_path / "job", SCRIPT, "{}")) == expected
    run = only_run(tmp_path / "job")
    assert steps(run) == [4, 9] and series(run, "loss") == series(only_run(tmp_path / "twin"), "loss")
    assert run.metrics()[2].keys() == {"loss", "batches", "epochs", "steps_completed"}
    [row] = run.metrics("validation")
    assert (row.pop("eval_loss"), row) == (
        run.checkpoint().metrics["eval_loss"],
        {"batches": 9, "epochs": 1.5, "steps_completed": 9},
    )
    folder = run.checkpoint().download(tmp_path / "out")
    assert sorted(file.name for file in folder.iterdir()) == ["checkpoint-9", "metadata.json"]
    assert json.loads((folder / "checkpoint-9/my_data.json").read_text()) == {"task": "test"}


def test_the_best_model_of_two_ranks_outlives_the_output_folder(server, tmp_path):
    worst_is_best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    settings = json.dumps({"eval_strategy": "epoch", "save_strategy": "epoch", **worst_is_best})
    server.run(tmp_path / "job", SCRIPT, settings, ranks=2, signal_at=(7, signal.SIGTERM))
    shutil.rmtree(tmp_path / "job/scratch")
    output = server.run(tmp_path / "job", SCRIPT, settings, ranks=2)
    assert weights(output) == weights(server.run(tmp_path / "twin", SCRIPT, settings, ranks=2))
    assert list(series(only_run(tmp_path / "job"), "eval_loss", "validation")) == [3, 6, 9]
