"""Saving and resuming on several ranks."""

import shutil
import threading

import pytest
import torch
from torch import nn

from determined_lite import core, errors
from determined_lite._internal.checkpoint import resume as resuming
from tests.state.support import (
    FaultyStore,
    bits,
    counting_store,
    draws,
    flip_last_byte,
    refuse,
    resume,
    saved_steps,
    seed_everything,
    start,
    tensor_files,
)
from tests.support.ranks import run_ranks

SHARED_BYTES = 16 * 4 << 14


def join_group(rank, size, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group-{size}", rank=rank, world_size=size)


def mixed_state(rank, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shared = [torch.randn(1 << 14, generator=generator) for _ in range(16)]
    return {"shared": shared, "own": torch.full((4,), rank + seed), "progress": {"rank": rank + seed}}


def save_and_resume_mixed(rank, storage):
    store, uploaded = counting_store(storage)
    sizes, state = [], mixed_state(rank)
    with start(store) as ctx:
        seed_everything(rank)
        for step in (1, 2):
            state["shared"][0] += rank  # no longer equal
            handle = ctx.checkpoint.save(state, step)
            handle.wait()
            sizes.append(uploaded())
    expected, loaded = draws(), mixed_state(rank, seed=9)
    assert resume(storage, loaded) == 2
    assert bits(loaded) == bits(state) and draws() == expected
    return handle.uuid, sizes


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
def test_equal_tensors_are_stored_once_and_each_rank_gets_its_own_back(any_storage):
    (uuid, sizes), (other_uuid, other_sizes) = run_ranks(save_and_resume_mixed, 2, any_storage)
    assert uuid == other_uuid
    assert all(0.4 < size / SHARED_BYTES < 0.7 for size in (sizes[0], other_sizes[0]))
    if any_storage.startswith("s3:"):
        assert sizes[1] + other_sizes[1] < SHARED_BYTES / 8


def save_mixed(rank, storage):
    with start(storage) as ctx:
        return [ctx.checkpoint.save(mixed_state(rank, seed=step), step).uuid for step in (1, 2)]


def resume_mixed(rank, storage):
    state = mixed_state(rank)
    return resume(storage, state), state["own"][0].item()


def test_damage_that_one_rank_meets_makes_all_fall_back(tmp_path):
    _, newest = run_ranks(save_mixed, 2, tmp_path)[0]
    [of_rank_1] = [
        path
        for path in tensor_files(tmp_path, newest)
        if path.name not in (tmp_path / newest / "rank-0.json").read_text()
    ]
    flip_last_byte(of_rank_1)
    assert run_ranks(resume_mixed, 2, tmp_path) == [(1, 1), (1, 2)]


def test_a_changed_world_size_needs_reshard(tmp_path):
    uuid = run_ranks(save_mixed, 2, tmp_path)[0][1]
    state = mixed_state(0, seed=9)
    with start(tmp_path) as ctx:
        with pytest.raises(errors.StateMismatch, match=r"saved by 2 rank.*has 1.*reshard=\["):
            ctx.checkpoint.resume(state)
        seed_everything(3)
        assert ctx.checkpoint.resume(state, reshard=["shared"]) == 2
    after = draws()
    seed_everything(3)
    assert after == draws()
    assert bits(state) == bits(mixed_state(0, seed=9) | {"shared": mixed_state(0, seed=2)["shared"]})
    assert resume(tmp_path, state, run="warm", warm_start=uuid) == 0
    assert bits(state) == bits(mixed_state(0, seed=2))


def test_a_file_that_appears_late_is_waited_for(tmp_path, monkeypatch):
    with start(tmp_path) as ctx:
        uuid = ctx.checkpoint.save({"weights": torch.ones(2)}, 1).uuid
    [file], read_index = tensor_files(tmp_path, uuid), resuming._read_index
    reveal = threading.Timer(0.3, shutil.move, (tmp_path / "hidden", file))

    def hide_once_the_chief_has_looked(*arguments, own):
        index = read_index(*arguments, own=own)
        shutil.move(file, tmp_path / "hidden"), reveal.start()
        return index

    monkeypatch.setattr(resuming, "_read_index", hide_once_the_chief_has_looked)
    assert resume(tmp_path, {"weights": torch.zeros(2)}) == 1
    reveal.join()


def fail_on_one_rank(rank, storage):
    state, raised = {"weights": torch.ones(2)}, []

    def attempt(call):
        with pytest.raises(Exception) as caught:
            call()
        raised.append(f"{caught.type.__name__}: {caught.value}")

    store = FaultyStore(storage)
    with start(store) as ctx:
        attempt(lambda: ctx.checkpoint.save({"values": [object() if rank else 0]}, 1))
        attempt(lambda: ctx.checkpoint.save(state, 1 + rank))
        attempt(lambda: ctx.checkpoint.save(state, 2, files={"../notes": b""}))
        store.before_write = refuse if rank else None
        attempt(lambda: ctx.checkpoint.save(state, 3).wait())
        store.before_write = None
        ctx.checkpoint.save(state, 4)
        state["weights"].zero_()
        attempt(lambda: ctx.checkpoint.resume({"weights": torch.zeros(3)} if rank else state))
        assert not state["weights"].any()
    return raised


def test_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    for raised in run_ranks(fail_on_one_rank, 2, tmp_path):
        causes = [
            "Cannot save state['values'][0]",
            "[1, 2]",
            "../notes",
            "the disk is full",
            "has shape (3,)",
        ]
        assert all(cause in message for cause, message in zip(causes, raised, strict=True)), raised
    assert saved_steps(tmp_path) == [4]
    assert len(list(tmp_path.glob("*/rank-0.json"))) == 1


def save_between_all_reduces(rank, storage):
    join_group(rank, 2, storage)
    total = torch.zeros(1)
    with start(storage, keep=core.Keep(latest=2)) as ctx:
        for step in range(50):
            torch.distributed.all_reduce(total.fill_(step))
            ctx.checkpoint.save({"total": total}, step)
            ctx.preempt.should_preempt()
    return resume(storage, {"total": total.zero_()}), total.item()


@pytest.mark.slow
def test_saves_never_get_in_the_way_of_the_loops_collectives(tmp_path):
    assert run_ranks(save_between_all_reduces, 2, tmp_path) == [(49, 98)] * 2


def sharded_state(seed):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    # Uneven shards, and with one row some empty ones.
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 1))
    if torch.distributed.is_initialized():
        fully_shard(model)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def take_step(state):
    state["model"](torch.ones(2, 5)).sum().backward()
    state["optimizer"].step(), state["optimizer"].zero_grad()


def save_sharded(rank, storage):
    join_group(rank, 2, storage)
    state = sharded_state(0)
    take_step(state)
    with start(storage) as ctx:
        ctx.checkpoint.save(state, 1)
    saved, again = bits(state), sharded_state(1)
    assert resume(storage, again) == 1
    take_step(state), take_step(again)
    assert bits(again) == bits(state)
    return saved


def resume_sharded(rank, storage, size):
    if size:
        join_group(rank, size, storage)
    state = sharded_state(1)
    with start(storage) as ctx:
        with pytest.raises(errors.StateMismatch, match="reshard="):
            ctx.checkpoint.resume(state)
        assert ctx.checkpoint.resume(state, reshard=["model", "optimizer"]) == 1
    loaded = bits(state)
    take_step(state)
    return loaded


@pytest.mark.slow
def test_fsdp_state_saved_on_two_ranks_loads_on_any_number(tmp_path):
    saved = run_ranks(save_sharded, 2, tmp_path, timeout=120)[0]
    assert resume_sharded(0, tmp_path, None) == saved  # into an ordinary model
    for size in (1, 3, 4):
        assert run_ranks(resume_sharded, size, tmp_path, size, timeout=120) == [saved] * size


def test_unsharded_state_loads_into_fsdp(tmp_path):
    state = sharded_state(0)
    take_step(state)
    with start(tmp_path) as ctx:
        ctx.checkpoint.save(state, 1)
    assert run_ranks(resume_sharded, 2, tmp_path, 2, timeout=120) == [bits(state)] * 2
