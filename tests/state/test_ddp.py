"""DDP, FSDP2 and `ZeroRedundancyOptimizer` on three ranks, where the order of a sum shows in its rounding."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.state.support import bits, start
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

STEPS = 6
SETUPS = {
    "default": {},
    "small buckets": {"bucket_cap_mb": 0.004, "gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "unused parameters": {"find_unused_parameters": True},
    "hook": {},
    "wrapped later": {},
    "accumulating": {},
    "zero": {},
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(19, 41), nn.Tanh(), nn.Linear(41, 37), nn.Linear(37, 5))


def train(storage, setup, run, stop):
    model = network()
    wrapper = None if setup == "wrapped later" else DistributedDataParallel(model, **SETUPS[setup])
    if setup == "hook":
        wrapper.register_comm_hook(None, fp16_compress_hook)
    if setup == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {
        "model": wrapper if setup == "default" else model,
        "optimizer": optimizer,
        "scheduler": scheduler,
    }
    torch.manual_seed(torch.distributed.get_rank())
    with start(storage, f"{setup.replace(' ', '-')}-{run}") as ctx:
        done = ctx.checkpoint.resume(state)
        wrapper = wrapper or DistributedDataParallel(model)
        for step in range(done, stop):
            accumulates = setup == "accumulating" and step % 2 == 0
            with wrapper.no_sync() if accumulates else contextlib.nullcontext():
                wrapper(torch.randn(4, 19)).square().mean().backward()
            if not accumulates:
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
        ctx.checkpoint.save(state, stop)
    return bits(model), optimizer


def train_sharded(storage, run, stop):
    """Of each three batches, the second is accumulated in the shards and the first is not reduced at all."""
    model = network()
    fully_shard(model[0]), fully_shard(model)
    state = {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters(), lr=0.01))}
    torch.manual_seed(torch.distributed.get_rank())
    with start(storage, f"fsdp-{run}") as ctx:
        for step in range(ctx.checkpoint.resume(state), stop):
            model.set_requires_gradient_sync(step % 3 > 0)
            model(torch.randn(4, 19)).square().mean().backward()
            if step % 3 == 2:
                optimizer.step(), optimizer.zero_grad()
        ctx.checkpoint.save(state, stop)
    return bits(model)


def inexact_setups(rank, storage):
    torch.distributed.init_process_group("gloo", f"file://{storage}/group", rank=rank, world_size=3)
    found = []
    for setup in SETUPS:
        for stop in (1, 2, 2, 3):
            train(storage, setup, "stopped", stop)
        train(storage, setup, "once", 1)
        resumed, optimizer = train(storage, setup, "stopped", STEPS)
        if not resumed == train(storage, setup, "once", STEPS)[0] == train(storage, setup, "whole", STEPS)[0]:
            found.append(setup)
    for stop in (1, 2, 3):
        train_sharded(storage, "stopped", stop)
    if train_sharded(storage, "stopped", STEPS) != train_sharded(storage, "whole", STEPS):
        found.append("fsdp")
    own = optimizer.optim.state
    parameters = enumerate(optimizer.param_groups[0]["params"])
    return found, {place: bits(own[each]) for place, each in parameters if each in own}


def train_compressed(storage, run, stop, *, wraps_later):
    def wrap():
        wrapper = DistributedDataParallel(model)
        wrapper.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
        return wrapper

    model = network()
    wrapper = None if wraps_later else wrap()
    state = {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters(), lr=0.1))}
    torch.manual_seed(torch.distributed.get_rank())
    with start(storage, f"{run}-{wraps_later}") as ctx:
        done = ctx.checkpoint.resume(state)
        wrapper = wrapper or wrap()
        for _ in range(done, stop):
            wrapper(torch.randn(4, 19)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        ctx.checkpoint.save(state, stop)
    return bits(model)


def compressed_results(rank, storage):
    torch.distributed.init_process_group("gloo", f"file://{storage}/group", rank=rank, world_size=2)
    results = [train_compressed(storage, "whole", STEPS, wraps_later=False)]
    for wraps_later in (False, True):
        stops = (1, 3, 3, 4, STEPS)
        results += [train_compressed(storage, "stopped", stop, wraps_later=wraps_later) for stop in stops][
            -1:
        ]
    return results


def test_power_sgd_keeps_its_errors_and_its_buckets_on_two_ranks(tmp_path):
    for whole, *resumed in run_ranks(compressed_results, 2, tmp_path, timeout=100):
        assert resumed == [whole, whole]


def test_three_ranks_resume_exactly_and_their_optimizer_shards_load_on_one(tmp_path):
    results = run_ranks(inexact_setups, 3, tmp_path, timeout=150)
    assert [found for found, _ in results] == [[], [], []]
    optimizer = torch.optim.Adam((model := network()).parameters(), lr=0.01)
    with start(tmp_path, "zero-stopped") as ctx:
        ctx.checkpoint.resume({"model": model, "optimizer": optimizer}, reshard=["model", "optimizer"])
    loaded = {place: bits(state) for place, state in optimizer.state_dict()["state"].items()}
    assert loaded == {place: state for _, own in results for place, state in own.items()}
