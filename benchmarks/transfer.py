"""Checkpoint transfers to MinIO behind a 20 ms round trip, beside determined and s5cmd.

    .ci/install-object-stores.sh --benchmarks
    python -m benchmarks.transfer                                  # seconds, the median of 3 rounds
    python -m benchmarks.transfer --scale 10 --tools ours --rounds 1   # peak memory at ten times the size
    python -m benchmarks.transfer --work folder                    # 1 GiB from memory to a durable folder

Each transfer runs in a fresh process. Ours computes and checks its digests. The Python tools are timed
after their imports, with their client built and no connection open; s5cmd is timed as a whole.
"""

import argparse
import json
import os
import pathlib
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from tests.support import servers, stores
from tests.support.offline import OFFLINE_ENVIRONMENT

MIB = 1 << 20
WORK = {"small": (500, 64 << 10), "medium": (64, 4 * MIB), "large": (1, 512 * MIB)}


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def ours(direction, folder, name):
    from determined_lite._internal.storage import locate, transfer

    store, manifest = locate.open_store(f"s3://{stores.BUCKET}"), folder.with_name("manifest.json")
    if direction == "up":
        return timed(
            lambda: manifest.write_text(json.dumps(transfer.upload(store, name, transfer.scan(folder))))
        )
    entries = [transfer.FileEntry(*entry) for entry in json.loads(manifest.read_text())]
    return timed(lambda: transfer.download(store, name, entries, folder))


def determined(direction, folder, name):
    from determined.common import storage

    manager = storage.S3StorageManager(stores.BUCKET, endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    return timed(
        lambda: manager.upload(folder, name) if direction == "up" else manager.download(name, folder)
    )


def s5cmd(direction, folder, name):
    url = f"s3://{stores.BUCKET}/{name}/"
    command = [
        servers.find_program("s5cmd"),
        "--endpoint-url",
        os.environ["AWS_ENDPOINT_URL"],
        "--log",
        "error",
    ]
    places = [f"{folder}/", url] if direction == "up" else [f"{url}*", f"{folder}/"]
    return timed(lambda: subprocess.run([*command, "cp", *places], check=True))


TOOLS = {tool.__name__: tool for tool in (ours, s5cmd, determined)}


def in_fresh_process(tool, direction, folder, name):
    """Seconds, and the process's peak memory in MiB."""
    command = [
        sys.executable,
        "-W",
        "ignore",
        "-m",
        "benchmarks.transfer",
        "--one",
        tool,
        direction,
        folder,
        name,
    ]
    return json.loads(subprocess.check_output(command, cwd=servers.ROOT))


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)


def compare_on_bucket(work, options, scratch, cleaner):
    count, size = WORK[work]
    count, size = (count, size * options.scale) if count == 1 else (count * options.scale, size)
    source, target = scratch / "source", scratch / "target"
    source.mkdir()
    for index in range(count):
        with (source / f"{index:05}.bin").open("wb") as file:
            for start in range(0, size, 64 * MIB):
                file.write(os.urandom(min(64 * MIB, size - start)))
    results = {tool: {"up": [], "down": []} for tool in options.tools}
    for round_ in range(options.rounds):
        for tool in options.tools:
            # Determined takes over a minute here, nearly all of it waiting, so one round is enough.
            if tool == "determined" and work == "small" and round_:
                continue
            for direction, folder in (("up", source), ("down", target)):
                os.sync()
                results[tool][direction].append(in_fresh_process(tool, direction, folder, f"{work}-{tool}"))
            assert sum(path.stat().st_size for path in target.iterdir()) == count * size
            shutil.rmtree(target)
            cleaner.delete_tree(f"{work}-{tool}")
    shutil.rmtree(source)
    print(f"{count} of {size >> 10} KiB")
    for tool, runs in results.items():
        up, down = (statistics.median(seconds for seconds, _ in runs[way]) for way in ("up", "down"))
        peak = max(memory for _, memory in runs["up"] + runs["down"])
        print(
            f"  {tool:11} up {up:6.2f} s   down {down:6.2f} s"
            + (f"   peak {peak:.0f} MiB" * (tool != "s5cmd"))
        )


def compare_on_folder(options, scratch):
    from determined_lite._internal.storage import locate, transfer

    pieces = [os.urandom(16 * MIB) for _ in range(64)]

    def plain():
        with (scratch / "checkpoint" / "weights").open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())

    def hashed():
        transfer.upload(locate.open_store(scratch), "checkpoint", {"weights": pieces})

    results = {"write+fsync": (plain, []), "ours": (hashed, [])}
    for _ in range(options.rounds):
        for action, times in results.values():
            (scratch / "checkpoint").mkdir()
            os.sync()
            times.append(timed(action))
            shutil.rmtree(scratch / "checkpoint")
    print("1 GiB from memory to a folder, until durable")
    for name, (_, times) in results.items():
        print(f"  {name:11} {statistics.median(times):6.2f} s")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", nargs="+", choices=[*WORK, "folder"], default=[*WORK])
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=[*TOOLS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.update(OFFLINE_ENVIRONMENT)
    if options.one:
        tool, direction, folder, name = options.one
        print(json.dumps([TOOLS[tool](direction, pathlib.Path(folder), name), peak_memory()]))
        return
    from determined_lite._internal.storage import locate

    with tempfile.TemporaryDirectory() as scratch, servers.minio() as minio:
        stores.s3_client(minio).create_bucket(Bucket=stores.BUCKET)
        os.environ.update(stores.s3_environment(minio))
        cleaner = locate.open_store(f"s3://{stores.BUCKET}")
        proxy = [sys.executable, "-m", "benchmarks.delay_proxy"]
        with servers.serving(lambda port, _: [*proxy, port, minio.rpartition(":")[2], 20]) as distant:
            os.environ.update(stores.s3_environment(distant), AWS_REGION="us-east-1")
            # The folder case runs last, because a child's peak memory starts at its parent's.
            for work in sorted(options.work, key="folder".__eq__):
                if work == "folder":
                    compare_on_folder(options, pathlib.Path(scratch))
                else:
                    compare_on_bucket(work, options, pathlib.Path(scratch), cleaner)


if __name__ == "__main__":
    main()
