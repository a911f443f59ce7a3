"""should_preempt() on several ranks beside a one-element gloo all-reduce, and how its cost grows.

python -m benchmarks.ranks latency [--ranks 2]    real processes; the two are timed in turns
python -m benchmarks.ranks payloads [--ranks 2]   the same for a broadcast and a gather of 100 MiB
python -m benchmarks.ranks scaling [--most 1024]  ranks as threads of one process
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed

from determined_lite import core
from determined_lite._internal.stopping.interruptions import Interruptions

TURNS, CALLS = 10, 500


def timed(call):
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def join_gloo(rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")


def latency_rank(rank, size, port, folder):
    join_gloo(rank, size, port)
    with core.init(checkpoint_storage=folder) as context:
        calls = {
            "gloo all_reduce": functools.partial(torch.distributed.all_reduce, torch.zeros(1)),
            "should_preempt()": context.preempt.should_preempt,
        }
        times = {name: [] for name in calls}
        for turn in range(TURNS + 1):
            for name, call in calls.items():
                measured = timed(call)
                times[name] += measured if turn else []  # The first turn warms up.
    torch.distributed.destroy_process_group()
    if rank == 0:
        for summary in (statistics.median, statistics.mean):
            gloo, ours = (summary(each) * 1e6 for each in times.values())
            print(
                f"{size} ranks, {summary.__name__:6}: gloo all_reduce {gloo:.0f} us, "
                f"should_preempt() {ours:.0f} us, ratio {ours / gloo:.2f}"
            )


def payloads_rank(rank, size, port, folder):
    join_gloo(rank, size, port)
    payload = os.urandom(2**20) * 100
    with core.init(checkpoint_storage=folder) as context:
        ranks = context.distributed
        calls = {
            "gloo broadcast_object_list": lambda: torch.distributed.broadcast_object_list([payload]),
            "broadcast()": lambda: ranks.broadcast(payload),
            "gloo gather_object": lambda: torch.distributed.gather_object(
                payload, None if rank else [0] * size
            ),
            "gather()": lambda: ranks.gather(payload),
        }
        times = {name: [] for name in calls}
        for _ in range(3):
            for name, call in calls.items():
                ranks.allgather(None)
                wall, cpu = time.perf_counter(), time.process_time()
                call()
                ranks.allgather(None)
                cpu = sum(ranks.allgather(time.process_time() - cpu))
                times[name].append((time.perf_counter() - wall, cpu))
    torch.distributed.destroy_process_group()
    if rank == 0:
        for name, pairs in times.items():
            wall, cpu = map(statistics.median, zip(*pairs, strict=True))
            print(f"{size} ranks, 100 MiB, {name}: {wall:.2f} s, {cpu:.2f} s of CPU on all ranks")


def in_processes(function, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(rank, size, port, folder) for rank in range(size)]
        with multiprocessing.get_context("fork").Pool(size) as pool:
            pool.starmap(function, arguments, chunksize=1)


def simulated_rank(size, calls, rank):
    ranks = core.DistributedContext(
        rank=rank, size=size, local_rank=rank, local_size=size, cross_rank=0, cross_size=1
    )
    preempt = core.PreemptContext(
        ranks._groups, core.PreemptMode.WorkersAskChief, Interruptions(), lambda: None
    )
    preempt._started = True  # start() is for the main thread
    preempt.should_preempt()
    start = time.perf_counter()
    for _ in range(calls):
        preempt.should_preempt()
    seconds = time.perf_counter() - start
    ranks.close()
    return seconds


def scaling(most, calls=20):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16 * most + 256), hard))
    size = 2
    while size <= most:
        start = time.process_time()
        with concurrent.futures.ThreadPoolExecutor(size) as threads:
            each, *_ = threads.map(functools.partial(simulated_rank, size, calls), range(size))
        print(
            f"{size:4} ranks: {each / calls * 1e3:.1f} ms a call, {each / calls / size * 1e6:.0f} us a rank; "
            f"{(time.process_time() - start) / size * 1e3:.1f} ms of CPU a rank to join, call and leave"
        )
        size *= 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["latency", "payloads", "scaling"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--most", type=int, default=1024)
    options = parser.parse_args()
    os.environ["DET_LITE_JOB_SECRET"] = os.urandom(16).hex()
    if options.measure == "scaling":
        scaling(options.most)
    else:
        in_processes(latency_rank if options.measure == "latency" else payloads_rank, options.ranks)
