"""Tests the background part of `save()`."""

import contextlib
import os
import resource
import signal
import sys
import threading
import time

import psutil
import pytest
import safetensors.torch
import torch

from determined_lite import core, errors, open_run
from determined_lite._internal.state import direct
from determined_lite._internal.storage.locate import open_store
from tests.state.support import (
    FaultyStore,
    bits,
    counting_store,
    refuse,
    resume,
    save,
    saved_steps,
    start,
    trained,
)
from tests.support.processes import wait_until
from tests.support.ranks import Ranks, rank_outcomes, run_ranks


def test_the_loop_goes_on_and_cannot_change_the_checkpoint(tmp_path):
    gate = threading.Event()
    state = {"weights": torch.ones(1000), "progress": {"seen": [1]}}
    metadata = {"note": ["kept"]}
    threads = set(threading.enumerate())
    with start(FaultyStore(tmp_path, lambda _: gate.wait(60))) as ctx:
        handle = ctx.checkpoint.save(state, 5, metadata)
        state["weights"].zero_(), state["progress"]["seen"].append(2), metadata["note"].clear()
        assert saved_steps(tmp_path) == []
        gate.set()
        handle.wait()
        assert ctx.checkpoint.get_metadata(handle.uuid) == {"note": ["kept"], "steps_completed": 5}
    assert set(threading.enumerate()) <= threads
    assert resume(tmp_path, state) == 5
    assert bits(state) == bits({"weights": torch.ones(1000), "progress": {"seen": [1]}})


def test_every_save_of_a_changing_state_is_its_own(tmp_path):
    shapes = [(4,), (4,), (2, 2), (900,), (1,)]
    with start(tmp_path) as ctx:
        handles = [
            ctx.checkpoint.save({"t": torch.full(shape, step)}, step) for step, shape in enumerate(shapes)
        ]
    for step, handle in enumerate(handles):
        tensor = torch.full(shapes[step], -1)
        resume(tmp_path, {"t": tensor}, run=f"reader {step}", warm_start=handle.uuid)
        assert tensor.eq(step).all()


def test_a_module_is_stored_alike_with_and_without_a_hook(tmp_path):
    def hook(module, state, *_):
        assert not any(tensor.requires_grad for tensor in state.values())

    body = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    state = {"model": body, "head": body[2], "turned": body[0].weight.mT}
    plain = save(tmp_path, state, run="plain")
    body[2].register_state_dict_post_hook(hook)
    hooked = save(tmp_path, state, run="hooked")
    assert (tmp_path / plain / "rank-0.json").read_text() == (tmp_path / hooked / "rank-0.json").read_text()


@pytest.mark.parametrize("block", [4096, 2])
def test_large_files_of_odd_sizes_are_written_whole(tmp_path, monkeypatch, block):
    # With blocks of 2 bytes a disk refuses the direct writes, as some filesystems refuse all.
    monkeypatch.setattr(direct, "BLOCK", block)
    kinds = [torch.int64, torch.float32, torch.bfloat16, torch.uint8]
    sizes = [3, (1 << 20) + 1, 0, 5, (1 << 18) + 7]
    state = {
        name: [(torch.rand(size) * 99).to(kind) for size in sizes for kind in kinds] for name in ("a", "b")
    }
    uuid, loaded = save(tmp_path, state), {"a": [], "b": []}
    resume(tmp_path, loaded)
    assert bits(loaded) == bits(state)
    stock = {}
    for path in (tmp_path / uuid).glob("b-*"):
        stock |= safetensors.torch.load_file(path)
    assert bits([stock[str(index)] for index in range(len(stock))]) == bits(state["b"])


def save_past_a_size_limit(rank, storage):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with start(storage) as ctx:
        ctx.checkpoint.save({"weights": torch.ones(2)}, 1)
        ctx.checkpoint.save({"weights": torch.ones(1 << 20)}, 2)


def test_a_write_that_the_system_cuts_short_fails_the_script(tmp_path):
    [outcome] = rank_outcomes(save_past_a_size_limit, 1, tmp_path)
    assert outcome.exit_code == 1 and isinstance(outcome.error, errors.StorageError)
    assert saved_steps(tmp_path) == [1] and len(list(tmp_path.glob("*/*.safetensors"))) == 1


def save_many_slowly(rank, storage):
    size = 32 << 20
    state = {"weights": torch.ones(size, dtype=torch.uint8)}
    with start(FaultyStore(storage, lambda _: time.sleep(0.01)), keep=core.Keep(latest=1)) as ctx:
        ctx.checkpoint.save({"weights": torch.ones(1)}, 0).wait()
        before, peak = psutil.Process().memory_info().rss, 0
        for step in range(20):
            ctx.checkpoint.save(state, step)
            peak = max(peak, psutil.Process().memory_info().rss)
    return (peak - before) / size, (psutil.Process().memory_info().rss - before) / size


def test_extra_memory_is_one_copy_and_is_freed(tmp_path):
    [(at_peak, afterwards)] = run_ranks(save_many_slowly, 1, tmp_path)
    assert 0.9 < at_peak < 1.5 and afterwards < 0.5
    assert saved_steps(tmp_path) == [19]


@pytest.mark.parametrize("where", ["handle", "wait", "save", "report", "exit"])
def test_a_background_failure_is_raised_once_and_harms_nothing(tmp_path, where):
    state, store = {"weights": torch.ones(2)}, FaultyStore(tmp_path)
    ctx = start(store)
    ctx.start()
    ctx.checkpoint.save(state, 1).wait()
    store.before_write = refuse
    handle = ctx.checkpoint.save(state, 2)
    call = {
        "handle": handle.wait,
        "wait": ctx.checkpoint.wait,
        "save": lambda: ctx.checkpoint.save(state, 3),
        "report": lambda: wait_until(lambda: ctx.train.report_training_metrics(2, {"loss": 1})),
        "exit": ctx.close,
    }[where]
    with pytest.raises(errors.StorageError, match="the disk is full"):
        call()
    store.before_write = None
    if where != "exit":
        ctx.checkpoint.save(state, 4)
        ctx.close()
    assert saved_steps(tmp_path) == ([1] if where == "exit" else [1, 4])
    assert not (tmp_path / handle.uuid).exists()
    with pytest.raises(errors.StorageError):
        handle.wait()


def save_and_leave(rank, storage, how):
    with start(FaultyStore(storage, lambda _: time.sleep(0.2 * (rank == 0)))) as ctx:
        ctx.checkpoint.save({"weights": torch.full((2,), rank)}, 7)
        if rank == ctx.distributed.size - 1:
            sys.exit() if how == "exit" else 1 / 0


@pytest.mark.parametrize(("size", "how"), [(1, "exit"), (1, "raise"), (2, "exit"), (2, "raise")])
def test_a_save_in_progress_commits_however_the_script_leaves(tmp_path, size, how):
    outcomes = rank_outcomes(save_and_leave, size, tmp_path, how)
    assert outcomes[-1].exit_code == (0 if how == "exit" else 1), outcomes[-1].output
    assert saved_steps(tmp_path) == [7]


@pytest.mark.parametrize("trouble", ["no thread", "signal before", "signal after"])
def test_a_save_commits_even_if_starting_its_thread_goes_wrong(tmp_path, monkeypatch, trouble):
    start_thread, threads = threading.Thread.start, set(threading.enumerate())

    def start_badly(thread):
        if thread.name != "det-lite: save" or trouble == "signal after":
            start_thread(thread)
        if thread.name == "det-lite: save":
            raise RuntimeError("can't start new thread") if trouble == "no thread" else KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_badly)
    store = FaultyStore(tmp_path, lambda _: time.sleep(0.05))
    with contextlib.suppress(KeyboardInterrupt), start(store) as ctx:
        ctx.checkpoint.save({"weights": torch.ones(2)}, 7)
    assert saved_steps(tmp_path) == [7] and set(threading.enumerate()) <= threads


def stall_in_the_second_save(rank, storage):
    def stall(key):
        if key.endswith("/state.json"):
            print("tensors are stored")
            time.sleep(600)

    store = FaultyStore(storage)
    with start(store) as ctx:
        ctx.checkpoint.save({"weights": torch.ones(2)}, 100).wait()
        store.before_write = stall
        ctx.checkpoint.save({"weights": torch.zeros(2)}, 200)


def test_a_kill_during_a_save_leaves_the_one_before(tmp_path):
    with Ranks(stall_in_the_second_save, 1, tmp_path) as job:
        job.wait_for("tensors are stored")
        job.send(0, signal.SIGKILL)
        job.wait()
    state = {"weights": torch.empty(2)}
    assert resume(tmp_path, state) == 100
    assert state["weights"].tolist() == [1, 1] and saved_steps(tmp_path) == [100]


def fork_during_a_save(rank, storage):
    gate = threading.Event()
    with start(FaultyStore(storage, lambda _: gate.wait(60))) as ctx:
        handle = ctx.checkpoint.save({"weights": torch.ones(2)}, 1)
        if (child := os.fork()) == 0:
            for call in (handle.wait, lambda: ctx.checkpoint.save({}, 2)):
                with pytest.raises(RuntimeError, match="forked"):
                    call()
            ctx.close()
            os._exit(42)
        status = os.waitpid(child, 0)[1]
        gate.set()
    return os.waitstatus_to_exitcode(status)


def test_a_forked_child_neither_saves_nor_waits(tmp_path):
    assert run_ranks(fork_during_a_save, 1, tmp_path) == [42]
    state = {"weights": torch.zeros(2)}
    assert resume(tmp_path, state) == 1 and state["weights"].tolist() == [1, 1]


def test_bad_arguments_are_refused_at_the_call(tmp_path):
    with start(tmp_path) as ctx:
        for arguments, message in [
            ((1.5,), "must be an integer"),
            ((True,), "must be an integer"),
            ((-1,), "must not be negative"),
            ((1, {"steps_completed": 2}), "metadata says 2"),
            ((1, ["note"]), "must be a mapping"),
            ((1, {"note": object()}), "metadata"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                ctx.checkpoint.save({}, *arguments)
        for files, message in [
            (["notes"], "must map paths"),
            ({tmp_path: b""}, "as strings"),
            ({"notes": "text"}, "must be bytes"),
            ({"notes/": b"lost"}, "names a folder"),
            ({"notes": b"", "notes/more": b""}, "names a folder"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                ctx.checkpoint.save({}, 1, files=files)
    with pytest.raises(RuntimeError, match="block"):
        ctx.checkpoint.save({}, 1)
    assert saved_steps(tmp_path) == []


def fine_tuning():
    """20 layers, of which one in the middle trains."""
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(20))).requires_grad_(False)
    model[7].requires_grad_(True)
    return {"model": model, "optimizer": trained(model[7], torch.optim.SGD)}


def test_frozen_weights_are_uploaded_once_and_each_checkpoint_stays_whole(bucket_storage):
    store, uploaded = counting_store(bucket_storage)
    state, sizes = fine_tuning(), []
    for steps in ([1, 2], [3]):
        with start(store, keep=core.Keep(latest=1)) as ctx:
            ctx.checkpoint.resume(state)
            for step in steps:
                state["model"][7].weight.data += 1
                ctx.checkpoint.save(state, step).wait()
                sizes.append(uploaded())
    assert sizes[0] > 20 * 128 * 128 * 4 and max(sizes[1:]) < sizes[0] / 10
    assert saved_steps(bucket_storage) == [3]
    loaded = fine_tuning()
    assert resume(bucket_storage, loaded) == 3 and bits(loaded) == bits(state)


@pytest.mark.slow
def test_unchanged_tensors_are_found_without_any_hint(moto_storage):
    store, uploaded = counting_store(moto_storage)
    tensors = [torch.randn(1 << 14) for _ in range(40)]
    with start(store) as ctx:
        ctx.checkpoint.save({"tensors": tensors}, 1).wait()
        whole = uploaded()
        tensors[3].neg_(), tensors[30].neg_()
        ctx.checkpoint.save({"tensors": tensors}, 2).wait()
    assert uploaded() < whole / 10
    loaded = []
    assert resume(moto_storage, {"tensors": loaded}) == 2 and bits(loaded) == bits(tensors)


def test_files_that_can_no_longer_be_copied_are_uploaded(moto_storage):
    state, store = fine_tuning(), open_store(moto_storage)
    with start(moto_storage) as ctx:
        first = ctx.checkpoint.save(state, 1)
        first.wait()
        lost, cut, *_ = (item.key for item in store.list(first.uuid) if item.key.endswith(".safetensors"))
        store.delete(lost), store.put(cut, b"cut short")
        ctx.checkpoint.save(state, 2)
    loaded = fine_tuning()
    assert resume(moto_storage, loaded) == 2 and bits(loaded) == bits(state)
    assert len(open_run("run", moto_storage).checkpoints()) == 2


@pytest.mark.parametrize("since", ["save", "copy", "resume", "resume without the entry"])
def test_damage_of_the_same_size_is_not_passed_on(bucket_storage, since):
    store, uploaded = counting_store(bucket_storage)
    state = {"frozen": [torch.randn(1 << 14) for _ in range(4)]}

    def damage(uuid):
        key = min(item.key for item in store.list(uuid) if item.key.endswith(".safetensors"))
        store.put(key, store.get(key)[:-4] + b"oops")

    if since.startswith("resume"):
        uuid = save(bucket_storage, state)
    with start(store, keep=core.Keep(latest=1)) as ctx:
        if since == "resume without the entry":
            damage(uuid)
            ctx.checkpoint.resume({"frozen": None})
        else:
            ctx.checkpoint.resume(state)
            for _ in range({"save": 1, "copy": 2, "resume": 0}[since]):
                uuid = ctx.checkpoint.save(state, 1).uuid
            ctx.checkpoint.wait()
            damage(uuid)
        uploaded()  # Only the last save counts.
        ctx.checkpoint.save(state, 2)
    assert uploaded() >> 16 == (4 if since == "resume without the entry" else 1)
    assert saved_steps(bucket_storage) == [2]
    loaded = {"frozen": []}
    assert resume(bucket_storage, loaded) == 2 and bits(loaded) == bits(state)
