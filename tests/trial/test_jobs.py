"""Trials in real processes: a plain script, an experiment with two slots, and a search."""

import json
import os
import pathlib
import shutil
import signal

import pytest

import determined_lite
from determined_lite import pytorch
from tests.support.processes import run_script, write_script
from tests.support.ranks import NO_DNS
from tests.trial import model_def
from tests.trial.support import source_for, train, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

ROOT = pathlib.Path(__file__).parents[2]
DET_LITE = ("-m", "determined_lite")

SCRIPT = """
    import random, numpy, torch
    from determined_lite import pytorch
    from model_def import Trial

    random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
    hparams = {"global_batch_size": 4, "workers": 2}
    with pytorch.init(hparams=hparams, aggregation_frequency=3, checkpoint_storage="runs") as context:
        pytorch.Trainer(Trial(context), context).fit(
            pytorch.Batch([7]), pytorch.Epoch(1), pytorch.Batch(13), pytorch.Batch(4)
        )
"""


def last_weights(run, storage):
    return weights_of(
        pytorch.load_trial_from_checkpoint_path(storage / run.checkpoint().uuid, model_def.Trial)
    )


def test_the_same_command_continues_after_a_stop_and_a_kill(tmp_path):
    (tmp_path / "model_def.py").write_text(source_for("determined_lite"))
    write_script(tmp_path / "train.py", SCRIPT)
    run_script(tmp_path, "train.py", env={"SIGNAL_AT": "2:SIGTERM"}, expect=75)
    assert "at step 2" in run_script(
        tmp_path, "train.py", env={"SIGNAL_AT": "9:SIGKILL"}, expect=-signal.SIGKILL
    )
    assert "at step 7" in run_script(tmp_path, "train.py")

    init = {"checkpoint_storage": tmp_path / "other", "run": "unbroken"}
    unbroken = train("determined_lite", {"workers": 2, "aggregation": 3}, init=init)
    (run,), other = (
        determined_lite.list_runs(tmp_path / "runs"),
        determined_lite.open_run("unbroken", tmp_path / "other"),
    )
    assert last_weights(run, tmp_path / "runs") == unbroken.weights
    assert (run.metrics(), run.metrics("validation")) == (other.metrics(), other.metrics("validation"))


def test_an_unedited_project_trains_on_two_slots(tmp_path):
    (tmp_path / "model_def.py").write_text(source_for("determined"))
    config = {
        "name": "unedited",
        "entrypoint": "model_def:Trial",
        "hyperparameters": {"global_batch_size": 8},
        "searcher": {"name": "single", "metric": "loss", "max_length": {"epochs": 2}},
        "min_validation_period": {"records": 16},
        "optimizations": {"aggregation_frequency": 2},
        "resources": {"slots_per_trial": 2},
    }
    (tmp_path / "const.yaml").write_text(json.dumps(config))
    env = {**NO_DNS, "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0"}
    run_script(tmp_path, *DET_LITE, "run", "const.yaml", "--storage", "runs", env=env)
    run = determined_lite.open_experiment("unedited", tmp_path / "runs").best
    # Each rank has 3 batches of 4 records in an epoch.
    assert [(row["batches"], row["epochs"]) for row in run.metrics("validation")] == [(2, 0), (4, 1), (6, 2)]
    assert (tmp_path / "runs" / run.checkpoint().uuid / "rank-1.json").exists()


def test_the_examples_search_stops_its_worse_trial(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "trial", tmp_path / "trial")
    changes = [
        "searcher.max_trials=2",
        "searcher.num_rungs=2",
        "searcher.max_length.epochs=3",
        "min_validation_period.epochs=0",
    ]
    options = [word for change in changes for word in ("--config", change)]
    run_script(folder, *DET_LITE, "run", "experiment.yaml", "--storage", "runs", *options)
    experiment = determined_lite.open_experiment("spirals", folder / "runs")
    assert [[row["epochs"] for row in run.metrics("validation")] for run in experiment.trials()] == [
        [1, 3],
        [1],
    ]
    trial = pytorch.load_trial_from_checkpoint_path(folder / "runs" / experiment.best_checkpoint().uuid)
    points, labels = trial.build_validation_data_loader().dataset.tensors
    accuracy = (trial.model.eval()(points).argmax(dim=1) == labels).float().mean().item()
    assert accuracy == experiment.best.metrics("validation")[-1]["accuracy"] > 0.6
