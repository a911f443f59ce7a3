"""Lightning with one callback. Stop it anywhere, run it again, and it ends with the same weights.

    python examples/lightning_trainer.py
    det-lite run --nproc-per-node 2 -- python examples/lightning_trainer.py

A small network learns which of four quadrants a noisy point came from. Nothing is downloaded.
"""

import argparse
import hashlib
import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from determined_lite import core
from determined_lite.integrations.lightning import DetCallback


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def quadrants(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(count, 2, generator=generator)
    labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
    return TensorDataset(points + 0.1 * torch.randn(count, 2, generator=generator), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Lightning training that survives preemption.")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    hparams = parser.parse_args()

    lightning.seed_everything(hparams.seed)
    model = Classifier(hparams.lr)
    keep = core.Keep(latest=2, best=1, metric="val_loss")
    trainer = lightning.Trainer(
        callbacks=[DetCallback(hparams=hparams, keep=keep, save_steps=25)],
        max_epochs=hparams.epochs,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        log_every_n_steps=1,
        logger=False,  # The run has the metrics and the checkpoints, so Lightning need keep none.
        enable_checkpointing=False,
    )
    trainer.fit(
        model,
        DataLoader(quadrants(1024, seed=1), batch_size=32, shuffle=True),
        DataLoader(quadrants(256, seed=2), batch_size=128),
    )
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    trainer.print(f"final weights: {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
