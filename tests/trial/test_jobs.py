"""Trials in real processes: a script, an experiment with two slots, a search, and Determined's harness."""

import copy
import json
import os
import pathlib
import shutil
import signal
import sys

import pytest

import determined_lite
from determined_lite import pytorch
from determined_lite.exec import harness
from determined_lite.testing import FakeMaster
from tests.master.scenarios import point_determined_at
from tests.support.processes import run_script, write_script
from tests.support.ranks import NO_DNS, run_ranks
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


def test_an_unedited_project_trains_on_two_slots_once_its_entrypoint_is_right(tmp_path):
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
    command = [*DET_LITE, "run", "const.yaml", "--storage", "runs"]
    mistaken = ["--config", "entrypoint=model_def:Trail", "--config", "resources.slots_per_trial=1"]
    output = run_script(tmp_path, *command, *mistaken, expect=1)
    assert "Trial 1 failed: The module model_def has no Trail" in output and "Restart" not in output
    run_script(tmp_path, *command, env=env)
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
    trial = pytorch.load_trial_from_checkpoint_path(folder / "runs" / experiment.best_checkpoint.uuid)
    points, labels = trial.build_validation_data_loader().dataset.tensors
    accuracy = (trial.model.eval()(points).argmax(dim=1) == labels).float().mean().item()
    assert accuracy == experiment.best.metrics("validation")[-1]["accuracy"] > 0.6


def run_determineds_harness(_rank, folder):
    import determined.pytorch
    from determined.exec import harness

    point_determined_at(determined, folder / "their-info")
    (folder / "code").mkdir()
    (folder / "code" / "their_model_def.py").write_text(source_for("determined"))
    sys.path.insert(0, str(folder / "code"))
    determined.constants.MANAGED_TRAINING_MODEL_COPY = str(folder / "code")
    determined.core.TrainContext._get_last_validation = lambda self: None  # The stand-in lacks that call.
    # Determined reports on a thread. If that lags, its "best" policy compares with an earlier best score.
    shipper = determined.core._metrics._Shipper
    shipper.publish_metrics = shipper._post_metrics
    harness.main("their_model_def:Trial")


def test_the_harness_equals_determineds_and_takes_over_its_trial(tmp_path):
    config = {
        "entrypoint": "",
        "searcher": {
            "name": "single",
            "metric": "worst",
            "smaller_is_better": True,
            "max_length": {"records": 50},
        },
        "min_validation_period": {"records": 9},
        "min_checkpoint_period": {"epochs": 2},
        "scheduling_unit": 3,
        "checkpoint_policy": "best",
        "perform_initial_validation": True,
        "profiling": {"enabled": False},
        "optimizations": {
            "aggregation_frequency": 2,
            "average_aggregated_gradients": False,
            "gradient_compression": False,
        },
    }

    def master(name):
        return FakeMaster(tmp_path / name, hparams={"global_batch_size": 4}, config=copy.deepcopy(config))

    def outcome(master):
        steps = [each["metadata"]["steps_completed"] for each in master.checkpoints.values()]
        last = pytorch.load_trial_from_checkpoint_path(
            master.storage / master.latest_checkpoint, model_def.Trial
        )
        return master.metrics(), master.metrics("validation"), steps, weights_of(last)

    with master("ours") as ours, master("theirs") as theirs:
        theirs.folder.mkdir(exist_ok=True)
        env = {**theirs.allocate(), "DET_LATEST_CHECKPOINT": None}
        run_ranks(run_determineds_harness, 1, theirs.folder, env=env, timeout=240)
        with ours.task():
            harness.main(["tests.trial.model_def:Trial"])
        assert outcome(ours) == outcome(theirs)

        theirs.config["searcher"]["max_length"] = {"batches": 14}
        theirs.requests.clear()
        with theirs.task():
            harness.main(["tests.trial.model_def:Trial"])
        assert [row["steps_completed"] for row in theirs.metrics("validation")] == [*range(0, 15, 2)]
        assert sum(request.path.endswith("/metrics") for request in theirs.requests) == 2
