"""ResumableStream beside a stock DataLoader over the same reader: python -m benchmarks.stream"""

import argparse
import dataclasses
import functools
import io
import itertools
import json
import pathlib
import random
import resource
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable

import numpy
import pyarrow
import pyarrow.parquet
import torch

from determined_lite import data

SHARDS = 16
TOKENS = 512
BATCH_SIZE = 32
SHUFFLE_BUFFER = 4096


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps({"tokens": row}) + "\n" for row in rows.tolist()))


def read_jsonl(path):
    with open(path) as lines:
        for line in lines:
            yield torch.tensor(json.loads(line)["tokens"])


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.table({"tokens": list(rows)}), path, row_group_size=256)


def read_parquet(path):
    for rows in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256):
        for tokens in rows["tokens"]:
            yield torch.tensor(tokens.values.to_numpy())


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for number, row in enumerate(rows):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = row.nbytes
            archive.addfile(member, io.BytesIO(row.tobytes()))


def read_tar(path):
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            yield torch.frombuffer(bytearray(archive.extractfile(member).read()), dtype=torch.int64)


FORMATS = {
    "jsonl": (write_jsonl, read_jsonl),
    "parquet": (write_parquet, read_parquet),
    "tar": (write_tar, read_tar),
}


@dataclasses.dataclass
class InOrder(torch.utils.data.IterableDataset):
    """The least that a stock loader needs: it divides the shards among workers, and shuffles nothing."""

    shards: list
    read: Callable

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for shard in self.shards[worker.id :: worker.num_workers] if worker else self.shards:
            yield from self.read(shard)


class Shuffled(InOrder):
    """Adds the usual shuffle buffer, which holds as many samples as the stream's."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        size, samples = SHUFFLE_BUFFER // (worker.num_workers if worker else 1), super().__iter__()
        buffer = list(itertools.islice(samples, size))
        for sample in samples:
            index = random.randrange(size)
            yield buffer[index]
            buffer[index] = sample
        random.shuffle(buffer)
        yield from buffer


def epoch_of_stock(kind, shards, read, workers):
    return sum(map(len, torch.utils.data.DataLoader(kind(shards, read), BATCH_SIZE, num_workers=workers)))


def epoch_of_ours(shards, read, workers):
    batches = data.ResumableStream(
        shards, read, BATCH_SIZE, shuffle_buffer=SHUFFLE_BUFFER, num_workers=workers
    )
    samples = 0
    while batches.epoch == 0:
        samples += len(next(batches))
    batches.close()
    return samples


def cpu_seconds():
    """Of this process, and of the workers that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def samples_per_second(clock, epoch, *arguments):
    started = clock()
    return epoch(*arguments) / (clock() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--samples", type=int, default=2000, help="in each shard")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that has other work")
    options = parser.parse_args()
    clock = cpu_seconds if options.cpu_time else time.perf_counter
    epochs = [epoch_of_ours, *(functools.partial(epoch_of_stock, kind) for kind in (Shuffled, InOrder))]
    torch.set_num_threads(1)
    for name in options.formats:
        write, read = FORMATS[name]
        with tempfile.TemporaryDirectory() as folder:
            shards = [pathlib.Path(folder, f"{number}.{name}") for number in range(SHARDS)]
            for number, path in enumerate(shards):
                write(path, numpy.random.default_rng(number).integers(50_000, size=(options.samples, TOKENS)))
            for workers in options.workers:
                # The medians of alternating rounds, after one that warms both up.
                rounds = [
                    [samples_per_second(clock, epoch, shards, read, workers) for epoch in epochs]
                    for _ in range(options.rounds + 1)
                ][1:]
                ours, *peers = (statistics.median(column) for column in zip(*rounds, strict=True))
                shuffled, in_order = (f"{rate:,.0f}, ratio {ours / rate:.2f}" for rate in peers)
                print(
                    f"{name}, {workers} workers: {ours:,.0f} samples/s; "
                    f"DataLoader with a shuffle buffer {shuffled}; without {in_order}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
