"""A PyTorchTrial that learns to tell two spirals apart.

python train.py                 # trains it from a script
det-lite run experiment.yaml    # searches its hyperparameters
"""

import torch

from determined_lite import pytorch


def spirals(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels, radii = torch.arange(count) % 2, torch.rand(count, generator=generator)
    angles = 7 * radii + torch.pi * labels + torch.randn(count, generator=generator) / 4
    points = 3 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return torch.utils.data.TensorDataset(points, labels)


class SpiralTrial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(
            torch.nn.Sequential(
                torch.nn.Linear(2, 64),
                torch.nn.ReLU(),
                torch.nn.Dropout(context.get_hparam("dropout")),
                torch.nn.Linear(64, 64),
                torch.nn.ReLU(),
                torch.nn.Linear(64, 2),
            )
        )
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=context.get_hparam("lr"))
        self.optimizer = context.wrap_optimizer(optimizer)
        decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.9)
        context.wrap_lr_scheduler(decay, pytorch.LRScheduler.StepMode.STEP_EVERY_EPOCH)

    def build_training_data_loader(self):
        return pytorch.DataLoader(spirals(2048, seed=0), self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(spirals(512, seed=1), self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        points, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(points), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch, batch_idx):
        points, labels = batch
        logits = self.model(points)
        return {
            "loss": torch.nn.functional.cross_entropy(logits, labels),
            "accuracy": (logits.argmax(dim=1) == labels).float().mean(),
        }
