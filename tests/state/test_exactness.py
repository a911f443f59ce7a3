"""A run that is stopped after any step equals one that never was, bit for bit."""

import random
import shutil

import numpy
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from determined_lite import data
from tests.state.support import bits, resume, save, seed_everything, start
from tests.support.ranks import run_ranks

STEPS = 9


class Augmented:
    def __len__(self):
        return 14

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + numpy.random.rand()
        return index, noise + index / 10


def train(storage, run, stop, num_workers, rank=0):
    """Returns what was seen at each step, and the final state."""
    seed_everything(100 + rank)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    # Workers that are not forked would each import torch, at every restart.
    workers = {"num_workers": num_workers, "multiprocessing_context": "fork"} if num_workers else {}
    batches = data.ResumableLoader(Augmented(), 4, seed=5, **workers)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches}
    seen = []
    with start(storage, run) as ctx:
        for _ in range(ctx.checkpoint.resume(state), stop):
            indices, inputs = next(batches)
            loss = (model(inputs * random.random() + numpy.random.rand()).flatten() - indices).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step(), scheduler.step()
            seen.append((indices.tolist(), loss.item()))
        ctx.checkpoint.save(state, stop)
    batches.close()
    return seen, bits(state)


def stop_after_each_step(rank, storage, size):
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{storage}/group", rank=rank, world_size=size)
    expected_seen, expected_state = train(storage, "whole", STEPS, 0, rank)
    assert len(expected_seen) == STEPS
    assert train(storage, "whole-with-workers", STEPS, 2, rank) == (expected_seen, expected_state)
    for num_workers in (0, 2):
        # Each start takes one step, so the run is stopped after every one, and then started once more.
        seen = []
        for stop in [*range(STEPS + 1), STEPS]:
            more, state = train(storage, f"workers-{num_workers}", stop, num_workers, rank)
            seen += more
            assert seen == expected_seen[:stop], f"with {num_workers} workers, at step {stop}"
        assert state == expected_state, f"with {num_workers} workers"
    return expected_state


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_stopping_after_each_step_changes_no_bit(tmp_path, size):
    states = run_ranks(stop_after_each_step, size, tmp_path, size, timeout=240)
    assert size == 1 or states[0] != states[1]  # each rank has batch-norm statistics of its own


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_stock_dataloader_is_exact_between_epochs(tmp_path, num_workers):
    def epoch():
        loader = torch.utils.data.DataLoader(Augmented(), 4, shuffle=True, num_workers=num_workers)
        return bits([list(loader), torch.rand(1)])

    epoch()
    save(tmp_path, {})
    expected = epoch()
    resume(tmp_path, {})
    assert epoch() == expected


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_stateful_dataloader_keeps_its_place(tmp_path, num_workers):
    def build():
        return StatefulDataLoader(range(20), batch_size=2, shuffle=True, num_workers=num_workers)

    saved, loaded = build(), build()
    batches = iter(saved)
    next(batches), next(batches)
    save(tmp_path, {"data": saved})
    resume(tmp_path, {"data": loaded})
    assert [batch.tolist() for batch in loaded] == [batch.tolist() for batch in batches]


@pytest.mark.services
def test_a_pretrained_model_with_tied_weights(tmp_path):
    import transformers

    def fine_tune(run, stop):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 10)
        batches = data.ResumableLoader(torch.arange(1000, 1032).reshape(4, 8), 1)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches}
        with start(tmp_path, run) as ctx:
            for _ in range(ctx.checkpoint.resume(state), stop):
                tokens = next(batches)
                model(tokens, labels=tokens).loss.backward()
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if stop == 2:
                return ctx.checkpoint.save(state, stop).uuid
        return model

    whole, uuid, resumed = fine_tune("whole", 3), fine_tune("stopped", 2), fine_tune("stopped", 3)
    assert resumed.lm_head.weight is resumed.transformer.wte.weight
    assert all(map(torch.equal, whole.state_dict().values(), resumed.state_dict().values()))
    stored = sum(path.stat().st_size for path in (tmp_path / uuid).glob("model-*"))
    assert stored < 1.01 * sum(parameter.nbytes for parameter in whole.parameters())
    shutil.rmtree(tmp_path / uuid)
