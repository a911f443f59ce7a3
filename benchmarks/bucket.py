"""Saving to MinIO and resuming from it, beside torch's DCP with s3torchconnector.

    .ci/install-object-stores.sh
    pip install --no-deps --target /tmp/peers s3torchconnector s3torchconnectorclient tenacity
    PYTHONPATH=/tmp/peers python -m benchmarks.bucket [--mib 1024] [--delay 20] [--frozen 0.95]

Every trained tensor changes before each save, and each resume is a new attempt's. The first round is not
counted. DCP uses `async_save`, and verifies nothing when it loads. The processor times leave out MinIO's.
"""

import argparse
import contextlib
import logging
import os
import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig, S3ReaderConstructor
from s3torchconnector._s3client import S3Client
from s3torchconnector.dcp import S3FileSystem, S3StorageReader, S3StorageWriter

from benchmarks.save import Weights, print_medians
from determined_lite import core
from determined_lite._internal.storage import locate
from tests.support import servers, stores
from tests.support.offline import OFFLINE_ENVIRONMENT

REGION = "us-east-1"


class Dcp:
    def __init__(self, model, url, threads):
        self.name = f"DCP, thread_count={threads}"
        self.model, self.threads, self.prefix = model, threads, f"dcp-{threads}"
        self.path = f"s3://{stores.BUCKET}/{self.prefix}"
        # The writer and the reader take no endpoint, so they get this client.
        self.client = S3Client(REGION, endpoint=url, s3client_config=S3ClientConfig(force_path_style=True))

    def save(self, step):
        writer = S3StorageWriter(REGION, self.path, thread_count=self.threads)
        writer.fs = S3FileSystem(REGION, self.client)
        return dcp.async_save(self.model.state_dict(), storage_writer=writer, no_dist=True).result

    def load(self):
        fastest = S3ReaderConstructor.dcp_optimized()
        reader = S3StorageReader(REGION, self.path, reader_constructor=fastest)
        reader.fs = S3FileSystem(REGION, self.client, reader_constructor=fastest)
        dcp.load(self.model.state_dict(), storage_reader=reader, no_dist=True)

    def restart(self):
        """DCP keeps nothing between calls."""

    def tidy(self):
        locate.open_store(f"s3://{stores.BUCKET}").delete_tree(self.prefix)


class Ours:
    name = "determined_lite"

    def __init__(self, model, stack):
        self.state, self.stack, self.handles = {"model": model}, stack, []
        self.restart()

    def restart(self):
        self.stack.close()
        context = core.init(run="benchmark", checkpoint_storage=f"s3://{stores.BUCKET}")
        self.checkpoint = self.stack.enter_context(context).checkpoint

    def save(self, step):
        self.handles.append(self.checkpoint.save(self.state, step))
        return self.handles[-1].wait

    def load(self):
        self.checkpoint.resume(self.state)

    def tidy(self):
        while len(self.handles) > 1:
            self.checkpoint.delete(self.handles.pop(0).uuid)


def measure_save(contender, model, step):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 1
    began, processor = time.perf_counter(), time.process_time()
    wait = contender.save(step)
    blocked = time.perf_counter() - began
    wait()
    stored, used = time.perf_counter() - began, time.process_time() - processor
    contender.last_elements = [weight[-1].item() for weight in model.parameters()]
    return {"loop blocked": blocked, "until stored": stored, "CPU for a save": used}


def measure_resume(contender, model):
    contender.restart()
    with torch.no_grad():
        for weight in model.parameters():
            weight[-1] = -1
    began, processor = time.perf_counter(), time.process_time()
    contender.load()
    found = {"resume": time.perf_counter() - began, "CPU for a resume": time.process_time() - processor}
    assert [weight[-1].item() for weight in model.parameters()] == contender.last_elements
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024, help="the model's size, in tensors of 4 MiB")
    parser.add_argument("--delay", type=int, default=0, help="the round trip in ms, added by a proxy")
    parser.add_argument("--frozen", type=float, default=0, help="the share of tensors that never change")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 8], help="DCP's thread_count")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ.update(OFFLINE_ENVIRONMENT)

    model = Weights(arguments.mib // 4, 1 << 20, arguments.frozen)
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(servers.minio())
        stores.s3_client(url).create_bucket(Bucket=stores.BUCKET)
        if arguments.delay:
            proxy, port = [sys.executable, "-m", "benchmarks.delay_proxy"], url.rpartition(":")[2]
            url = stack.enter_context(servers.serving(lambda at, _: [*proxy, at, port, arguments.delay]))
        os.environ.update(stores.s3_environment(url))
        ours = Ours(model, stack.enter_context(contextlib.ExitStack()))
        contenders = [*(Dcp(model, url, threads) for threads in arguments.threads), ours]
        results = {contender.name: [] for contender in contenders}
        for step in range(arguments.rounds + 1):
            for contender in contenders:
                contender.tidy()
                os.sync()
                results[contender.name].append(measure_save(contender, model, step))
        os.sync()
        for step in range(arguments.rounds + 1):
            for contender in contenders:
                results[contender.name][step] |= measure_resume(contender, model)

    print(f"{arguments.mib} MiB, round trip {arguments.delay} ms, in seconds: median (min to max)")
    for name, (_warming_up, *rounds) in results.items():
        print_medians(name, {figure: [found[figure] for found in rounds] for figure in rounds[0]})


if __name__ == "__main__":
    main()
