"""Training configured by Hydra. Stop it, run it again, and it ends with the same weights.

    python examples/hydra/train.py optimizer.lr=0.003
    python examples/hydra/train.py --multirun seed=0,1,2
    python examples/hydra/train.py --multirun seed=0,1,2 cluster=slurm cluster.storage=/shared/runs
    det-lite run --nproc-per-node 2 -- python examples/hydra/train.py

A small network learns a noisy sine wave. Nothing is downloaded.
"""

import hashlib
import os
import random
import sys

import hydra
import numpy
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torch import distributed, nn

from determined_lite import core, data, launch


def submit(cluster: DictConfig) -> None:
    """Run this script on Slurm with the same overrides, except those that chose the cluster."""
    overrides = [
        override
        for override in HydraConfig.get().overrides.task
        if override.lstrip("+~").partition("=")[0].partition(".")[0] != "cluster"
    ]
    job = launch.slurm([sys.executable, os.path.abspath(__file__), *overrides], **cluster)
    print(job.script if job.id is None else f"Submitted job {job.id}. Log: {job.log}")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def train(ctx: core.Context, cfg: DictConfig) -> None:
    seed_everything(cfg.seed)
    inputs = 6 * torch.rand(1024, 1)
    wave = torch.utils.data.TensorDataset(inputs, inputs.sin() + 0.1 * torch.randn_like(inputs))
    batches = data.ResumableLoader(wave, cfg.batch_size, seed=cfg.seed)
    width = cfg.model.width
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Dropout(cfg.model.dropout), nn.Linear(width, 1))
    if distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    seed_everything(cfg.seed + ctx.distributed.rank)  # Each rank has its own dropout.
    optimizer = torch.optim.AdamW(model.parameters(), **cfg.optimizer)
    state = {"model": model, "optimizer": optimizer, "data": batches}

    for step in range(ctx.checkpoint.resume(state) + 1, cfg.steps + 1):
        points, heights = next(batches)
        loss = nn.functional.mse_loss(model(points), heights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.train.report_training_metrics(step, {"loss": loss.item()})
        stop = ctx.preempt.should_preempt()
        if stop or step % cfg.save_steps == 0 or step == cfg.steps:
            ctx.checkpoint.save(state, step)
        if stop:
            sys.exit()  # A return would let a multirun go on to its next job.
    if ctx.distributed.rank == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        print(f"final weights: {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}")


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg: DictConfig) -> None:
    if cfg.get("cluster"):
        submit(cfg.cluster)
        return
    if "RANK" in os.environ and not distributed.is_initialized():
        distributed.init_process_group("gloo")
    with core.init(hparams=cfg, keep=core.Keep(latest=2)) as ctx:
        train(ctx, DictConfig(ctx.hparams))  # cfg, with a search's values if there is one


if __name__ == "__main__":
    main()
    if distributed.is_initialized():
        distributed.destroy_process_group()
