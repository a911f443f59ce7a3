"""should_preempt() on several ranks beside a one-element gloo all-reduce, and how its cost grows.

python benchmarks/ranks.py latency [--ranks 2]    real processes; the two are timed in turns
python benchmarks/ranks.py scaling [--most 256]   ranks as threads, counting calls to the real TCPStore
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
from determined_lite._internal.ranks import mailbox
from determined_lite._internal.stopping.interruptions import Interruptions

TURNS, CALLS = 10, 500


def timed(call):
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def latency_rank(rank, size, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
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


def latency(size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(rank, size, port, folder) for rank in range(size)]
        with multiprocessing.get_context("fork").Pool(size) as pool:
            pool.starmap(latency_rank, arguments, chunksize=1)


class CountingStore:
    """A real TCPStore that notes each operation."""

    operations = []  # noqa: RUF012

    def __init__(self, *arguments, **options):
        self._store = torch.distributed.TCPStore(*arguments, **options)

    def __getattr__(self, name):
        def operation(*arguments):
            result = getattr(self._store, name)(*arguments)
            self.operations.append(name)
            return result

        return operation


def simulated_rank(size, calls, rank):
    ranks = core.DistributedContext(
        rank=rank, size=size, local_rank=rank, local_size=size, cross_rank=0, cross_size=1
    )
    preempt = core.PreemptContext(
        ranks._groups, core.PreemptMode.WorkersAskChief, Interruptions(), lambda: None
    )
    preempt._started = True  # start() is for the main thread
    start = time.perf_counter()
    for _ in range(calls):
        preempt.should_preempt()
    seconds = time.perf_counter() - start
    ranks.close()
    return seconds


def simulate(size, calls):
    CountingStore.operations.clear()
    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        seconds = list(threads.map(functools.partial(simulated_rank, size, calls), range(size)))
    return len(CountingStore.operations), seconds[0]


def scaling(most, calls=20):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16 * most + 256), hard))
    mailbox.TCPStore = CountingStore
    size = 2
    while size <= most:
        overhead, _ = simulate(size, 0)
        total, seconds = simulate(size, calls)
        each = (total - overhead) / calls
        print(
            f"{size:4} ranks: {each:6.0f} store operations a call, {each / size:.2f} a rank, "
            f"{seconds / calls * 1e3:.1f} ms with all ranks in one process"
        )
        size *= 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["latency", "scaling"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--most", type=int, default=256)
    options = parser.parse_args()
    os.environ["DET_LITE_JOB_SECRET"] = os.urandom(16).hex()
    if options.measure == "latency":
        latency(options.ranks)
    else:
        scaling(options.most)
