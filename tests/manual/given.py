"""What the manual's fragments take for granted: a tiny model, its data, and a script's usual imports."""

import math
import os
import sys

import safetensors.torch
import torch
from torch.utils.data import DataLoader

from determined_lite import core, data, hooks, testing

__all__ = ["DataLoader", "core", "data", "hooks", "math", "os", "safetensors", "sys", "testing", "torch"]

dataset = torch.arange(256.0).reshape(64, 4) / 256
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = data.ResumableLoader(dataset, batch_size=8)
state = {"model": model, "optimizer": optimizer, "data": batches}
my_shard = image = torch.ones(3, 2, 2)
weights = b"weights"
step = steps_completed = epoch = 1
total = steps_per_epoch = batch_tokens = 4
loss = 0.5


def train_step(batch=dataset):
    optimizer.zero_grad()
    error = model(batch).square().mean()
    error.backward()
    optimizer.step()
    return error.item()


def train(ctx, steps):
    progress = {"total": 0}
    for step in range(ctx.checkpoint.resume({"progress": progress}) + 1, steps + 1):
        progress["total"] += step
        ctx.train.report_training_metrics(step, {"loss": 1 / step})
        ctx.train.report_validation_metrics(step, {"loss": 1 / step})
        stop = ctx.preempt.should_preempt()
        if stop or step == steps:
            ctx.checkpoint.save({"progress": progress}, step)
            ctx.checkpoint.wait()
            break
    return progress["total"]


def main():
    with core.init() as ctx:
        train(ctx, 3)


def train_until(length):
    for _ in range(length):
        train_step()


validate = train_step
page = print
