"""Experiment files as Determined's users have them: Trial classes, launchers and older keys."""

import json
import logging
import pathlib
import sys
import types
from importlib.machinery import ModuleSpec

import jsonschema
import pytest
from ruamel.yaml import YAML

import determined_lite._internal.search
from determined_lite._internal.launch import run_experiment
from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.trial_job import command_of, trial_job
from determined_lite._internal.record.source.selection import Project
from determined_lite._internal.search.errors import BadExperiment, ExperimentChanged
from determined_lite.launch import torch_distributed
from tests.search.support import begin, load_text, worker

HARNESS = [sys.executable, "-m", "determined_lite.exec.harness", "model_def:MyTrial"]
CLASS = "entrypoint: model_def:MyTrial\nsearcher: {name: single, metric: loss, max_length: {batches: 9}}\n"
IN_STEPS = """
description: steps
entrypoint: model_def:MyTrial
batches_per_step: 10
min_validation_period: 2
data_layer: {type: shared_fs}
optimizations: {aggregation_frequency: 2, gradient_compression: false}
searcher: {name: adaptive_simple, metric: loss, max_steps: 16, max_trials: 5, train_stragglers: true}
"""


def first_job(folder, searcher, **keys):
    experiment = begin(folder, searcher, entrypoint="model_def:MyTrial", **keys)
    return trial_job(experiment, experiment.take(worker("one")), Share("cpu", {}, []), {})


@pytest.mark.parametrize(
    "entrypoint",
    [
        "model_def:MyTrial",
        "[model_def:MyTrial]",
        "python3 -m determined.launch.torch_distributed --trial model_def:MyTrial",
        "python3 -m determined.launch.torch_distributed -- --trial=model_def:MyTrial",
        "python -m determined.launch.horovod --autohorovod --trial 'model_def:MyTrial'",
        ">\n  python3 -m determined.launch.deepspeed\n  --trial model_def:MyTrial",
        "[python3, -m, determined.launch.horovod, --trial, 'model_def:MyTrial']",
    ],
)
def test_a_class_runs_under_the_harness_with_a_rank_for_each_slot(tmp_path, entrypoint):
    text = CLASS.replace("model_def:MyTrial", entrypoint)
    assert command_of(load_text(tmp_path, text)) == (HARNESS, None)
    assert command_of(load_text(tmp_path, text, "resources.slots_per_trial=3")) == (HARNESS, 3)


def test_the_launchers_take_a_class_too():
    options, command = torch_distributed.parse_args(["--nnodes=1", "--", "--trial=model_def:MyTrial"])
    assert (options, command) == (["--nnodes=1"], HARNESS)
    with pytest.raises(SystemExit, match="one MODULE:CLASS"):
        torch_distributed.parse_args(["--trial", "model_def:MyTrial", "python", "train.py"])


def test_a_class_finds_its_keys_in_determineds_shape(tmp_path):
    keys = {"min_checkpoint_period": {"epochs": 2}, "profiling": {"enabled": True}, "description": "mine"}
    job = first_job(tmp_path, {"name": "single", "max_length": 30}, **keys)
    expected = {
        **keys,
        "name": "exp",
        "min_validation_period": {"batches": 0},
        "scheduling_unit": 100,
        "checkpoint_policy": "best",
        "perform_initial_validation": False,
        "records_per_epoch": 0,
    }
    config = job.trial["config"]
    assert {key: config[key] for key in expected} == expected and job.as_determined
    assert config["searcher"]["max_length"] == {"batches": 30}
    assert config["optimizations"]["aggregation_frequency"] == 1
    with pytest.raises(ExperimentChanged, match="scheduling_unit"):
        first_job(tmp_path, {"name": "single", "max_length": 30}, **keys, scheduling_unit=5)


def test_a_class_can_take_its_length_from_the_rungs(tmp_path):
    searcher = {"name": "async_halving", "num_rungs": 3, "max_trials": 4, "max_time": 32}
    assert first_job(tmp_path, {**searcher, "time_metric": "epochs"}).trial["max_length"] == ("epochs", 32)
    with pytest.raises(BadExperiment, match="a Trial class needs it"):
        first_job(tmp_path, {**searcher, "time_metric": "tokens"})


def test_steps_become_batches_and_a_retired_searcher_its_successor(tmp_path, caplog):
    (tmp_path / "old.yaml").write_text(IN_STEPS)
    with caplog.at_level(logging.INFO):
        file = run_experiment.load(str(tmp_path / "old.yaml"), [])
    config = file.config
    assert (config.scheduling_unit, config.min_validation_period.batches) == (10, 20)
    assert (config.searcher.name, config.searcher.length) == ("adaptive_asha", ("batches", 160))
    assert "adaptive_simple searcher is retired" in caplog.text
    unused = ["data_layer", "description", "optimizations.gradient_compression", "searcher.train_stragglers"]
    assert sorted(file.ignored) == unused
    schema = pathlib.Path(determined_lite._internal.search.__file__).with_name("experiment.schema.json")
    jsonschema.validate(YAML(typ="safe").load(IN_STEPS), json.loads(schema.read_text()))


def test_a_budget_becomes_a_number_of_trials(tmp_path):
    # With rungs at 100 and 400, a trial takes 100 + 300 / 4 batches on average.
    searcher = "{name: sync_halving, metric: loss, num_rungs: 2, target_trial_steps: 4, step_budget: 35}"
    found = load_text(tmp_path, CLASS, f"searcher={searcher}").config.searcher
    assert (found.name, found.max_trials) == ("async_halving", 20)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("searcher.name=custom", "Custom searchers are not supported: use random"),
        ("searcher.name=pbt", "use adaptive_asha"),
        ("searcher.max_steps=3", "older name for max_length"),
        ("searcher.max_length={records: 64}", "global_batch_size is missing"),
        (
            "searcher={name: adaptive, metric: loss, max_length: {epochs: 4}, budget: {batches: 9}}",
            "max_trials",
        ),
        ("batches_per_step=ten", "batches_per_step should be a whole number"),
        ("min_validation_period={steps: 1}", "steps is not a known key"),
        ("min_validation_period=1 epoch", "min_validation_period should be a whole number"),
        ("min_checkpoint_period={}", "exactly one of"),
        ("checkpoint_policy=last", "cannot be 'last'"),
        ("optimizations.aggregation_frequency=0", "greater than or equal to 1"),
        ("optimizations.mixed_precision=O1", "use_amp"),
        ("entrypoint=model_def:Sharded", "DeepSpeedTrial is not supported: write the loop"),
        ("entrypoint=python -m determined.launch.horovod -v -- --trial model_def:Fitted", r"call model\.fit"),
        ("entrypoint=model_def:Estimated", "EstimatorTrial is not supported"),
    ],
)
def test_what_cannot_run_is_refused_as_the_file_is_read(tmp_path, override, message):
    (tmp_path / "model_def.py").write_text(
        "class MyTrial(PyTorchTrial): ...\nclass Base(det.pytorch.deepspeed.DeepSpeedTrial): ...\n"
        "class Sharded(Base): ...\nclass Fitted(keras.TFKerasTrial): ...\n"
        "class Estimated(EstimatorTrial): ..."
    )
    with pytest.raises(BadExperiment, match=message):
        load_text(tmp_path, CLASS, override)


def test_the_stored_source_of_a_class_is_its_project_and_not_the_harness(tmp_path, monkeypatch):
    harness = types.SimpleNamespace(__spec__=ModuleSpec(HARNESS[2], None))
    monkeypatch.setitem(sys.modules, "__main__", harness)
    monkeypatch.setitem(sys.modules, "model_def", types.SimpleNamespace(__file__=f"{tmp_path}/model_def.py"))
    monkeypatch.setattr(sys, "argv", HARNESS[2:])
    monkeypatch.chdir(tmp_path)
    project = Project.current()
    assert (project.root, project.name_of(project.script)) == (tmp_path, "model_def.py")
