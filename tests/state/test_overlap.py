"""Tests `save(overlap=True)`. The save thread is held back, so that the writes come before its copy."""

import contextlib
import ctypes
import os
import signal
import threading

import numpy
import pytest
import torch
from torch import nn

from determined_lite import errors
from determined_lite._internal.state import shards
from determined_lite._internal.state.overlap import Overlap
from tests.state.support import bits, resume, save, saved_steps, start, trained
from tests.state.test_ranks import join_group
from tests.support.processes import wait_until
from tests.support.ranks import rank_outcomes, run_ranks

WIDTH = 256  # A square weight of this width is just large enough to be copied later.


@contextlib.contextmanager
def copy_held_back():
    gate, finish = threading.Event(), Overlap.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Overlap, "finish", lambda self: (gate.wait(60), finish(self)))
        try:
            yield
        finally:
            gate.set()


def training(kind=torch.optim.Adam, **options):
    model = nn.Sequential(
        nn.Embedding(WIDTH, WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.BatchNorm1d(WIDTH),
        nn.Linear(WIDTH, WIDTH).requires_grad_(False),
        nn.Linear(WIDTH, WIDTH),
    )
    model[4].weight = model[0].weight
    model.register_buffer("seen", torch.zeros(WIDTH, WIDTH))
    return {"model": model, "optimizer": trained(model, kind, **options)}


def backward(state):
    state["model"](torch.arange(8)).square().mean().backward()


def step(state):
    backward(state)
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def tensors(state):
    moments = state["optimizer"].state.values()
    return [*state["model"].state_dict().values(), *(each for own in moments for each in own.values())]


def addresses(state):
    return [each.data_ptr() for each in tensors(state)]


def waiting(state):
    """The keys of the model's tensors that a save has left for later."""
    return [key for key, each in state["model"].state_dict().items() if torch._C._is_cow_tensor(each)]


def expected(state):
    """`bits` of clones, because a NumPy view of a tensor would make every later save copy it at once."""
    return bits([each.clone() for each in tensors(state)])


def stored(storage):
    loaded = training()
    loaded["optimizer"].state.clear()
    resume(storage, loaded)
    return expected(loaded)


def overwrite(address):
    ctypes.memset(address, 1, WIDTH * WIDTH * 4)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_step_waits_for_the_copy_of_what_it_changes(tmp_path, options):
    save(tmp_path, training(**options))
    state = training(**options)
    with start(tmp_path) as ctx:
        ctx.checkpoint.resume(state)
        step(state)
        saved, places = expected(state), addresses(state)
        with copy_held_back():
            ctx.checkpoint.save(state, 2, overlap=True)
            backward(state)
            assert waiting(state) == ["0.weight", "1.weight", "3.weight", "4.weight"]
            assert sum(map(torch._C._is_cow_tensor, tensors(state))) == 4 + 4  # with Adam's moments
            step(state)
            assert waiting(state) == ["3.weight"]
    assert waiting(state) == [] and addresses(state) == places
    assert stored(tmp_path) == saved != expected(state)


def scaled_step(state):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(state["model"](torch.arange(8)).square().mean()).backward()
    scaler.step(state["optimizer"])


def renormalise(state):
    state["model"][0].max_norm = 0.1
    backward(state)


def step_of_another_optimizer(state):
    trained(state["model"][1], fused=True)


def replace_data(state):
    state["model"].double().float()
    state["model"][1].weight.data = torch.zeros(WIDTH, WIDTH)


WRITES = {
    "data": lambda state: [each.data.mul_(2) for each in state["model"].parameters()],
    "moving average": lambda state: torch._foreach_mul_([state["model"][3].weight], 0.5),
    "new NumPy view": lambda state: state["model"][1].weight.detach().numpy().fill(3),
    "new address": lambda state: overwrite(state["model"][1].weight.data_ptr()),
    "load_state_dict": lambda state: state["model"].load_state_dict(training()["model"].state_dict()),
    "buffers and moments": lambda state: [each.add_(1) for each in tensors(state)],
    "max_norm": renormalise,
    "GradScaler": scaled_step,
    "optimizer outside the state": step_of_another_optimizer,
    "replaced data": replace_data,
}


@pytest.mark.parametrize("write", WRITES)
def test_no_write_that_torch_knows_of_reaches_the_checkpoint(tmp_path, write):
    state = training()
    saved = expected(state)
    with start(tmp_path) as ctx, copy_held_back():
        ctx.checkpoint.save(state, 1, overlap=True)
        assert len(waiting(state)) == 4
        WRITES[write](state)
    assert stored(tmp_path) == saved != expected(state)


def numpy_owned(weight):
    array = weight.numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


VIEWS = {
    "NumPy": lambda weight: weight.numpy(),
    "DLPack": torch.from_dlpack,
    "DLPack of a view": lambda weight: torch.from_dlpack(weight[3:]),
    "NumPy's own memory": numpy_owned,
    "shared memory": lambda weight: numpy.ctypeslib.as_array(
        (ctypes.c_float * WIDTH).from_address(weight.share_memory_().data_ptr())
    ),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_that_others_can_write_to_is_copied_at_once(tmp_path, view):
    state = training()
    array, saved = VIEWS[view](state["model"][3].weight), expected(state)
    with start(tmp_path) as ctx, copy_held_back():
        ctx.checkpoint.save(state, 1, overlap=True)
        assert waiting(state) == ["0.weight", "1.weight", "4.weight"]
        array.reshape(-1)[5] += 1
    assert stored(tmp_path) == saved != expected(state)


@pytest.mark.parametrize("call", ["should_preempt", "wait", "the handle's wait"])
def test_without_an_optimizer_a_later_call_makes_the_tensors_ordinary(tmp_path, call):
    state = {"model": training()["model"]}
    with start(tmp_path) as ctx:
        handle = ctx.checkpoint.save(state, 1, overlap=True)
        if call == "should_preempt":
            wait_until(lambda: not ctx.preempt.should_preempt() and waiting(state) == [])
        else:
            (ctx.checkpoint if call == "wait" else handle).wait()
        assert waiting(state) == []
        # torch fails at this under copy-on-write.
        state["model"][3].weight.resize_(2 * WIDTH, WIDTH).fill_(1)


def test_accumulated_gradients_are_those_of_the_save(tmp_path):
    state, loaded = training(), training()
    with start(tmp_path) as ctx, copy_held_back():
        backward(state)
        saved = state["model"][1].weight.grad.clone()
        ctx.checkpoint.save(state, 1, overlap=True)
        backward(state)
    resume(tmp_path, loaded)
    assert loaded["model"][1].weight.grad.equal(saved)


def write_to_a_kept_address(rank, storage):
    state = {"model": nn.Linear(WIDTH, WIDTH)}
    address = state["model"].weight.data_ptr()
    with start(storage) as ctx:
        ctx.checkpoint.save(state, 1, overlap=True).wait()
        with copy_held_back():
            ctx.checkpoint.save(state, 2, overlap=True)
            if rank == 1:
                overwrite(address)
            ctx.distributed.allgather(None)
        with pytest.raises(errors.StateMismatch, match=r"weight of model was changed .* not committed"):
            ctx.checkpoint.wait()
        ctx.checkpoint.save(state, 3, overlap=True)


@pytest.mark.slow
def test_a_write_past_torch_on_one_rank_fails_that_save_on_all(tmp_path):
    run_ranks(write_to_a_kept_address, 2, tmp_path)
    assert saved_steps(tmp_path) == [1, 3] and len(list(tmp_path.glob("*/state.json"))) == 2


@pytest.mark.parametrize("then", ["resume", "save", "raise"])
def test_what_follows_a_save_waits_for_its_copy(tmp_path, then):
    state = training()
    saved = expected(state)
    with contextlib.suppress(ZeroDivisionError), start(tmp_path) as ctx:
        with copy_held_back():
            first = ctx.checkpoint.save(state, 1, overlap=True)
            WRITES["data"](state)
        if then == "resume":
            assert ctx.checkpoint.resume(state) == 1 and expected(state) == saved
        elif then == "save":
            second = ctx.checkpoint.save(state, 2, overlap=True)
            ctx.checkpoint.delete(second.uuid)
        else:
            raise ZeroDivisionError
    first.wait()
    assert waiting(state) == [] and stored(tmp_path) == saved


def fork_and_stop(rank, storage):
    state = training()
    with start(storage) as ctx:
        assert not ctx.preempt.should_preempt()
        with copy_held_back():
            ctx.checkpoint.save(state, 1, overlap=True)
            with ctx.checkpoint._saver.loop.overlap._trained._lock:  # as if the save thread were copying
                if (child := os.fork()) == 0:
                    signal.alarm(60)
                    state["optimizer"].step()
                    os._exit(42)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
        ctx.checkpoint.wait()
        signal.raise_signal(signal.SIGTERM)
        assert ctx.preempt.should_preempt()
        with copy_held_back():
            ctx.checkpoint.save(state, 2, overlap=True)
            return waiting(state)


def test_a_forked_child_does_not_wait_and_a_stop_copies_at_once(tmp_path):
    [outcome] = rank_outcomes(fork_and_stop, 1, tmp_path)
    assert outcome.result == [] and saved_steps(tmp_path) == [1, 2], outcome.output


def train_sharded(rank, storage):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(how):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, 2 * WIDTH))
        if how == "FSDP":
            return {"model": fully_shard(model), "optimizer": torch.optim.Adam(model.parameters())}
        model = nn.parallel.DistributedDataParallel(model)
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)}

    def take_step(state):
        state["model"](torch.full((2, 2 * WIDTH), rank + 1.0)).square().mean().backward()
        state["optimizer"].step(), state["optimizer"].zero_grad()

    join_group(rank, 2, storage)
    for how in ("FSDP", "ZeRO"):
        state, again = build(how), build(how)
        take_step(state)
        with start(storage, how) as ctx, copy_held_back():
            ctx.checkpoint.save(state, 1, overlap=True)
            moment = next(iter(getattr(state["optimizer"], "optim", state["optimizer"]).state.values()))
            assert torch._C._is_cow_tensor(shards.local(moment["exp_avg"]))
            take_step(state)
        resume(storage, again, run=how)
        take_step(again)
        assert bits(again["model"]) == bits(state["model"])


@pytest.mark.slow
def test_sharded_training_continues_exactly(tmp_path):
    run_ranks(train_sharded, 2, tmp_path, timeout=120)
