"""A Lightning job whose every feature draws random numbers or keeps state. Its argument is JSON."""

import hashlib
import json
import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
)
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from determined_lite import core, data
from determined_lite.integrations.lightning import DetCallback

SETTINGS = json.loads(sys.argv[1])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SETTINGS.get("length", 24)

    def __getitem__(self, index):
        return index / 24 + torch.rand(3)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.rand(3) for _ in range(24))


class Model(lightning.LightningModule):
    lr, batch_size = 0.01, 2  # for the finders

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))
        self.register_buffer("hooks_seen", torch.zeros(()))

    def training_step(self, batch, index):
        loss = (self.layers(batch) - batch).square().mean()
        self.log("loss", loss)
        if SETTINGS.get("loader", "").startswith("numbered"):
            print(f"samples: {batch[:, 0].int().tolist()}")
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", (self.layers(batch) - batch).square().mean())

    def test_step(self, batch, index):
        self.log("test_loss", (self.layers(batch) - batch).square().mean())

    def on_train_batch_end(self, *_):
        self.hooks_seen += torch.rand(())

    on_train_epoch_start = on_train_epoch_end = on_train_batch_end

    def train_dataloader(self):
        return DataLoader(Noisy(), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Noisy(), 24)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(
            list(self.parameters())[:: SETTINGS.get("order", 1)], SETTINGS.get("lr", 0.01)
        )
        # No epoch is good enough, so each lowers the rate.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, patience=0, threshold=0.99, factor=0.5
        )
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "strict": False}]


NUMBERED = torch.arange(24.0)[:, None].repeat(1, 3)
LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), SETTINGS.get("batch_size", 4), shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=1),
    "generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "stateful": lambda: StatefulDataLoader(torch.arange(72.0).view(24, 3) / 72, 4),
    "stream": lambda: DataLoader(Stream(), 4),
    "resumable": lambda: data.ResumableLoader(Noisy(), 4),
    "numbered": lambda: data.ResumableLoader(NUMBERED, 2),
    "numbered stream": lambda: data.ResumableStream(["all"], read=lambda _: iter(NUMBERED), batch_size=2),
    "numbered shards": lambda: data.ResumableStream(
        ["0", "1"], read=lambda shard: iter(NUMBERED[int(shard) :: 2]), batch_size=2, split="shards"
    ),
    "mixed": lambda: [DataLoader(Noisy(), 4), data.ResumableLoader(Noisy(), 4)],
}
OTHER_CALLBACKS = {
    "LearningRateFinder": lambda: LearningRateFinder(num_training_steps=14, early_stop_threshold=None),
    "BatchSizeFinder": lambda: BatchSizeFinder(steps_per_trial=2, max_trials=2),
    "GradientAccumulationScheduler": lambda: GradientAccumulationScheduler({1: 2}),
    "EarlyStopping": lambda: EarlyStopping("val_loss", min_delta=99, patience=SETTINGS["patience"]),
}


def fit(*callbacks):
    torch.manual_seed(SETTINGS.get("seed", 0))
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "log_every_n_steps": 1, "enable_checkpointing": False, **quiet}
    options["devices"] = int(os.environ.get("WORLD_SIZE", 1))
    if SETTINGS.get("async_writes"):
        options["plugins"] = [lightning.pytorch.plugins.AsyncCheckpointIO()]
    if other := SETTINGS.get("other"):
        callbacks = [*callbacks, OTHER_CALLBACKS[other]()]
    trainer = lightning.Trainer(callbacks=list(callbacks), **{**options, **SETTINGS.get("trainer", {})})
    train = LOADERS[SETTINGS.get("loader", "shuffled")]()
    if SETTINGS.get("tune"):
        lightning.pytorch.tuner.Tuner(trainer).lr_find(model, train, num_training=3, update_attr=False)
    trainer.fit(model, None if other else train, **SETTINGS.get("fit", {}))
    values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    trainer.print(f"final weights: {hashlib.sha256(values).hexdigest()} at step {trainer.global_step}")
    trainer.print(f"final rate: {trainer.optimizers[0].param_groups[0]['lr']}")
    if SETTINGS.get("evaluate"):
        trainer.validate(model, verbose=False)
        trainer.test(model, DataLoader(Noisy(), 24), verbose=False)
    return trainer, model


if __name__ == "__main__":
    if SETTINGS.get("own_context"):
        with core.init(run="job") as ctx:
            trainer, model = fit(DetCallback(ctx))
            trainer.test(model, DataLoader(Noisy(), 24), verbose=False)
            with ctx.checkpoint.store_path() as (folder, _):
                (folder / "export.txt").write_text("an exported model")
    elif SETTINGS.get("two_trainers"):
        with core.init(run="job") as ctx:
            fit(DetCallback(ctx))
            fit(DetCallback(ctx))
    elif SETTINGS.get("bare"):
        fit()
    else:
        fit(DetCallback(**{"run": "job", **SETTINGS.get("callback", {})}))
