import concurrent.futures
import contextlib
import gc
import hashlib
import importlib
import os
import resource
import sys
import threading

import pytest
import torch

from determined_lite.core._distributed import DistributedContext, detect
from determined_lite.errors import HparamsChanged, RankFailed
from tests.support.ranks import rank_outcomes, run_ranks


def every_collective(rank):
    with contextlib.closing(detect()) as ranks:
        return {
            "place": (ranks.get_rank(), ranks.get_size(), ranks.get_local_rank(), ranks.get_num_agents()),
            "gather": ranks.gather(rank),
            "allgather": [each.item() for each in ranks.allgather(torch.tensor(rank))],
            "broadcast": ranks.broadcast({"from": rank}),
            "gather_local": ranks.gather_local(rank),
            "allgather_local": ranks.allgather_local(rank),
            "broadcast_local": ranks.broadcast_local(rank),
            "maximum": ranks._groups.world.maximum("highest", 255 + rank),
        }


@pytest.mark.parametrize(("size", "machines"), [(1, 1), (2, 1), (3, 1), (2, 2), (4, 2), (6, 2)])
def test_every_collective_gives_its_result_and_prints_nothing(size, machines):
    local_size = size // machines
    for rank, outcome in enumerate(rank_outcomes(every_collective, size, machines=machines)):
        first = rank - rank % local_size
        neighbours = list(range(first, first + local_size))
        assert (outcome.exit_code, outcome.output) == (0, "")
        assert outcome.result == {
            "place": (rank, size, rank % local_size, machines),
            "gather": None if rank else list(range(size)),
            "allgather": list(range(size)),
            "broadcast": {"from": 0},
            "gather_local": neighbours if rank == first else None,
            "allgather_local": neighbours,
            "broadcast_local": first,
            "maximum": 254 + size,
        }


def reversed_local_ranks(rank):
    ranks = DistributedContext(
        rank=rank, size=3, local_rank=2 - rank, local_size=3, cross_rank=0, cross_size=1
    )
    with contextlib.closing(ranks):
        return ranks.allgather_local(rank)


def test_local_order_follows_local_rank():
    assert run_ranks(reversed_local_ranks, 3) == [[2, 1, 0]] * 3


def payload(rank):
    return hashlib.sha256(bytes([rank])).digest() * 300_000 + b"end"  # more than a socket buffer


def large_payloads(rank, size):
    with contextlib.closing(detect()) as ranks:
        everyones = [payload(each) for each in range(size)]
        assert ranks.gather(payload(rank)) == (None if rank else everyones)
        assert ranks.allgather(payload(rank)) == everyones
        for length in range(2**17 - 24, 2**17):  # One of these pickles to exactly one frame.
            assert ranks.broadcast(bytes(length)) == bytes(length)
        # The chief closes at once, while the others are still reading.
        return ranks.broadcast(payload(rank)) == everyones[0]


@pytest.mark.parametrize("size", [2, 3])
def test_large_payloads_arrive(size):
    assert run_ranks(large_payloads, size, size) == [True] * size


def without_torch(rank, storage):
    for name in [name for name in sys.modules if name.startswith(("torch", "determined_lite"))]:
        del sys.modules[name]
    sys.modules["torch"] = None
    core = importlib.import_module("determined_lite.core")
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        with ctx.checkpoint.store_path({"steps_completed": 1}, shard=True) as (folder, uuid):
            (folder / f"shard-{rank}").touch()
        with ctx.checkpoint.restore_path(uuid) as folder:
            shards = len(list(folder.glob("shard-*")))
        return shards, ctx.preempt.should_preempt(), ctx.distributed.allgather(rank)


def test_several_ranks_need_no_torch(tmp_path):
    assert run_ranks(without_torch, 4, tmp_path, machines=2) == [(4, False, [0, 1, 2, 3])] * 4


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def many_collectives(rank, count):
    with contextlib.closing(detect()) as ranks:
        for step in range(2000 + count):
            if step == 2000:
                before = resident_bytes()
            if step % 10:
                assert ranks._groups.world.maximum("highest", step + rank) == step + 1
            else:
                assert ranks.allgather(step) == [step, step]
        return resident_bytes() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads memory use from /proc")
def test_memory_stays_flat_over_many_collectives():
    count = 25_000  # Any leak keeps at least a pointer, of 8 bytes, for each.
    assert max(run_ranks(many_collectives, 2, count, timeout=280)) < 4 * count


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail_with(error):
    raise error


def searcher(rank):
    ranks = detect()
    world = ranks._groups.world
    assert world.run_on_chief("choose", lambda: f"chosen by {rank}") == "chosen by 0"
    with pytest.raises(RankFailed if rank else NeedsTwoArguments, match="this and that"):
        world.run_on_chief("choose", lambda: fail_with(NeedsTwoArguments("this", "that")))
    with pytest.raises(TypeError, match="pickle"):
        world.run_on_chief("choose", threading.Lock)
    with pytest.raises(TypeError, match="pickle"):
        ranks.allgather(threading.Lock())
    try:
        world.run_on_chief("choose", lambda: fail_with(HparamsChanged("lr differs")))
    except HparamsChanged as error:
        ranks._groups.abort(error)
        return str(error)
    finally:
        ranks.close()


@pytest.mark.parametrize("size", [2, 4])
def test_the_chiefs_error_reaches_everyone_even_though_it_then_aborts(size):
    assert run_ranks(searcher, size) == ["lr differs"] * size


def two_threads_beside_gloo(rank):
    torch.distributed.init_process_group("gloo")
    with contextlib.closing(detect()) as ranks:
        saves = []
        background = ranks._groups.background
        thread = threading.Thread(
            target=lambda: saves.extend(background.allgather("save", (step, rank)) for step in range(200))
        )
        thread.start()
        for step in range(200):
            total = torch.ones(1)
            torch.distributed.all_reduce(total)
            assert (total.item(), ranks.broadcast(step)) == (3, step)
        thread.join()
    torch.distributed.destroy_process_group()
    return saves == [[(step, 0), (step, 1), (step, 2)] for step in range(200)]


def test_background_collectives_mix_with_neither_ours_nor_the_users():
    assert run_ranks(two_threads_beside_gloo, 3) == [True] * 3


def resources():
    return len(os.listdir("/dev/fd")), threading.active_count()


def many_sessions(rank):
    before = resources()
    for session in range(10):
        with contextlib.closing(detect()) as ranks:
            assert ranks.allgather(session) == [session] * 4
    assert resources() == before
    with contextlib.closing(detect()) as first, contextlib.closing(detect()) as second:
        assert (second.broadcast("second"), first.broadcast("first")) == ("second", "first")
    ranks.close()
    with pytest.raises(RuntimeError, match=r"allgather\(\) cannot be called after .* closed"):
        ranks.allgather(None)


@pytest.mark.parametrize("machines", [1, 2])
def test_sessions_never_mix_and_leave_nothing_behind(machines):
    outcomes = rank_outcomes(many_sessions, 4, machines=machines)
    assert [(outcome.exit_code, outcome.output) for outcome in outcomes] == [(0, "")] * 4


def never_closed(rank):
    return detect().broadcast(payload(rank)) == payload(0)


def test_a_context_that_is_never_closed_ends_quietly():
    assert [(outcome.result, outcome.output) for outcome in rank_outcomes(never_closed, 3)] == [
        (True, "")
    ] * 3


def stop_notice(rank):
    with contextlib.closing(detect()) as ranks:
        received = []
        arrived = threading.Event()
        if rank == 2:
            ranks._groups.announce_stop(7)
        ranks.allgather(None)
        ranks._groups.on_stop(lambda reason: (received.append(reason), arrived.set()))
        assert arrived.wait(30)
        ranks.allgather(None)
        return received


def test_a_stop_notice_reaches_every_rank_even_one_that_listens_late():
    assert run_ranks(stop_notice, 3) == [[7]] * 3


def a_hundred_threads(_):
    def as_rank(rank):
        place = {"local_rank": rank % 10, "local_size": 10, "cross_rank": rank // 10, "cross_size": 10}
        with contextlib.closing(DistributedContext(rank=rank, size=100, **place)) as ranks:
            return sum(ranks.allgather(rank)), ranks.broadcast_local(rank)

    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with concurrent.futures.ThreadPoolExecutor(100) as threads:
        return list(threads.map(as_rank, range(100)))


def test_a_hundred_ranks_on_ten_machines():
    assert run_ranks(a_hundred_threads, 1) == [[(4950, rank // 10 * 10) for rank in range(100)]]
