"""How long it takes to read a million rows of metrics, beside TensorBoard's readers on the same values.

python -m benchmarks.reading [--store minio] [--shape narrow wide restarts] [--rounds 3]

A bucket is MinIO behind a round trip of 20 ms. Each figure comes from a new process.
"""

import argparse
import contextlib
import json
import os
import pathlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from determined_lite import core
from determined_lite._internal.record import history
from determined_lite._internal.storage.locate import open_store
from tests.support import servers, stores
from tests.support.offline import OFFLINE_ENVIRONMENT


class Shape(NamedTuple):
    metrics: int  # in a row
    attempts: int
    chunk_bytes: int


SHAPES = {
    "narrow": Shape(1, 1, history._CHUNK_BYTES),
    "wide": Shape(10, 1, history._CHUNK_BYTES),
    # A flush rewrites the last chunk, so only restarts and failed writes leave small ones. Here all are.
    "restarts": Shape(1, 100, 1),
}
REDONE_STEPS = 50
TAG = "Determined/loss"

# Each reader is timed from its first request to its last column. Only the imports come before.
TIMED = """
import sys, time, numpy, pandas
storage, run, events = sys.argv[1:]
{}
began = time.perf_counter()
{}
print(time.perf_counter() - began, len(frame))
"""
READERS = {
    "metric_columns()": (
        "from determined_lite import open_run",
        "frame = pandas.DataFrame(open_run(run, storage).metric_columns('training', ['loss']))",
    ),
    "metrics()": (
        "from determined_lite import open_run",
        "frame = pandas.DataFrame(open_run(run, storage).metrics('training'), "
        "columns=['steps_completed', 'loss'])",
    ),
}
PEERS = {
    "TensorBoard's EventAccumulator": (
        "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator",
        f"points = EventAccumulator(events, {{'scalars': 0}}).Reload().Scalars({TAG!r})\n"
        "frame = pandas.DataFrame([(it.step, it.wall_time, it.value) for it in points])",
    ),
}
COMMANDS = [
    ["metrics", "--last", "5"],
    ["show"],
    ["media"],
    ["metrics", "--metric", "loss", "--csv"],
]


class Crash(Exception):
    pass


def train(storage, run, rows, shape):
    """Each attempt but the last crashes some steps after its checkpoint."""
    history._CHUNK_BYTES = shape.chunk_bytes
    names = ["loss", *(f"metric_{number}" for number in range(1, shape.metrics))]
    for attempt in range(1, shape.attempts + 1):
        with contextlib.suppress(Crash), core.init(checkpoint_storage=storage, run=run) as ctx:
            done, saved = ctx.checkpoint.resume({"state": {}}), rows * attempt // shape.attempts
            for step in range(done + 1, min(saved + REDONE_STEPS, rows) + 1):
                ctx.train.report_training_metrics(step, {name: random.random() for name in names})
                if step % (rows // 10) == 0:
                    ctx.train.report_validation_metrics(step, {"error": random.random()})
                if step == saved:
                    ctx.checkpoint.save({"state": {}}, step).wait()
            if saved < rows:
                raise Crash


def measure(command):
    """The seconds, the peak memory in MiB, and the end of the output."""
    with tempfile.NamedTemporaryFile("r") as peak, tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        # A child's peak memory starts at its parent's, so a small program has to be the parent.
        timed = ["/usr/bin/time", "--format=%M", f"--output={peak.name}", sys.executable, *map(str, command)]
        subprocess.run(timed, stdout=output, stderr=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - began
        output.seek(max(output.tell() - 100, 0))
        return seconds, int(peak.read()) / 1024, output.read()


def time_readers(storage, run, events, options):
    with_peers = options.store == "folder" and run in options.peers_on
    for name, code in (READERS | PEERS if with_peers else READERS).items():
        rounds = options.rounds if name == "metric_columns()" else 1
        samples = [measure(["-c", TIMED.format(*code), storage, run, events]) for _ in range(rounds)]
        seconds, rows = zip(*(map(json.loads, output.split()) for _, _, output in samples), strict=True)
        if set(rows) != {options.rows}:
            sys.exit(f"{name} has read {rows} rows.")
        print(f"  {name:44} {statistics.median(seconds):6.2f} s {samples[0][1]:5.0f} MiB", flush=True)


def time_commands(storage, run, options):
    for first, *rest in COMMANDS:
        samples = {run: [], f"{run}-short": []}
        for _ in range(1 if "--csv" in rest else options.rounds):
            for name, found in samples.items():
                found.append(measure(["-m", "determined_lite", first, name, *rest, "--storage", storage]))
        long, short = (
            f"{statistics.median(it[0] for it in found):6.2f} s {found[0][1]:5.0f} MiB"
            for found in samples.values()
        )
        print(f"  {' '.join(['det-lite', first, *rest]):44} {long}; 1,000 rows: {short}", flush=True)


@contextlib.contextmanager
def copy_in_bucket(folder):
    with servers.minio() as minio:
        stores.s3_client(minio).create_bucket(Bucket=stores.BUCKET)
        os.environ.update(stores.s3_environment(minio))
        bucket = open_store(f"s3://{stores.BUCKET}")
        for path in folder.glob(".det-lite/**/*.json"):
            bucket.put(path.relative_to(folder).as_posix(), path.read_bytes())
        proxy = [sys.executable, "-m", "benchmarks.delay_proxy"]
        with servers.serving(lambda port, _: [*proxy, port, minio.rpartition(":")[2], 20]) as distant:
            os.environ.update(stores.s3_environment(distant))
            yield bucket.url


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--store", choices=["folder", "minio"], default="folder")
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=[*SHAPES])
    parser.add_argument("--peers-on", choices=SHAPES, nargs="*", default=["narrow"], help="they take minutes")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=pathlib.Path, help="where the runs are kept for the next time")
    options = parser.parse_args()
    os.environ.update(OFFLINE_ENVIRONMENT)
    with contextlib.ExitStack() as stack:
        folder = options.folder or pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for run in options.shape:
            if not (folder / ".det-lite/runs" / run).exists():
                train(folder, f"{run}-short", 1000, SHAPES[run]._replace(attempts=1))
                train(folder, run, options.rows, SHAPES[run])
        storage = stack.enter_context(copy_in_bucket(folder)) if options.store == "minio" else folder
        for run in options.shape:
            sizes = [it.stat().st_size for it in folder.glob(f".det-lite/runs/{run}/attempts/*/metrics/*")]
            print(f"{run}: {options.rows:,} rows in {len(sizes):,} chunks, {sum(sizes) / 2**20:.0f} MiB")
            time_readers(storage, run, folder / "local/tensorboard/experiment" / run / "trial/0", options)
            time_commands(storage, run, options)


if __name__ == "__main__":
    main()
