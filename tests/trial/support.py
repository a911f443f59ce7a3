"""Trains the trial of model_def.py in this process, with either package."""

import contextlib
import functools
import importlib
import pathlib
import random
import sys
import types
from typing import NamedTuple
from unittest import mock

import numpy
import torch

SOURCE = pathlib.Path(__file__).with_name("model_def.py")
LENGTH = 13  # An epoch has 5 batches on one rank, of which the last is short.
# A resumed run makes these calls more often than an unbroken one.
RESTART_EVENTS = {
    "startup",
    "load_start",
    "training_start",
    "save_start",
    "write_end",
    "upload_end",
    "shutdown",
}


def source_for(package):
    return SOURCE.read_text().replace("from determined_lite import", f"from {package} import")


@functools.cache
def model_def(package):
    if package == "determined_lite":
        return importlib.import_module("tests.trial.model_def")
    module = sys.modules["model_def_of_determined"] = types.ModuleType("model_def_of_determined")
    exec(source_for(package), vars(module))
    return module


def weights_of(trial):
    return {name.removeprefix("module."): it.tolist() for name, it in trial.model.state_dict().items()}


class Result(NamedTuple):
    weights: dict
    events: list
    reports: list
    saved: list


@contextlib.contextmanager
def amp_on_cpu():
    """Both packages ask for CUDA's mixed precision, which does nothing without a GPU."""
    scaler, autocast = torch.amp.GradScaler.__init__, torch.autocast.__init__

    def scale(self, *_, **__):
        scaler(self, "cpu", 2.0**19, growth_interval=3)

    def cast(self, device_type, *_, enabled=True, **__):
        autocast(self, "cpu", torch.float16, enabled=enabled)

    with mock.patch.object(torch.amp.GradScaler, "__init__", scale):
        with mock.patch.object(torch.autocast, "__init__", cast):
            yield


def train(package, features, *, signal_at=-1, seed=0, init=None, adapt=None, **fit):
    """`adapt` is given the trial before it trains."""
    module = model_def(package)
    pytorch, reports = module.pytorch, []
    hparams = {"global_batch_size": 4, **features}
    for generator in (random.seed, numpy.random.seed, torch.manual_seed):
        generator(seed)
    options = {"aggregation_frequency": hparams.get("aggregation", 1), "enable_tensorboard_logging": False}
    with contextlib.ExitStack() as stack:
        if hparams.get("amp") == "automatic":
            stack.enter_context(amp_on_cpu())
        context = stack.enter_context(pytorch.init(hparams=hparams, exp_conf={}, **options | (init or {})))
        if hparams.get("seed_by_rank"):
            torch.manual_seed(context.distributed.rank)
        for group in ("training", "validation"):
            note_reports(context._core.train, f"report_{group}_metrics", reports, module.plain)
        trial = (module.WholeTrial if hparams.get("whole") else module.Trial)(context)
        trial.signal_at = f"{signal_at}:SIGTERM"
        if adapt:
            adapt(trial)
        has_epochs = hparams.get("data") != "iterable"
        defaults = {
            "max_length": pytorch.Batch(LENGTH),
            "validation_period": pytorch.Epoch(1) if has_epochs else pytorch.Batch(5),
            "checkpoint_period": pytorch.Batch([7]),
            "reporting_period": pytorch.Batch(4),
            "step_zero_validation": hparams.get("step_zero", False),
            "checkpoint_policy": hparams.get("policy", "all"),
        }
        pytorch.Trainer(trial, context).fit(**defaults | fit)
    return Result(weights_of(trial), trial.events, reports, trial.saved)


def note_reports(train_context, method, reports, plain):
    report = getattr(train_context, method)

    def noted(steps_completed, metrics, batch_metrics=()):
        batch_metrics = list(batch_metrics)
        reports.append((method, steps_completed, plain(metrics), [*map(plain, batch_metrics)]))
        report(steps_completed, metrics, *[batch_metrics] if batch_metrics else [])

    setattr(train_context, method, noted)


def lasting(events):
    return [event for event in events if event[0] not in RESTART_EVENTS]


def assert_stops_change_nothing(features, storage, unbroken, stops):
    events, reports, init = [], [], {"checkpoint_storage": storage, "run": "stopped"}
    for done, stop in zip([0, *stops], [*stops, -1], strict=True):
        result = train("determined_lite", features, signal_at=stop, init=init)
        trained = [event[2] for event in result.events if event[0] == "train"]
        assert trained == list(range(done, LENGTH if stop < 0 else stop)), features
        assert result.events[0] == ("startup", done, done > 0)
        events += result.events
        reports += result.reports
    assert lasting(events) == lasting(unbroken.events), features
    assert reports == unbroken.reports, features
    assert result.weights == unbroken.weights, features
