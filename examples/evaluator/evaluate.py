"""Scores each checkpoint of `train.py` as it appears. Stop it anywhere, and run it again to continue."""

import torch
from task import make_model, make_points

import determined_lite

model = make_model().eval()
points, labels = make_points(10_000, torch.Generator().manual_seed(1))

run = determined_lite.open_run("circle", wait=600)
for checkpoint in run.follow_checkpoints():
    step = determined_lite.load(checkpoint, {"model": model})
    with torch.no_grad():
        accuracy = (model(points).argmax(dim=1) == labels).float().mean()
    checkpoint.report_metrics({"accuracy": accuracy})
    print(f"step {step}: accuracy {accuracy:.4f}")

best = run.checkpoint("best")
print(f"The best checkpoint is that of step {best.steps_completed}, with {best.metrics}.")
