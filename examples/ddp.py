"""Data-parallel training that can be stopped after any step and ends with the same weights.

    det-lite run --nproc-per-node 2 -- python examples/ddp.py
    det-lite launch slurm --nodes 2 --gpus 8 --time 4:00:00 --storage /shared/runs -- python examples/ddp.py

A small network learns to tell the arms of a spiral apart. Nothing is downloaded.
"""

import argparse
import hashlib
import math
import os
import sys

import torch
from torch import distributed, nn

from determined_lite import core, data

ARMS = 3


def spiral(points: int) -> torch.utils.data.TensorDataset:
    generator = torch.Generator().manual_seed(0)
    arm = torch.arange(points) % ARMS
    radius = torch.rand(points, generator=generator)
    angle = 2 * math.pi * arm / ARMS + 5 * radius + 0.2 * torch.randn(points, generator=generator)
    return torch.utils.data.TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), arm)


def fingerprint(model: nn.Module) -> str:
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:16]


def train(ctx: core.Context, device: torch.device) -> None:
    # DDP gives every rank the chief's weights; each keeps its own seed for dropout.
    torch.manual_seed(ctx.hparams["seed"] + ctx.distributed.rank)
    layers = [nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, ARMS)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    total = ctx.hparams["steps"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=ctx.hparams["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    batches = data.ResumableLoader(spiral(4096), batch_size=64, seed=ctx.hparams["seed"])
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": batches}

    for step in range(ctx.checkpoint.resume(state) + 1, total + 1):
        points, arms = next(batches)
        loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

        if ctx.distributed.rank == 0:
            ctx.train.report_training_metrics(step, {"loss": loss.item()})
            if step % 100 == 0:
                print(f"step {step}: loss {loss.item():.4f}")
        stop = ctx.preempt.should_preempt()  # the same answer on every rank
        if stop or step == total or ctx.checkpoint.is_due(60):
            ctx.checkpoint.save(state, step)
        if stop:
            return
    if ctx.distributed.rank == 0:
        print(f"final weights: {fingerprint(model)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Data-parallel training that survives preemption.")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    hparams = parser.parse_args()
    if "RANK" not in os.environ:
        sys.exit(f"Start this with: det-lite run --nproc-per-node 2 -- python {sys.argv[0]}")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with core.init(hparams=hparams, keep=core.Keep(latest=2)) as ctx:
        train(ctx, device)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
