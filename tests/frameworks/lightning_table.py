"""Stops a Lightning job after every step, and compares it with plain Lightning. The argument names a case."""

import contextlib
import logging
import os
import random
import signal
import sys
import warnings

import lightning
import numpy
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from determined_lite.integrations.lightning import DetCallback

ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
SCORES = [3.0, 2.0, 2.5, 2.6, 1.9, 1.8]
TRAINERS = []  # Collecting a loader that has persistent workers takes seconds.


class Noisy(torch.utils.data.Dataset):
    def __init__(self, draws_globally):
        self.own, self.draws_globally = numpy.random.default_rng(0), draws_globally

    def __len__(self):
        return 8

    def __getitem__(self, index):
        noise = torch.rand(4) + random.random() + numpy.random.rand() if self.draws_globally else 0
        return ROWS[index] + self.own.random() + noise


class Centring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4), persistent=False)
        self.calls = 0

    def forward(self, rows):
        self.calls += self.training
        self.centre += self.training * (rows.detach().mean(0) - self.centre) / max(self.calls, 1)
        return rows - self.centre


class Model(lightning.LightningModule):
    lr, batch_size = 0.05, 4

    def __init__(self, case):
        super().__init__()
        self.case = case
        norm = torch.nn.BatchNorm1d(4) if case.get("norm") else case.get("layer", torch.nn.Identity)()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), norm, torch.nn.Dropout(0.2))
        self.head = torch.nn.Linear(4, 4)
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, index):
        output = self.head(self.backbone(batch))
        loss = (output - batch).square().mean()
        self.error(output, batch)
        self.log_dict({"loss": loss, "error": self.error}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", (self.head(self.backbone(batch)) - batch).square().mean())
        self.log("score", SCORES[self.current_epoch])

    def train_dataloader(self):
        if "loader" in self.case:
            return self.case["loader"]()
        return DataLoader(ROWS, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return self.case["loader"]() if self.case.get("validates_alike") else DataLoader(ROWS, 12)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.lr)
        if "scheduler" not in self.case:
            return optimizer
        return [optimizer], [{**self.case.get("config", {}), "scheduler": self.case["scheduler"](optimizer)}]


class Adversarial(Model):
    """The head steps after every second batch, and the backbone after each."""

    def __init__(self, case):
        super().__init__(case)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.lr) for part in (self.backbone, self.head)]


class Watch(lightning.Callback):
    """Notes each epoch's metrics, and in each step asks the callback `stops` for a stop."""

    def __init__(self, seen, stops=None):
        self.seen, self.stops = seen, stops

    def on_train_batch_start(self, trainer, *_):
        if self.stops:
            self.stops.context.preempt.should_preempt()  # Until then, a signal ends the script unsaved.
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_epoch_end(self, trainer, _):
        self.seen[trainer.current_epoch] = {name: float(v) for name, v in trainer.callback_metrics.items()}


class StopInStep5(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 5


class FreezeNorms(stock.BackboneFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone, train_bn=False)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5)


def each_step(scheduler):
    return {"scheduler": scheduler, "config": {"interval": "step"}, "trainer": {"max_epochs": 2}}


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 4)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def swa():
    return stock.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=2)


def persistent(rows):
    return DataLoader(rows, 4, shuffle=True, num_workers=1, persistent_workers=True)


CASES = {
    "persistent workers": {
        "loader": lambda: persistent(ROWS[:8]),
        "validates_alike": True,
        "trainer": {"max_epochs": 2},
    },
    "persistent workers that draw random numbers": {
        "loader": lambda: persistent(Noisy(draws_globally=True)),
        "validates_alike": True,
        "is_seeded_anew": True,
    },
    "a dataset's own generator": {
        "loader": lambda: DataLoader(Noisy(draws_globally=False), 4),
        "validates_alike": True,
        "trainer": {"check_val_every_n_epoch": 2, "max_epochs": 4},
    },
    "a loader that is drawn anew for each epoch": {
        "loader": lambda: DataLoader(ROWS[torch.randperm(12)[:8]], 4),
        "trainer": {"reload_dataloaders_every_n_epochs": 1},
    },
    "a buffer that is not persistent": {"layer": Centring},
    "an optimizer that accumulates while another steps": {"model": Adversarial},
    "BackboneFinetuning": {"callback": lambda: FreezeNorms(1), "norm": True},
    "BatchSizeFinder": {"callback": lambda: stock.BatchSizeFinder(steps_per_trial=1, max_trials=1)},
    "EarlyStopping": {
        "callback": lambda: stock.EarlyStopping("score", patience=2),
        "trainer": {"max_epochs": 6},
    },
    "EarlyStopping before min_epochs": {
        "callback": lambda: stock.EarlyStopping("score", patience=1),
        "trainer": {"max_epochs": 6, "min_epochs": 5},
    },
    "EMAWeightAveraging": {"callback": lambda: stock.EMAWeightAveraging(decay=0.5), "norm": True},
    "GradientAccumulationScheduler": {"callback": lambda: stock.GradientAccumulationScheduler({1: 2})},
    "LearningRateFinder": {
        "callback": lambda: stock.LearningRateFinder(1e-3, 0.1, 14, early_stop_threshold=None),
        "trainer": {"max_epochs": 5},
    },
    "ModelCheckpoint": {
        "callback": lambda: stock.ModelCheckpoint(monitor="score"),
        "trainer": {"enable_checkpointing": True, "logger": True},
    },
    "ModelPruning": {"callback": lambda: stock.ModelPruning("l1_unstructured", amount=0.2)},
    "ModelPruning with masks": {
        "callback": lambda: stock.ModelPruning(
            "random_unstructured", amount=0.2, make_pruning_permanent=False
        )
    },
    "SpikeDetection": {"callback": lambda: stock.SpikeDetection(window=2, rtol=100.0)},
    "StochasticWeightAveraging": {"callback": swa, "scheduler": lambda o: lr_scheduler.StepLR(o, 1)},
    "StochasticWeightAveraging with norms": {"callback": swa, "norm": True},
    "Timer": {"callback": lambda: stock.Timer("00:01:00:00")},
    "a script's own stop": {"callback": StopInStep5},
    "ReduceLROnPlateau on validation": {
        "scheduler": plateau,
        "config": {"monitor": "val_loss"},
        "trainer": {"val_check_interval": 2},
    },
    "ReduceLROnPlateau on training": {"scheduler": plateau, "config": {"monitor": "loss"}},
    "CosineAnnealingWarmRestarts": each_step(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2)),
    "CyclicLR": each_step(lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2")),
    "OneCycleLR": each_step(lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6)),
    "SequentialLR": each_step(warm_then_cosine),
}


def fit(case, seed, *more):
    torch.manual_seed(seed)
    model, own = case.get("model", Model)(case), [case["callback"]()] if "callback" in case else []
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = {"max_epochs": 3, **dict.fromkeys(quiet, False), **case.get("trainer", {})}
    trainer = lightning.Trainer(callbacks=[*own, *more], accelerator="cpu", **options)
    TRAINERS.append(trainer)
    trainer.fit(model)
    result = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    result.update(step=trainer.global_step, lr=model.lr, batch_size=model.batch_size)
    if best := trainer.checkpoint_callback:
        result["best"] = torch.load(best.best_model_path)["epoch"]
    for each in own:
        if isinstance(each, stock.SpikeDetection):
            result["running mean"] = each.running_mean.compute().item()
    return result


def main(case):
    expected, seen = {}, {}
    plain = fit(case, 0, Watch(expected), *([DetCallback(run="whole")] if case.get("is_seeded_anew") else []))
    # Later starts have other seeds, so that nothing is right by chance.
    for start in range(plain["step"] + 1):
        callback = DetCallback(run="job", save_epochs=None)
        with contextlib.suppress(SystemExit):
            result = fit(case, start, Watch(seen, callback), callback)
            break
    assert start >= (8 if "model" in case else plain["step"] - 1), start
    assert seen == expected, (seen, expected)
    assert result == plain, (result, plain)
    again = fit(case, 99, DetCallback(run="job"))
    assert again == plain, (again, plain)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    main(CASES[sys.argv[1]])
    print("the results are equal")
