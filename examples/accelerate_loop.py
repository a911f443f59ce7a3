"""A loop with Accelerate. Stop it anywhere, run it again, and it ends with the same weights.

    python examples/accelerate_loop.py
    det-lite run --nproc-per-node 2 -- python examples/accelerate_loop.py

A small network learns a curve from noisy points. Nothing is downloaded.
"""

import argparse
import hashlib

import accelerate
import torch
from torch import nn

from determined_lite import core, data

ACCUMULATED = 2


def curve(points: int) -> torch.utils.data.TensorDataset:
    x, noise = torch.randn(2, points, 1, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(x, (3 * x).sin() + 0.1 * noise)


def train(ctx: core.Context, accelerator: accelerate.Accelerator) -> None:
    accelerate.utils.set_seed(ctx.hparams["seed"], device_specific=True)
    total = ctx.hparams["steps"]
    model = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=ctx.hparams["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)
    # The loader divides the data among the ranks by itself, so it is not prepared.
    model, optimizer = accelerator.prepare(model, optimizer)
    batches = data.ResumableLoader(curve(1024), batch_size=16, seed=ctx.hparams["seed"])
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": batches}
    if accelerator.scaler is not None:  # with mixed_precision="fp16"
        state["scaler"] = accelerator.scaler

    for step in range(ctx.checkpoint.resume(state) + 1, total + 1):
        for _ in range(ACCUMULATED):
            with accelerator.accumulate(model):
                x, y = accelerate.utils.send_to_device(next(batches), accelerator.device)
                loss = nn.functional.mse_loss(model(x), y)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()

        ctx.train.report_training_metrics(step, {"loss": accelerator.reduce(loss, "mean")})
        stop = ctx.preempt.should_preempt()
        if stop or step == total or step % ctx.hparams["save_every"] == 0:
            ctx.checkpoint.save(state, step)
        if stop:
            return
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    accelerator.print(f"final weights: {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Training with Accelerate that survives preemption.")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    hparams = parser.parse_args()
    # Without cpu=True, Accelerate does not join ranks that have no GPU.
    accelerator = accelerate.Accelerator(
        cpu=not torch.cuda.is_available(), gradient_accumulation_steps=ACCUMULATED
    )
    with core.init(hparams=hparams, keep=core.Keep(latest=2)) as ctx:
        train(ctx, accelerator)
    accelerator.end_training()


if __name__ == "__main__":
    main()
