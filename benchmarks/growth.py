"""What grows with a run, and with a folder of runs: python -m benchmarks.growth [--folder PATH]

One run makes 10,000 checkpoints and a million reports. Then the commands are timed among 1,000 runs.
"""

import argparse
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from determined_lite import core

CHECKPOINTS = 10_000
REPORTS_PER_CHECKPOINT = 100
RUNS = 1000
TENTH = CHECKPOINTS // 10
KEEPS = {"all": None, "every": core.Keep(latest=2, every=REPORTS_PER_CHECKPOINT), "latest": core.Keep()}


def save(ctx, step):
    with ctx.checkpoint.store_path({"steps_completed": step}) as (path, _):
        (path / "weights").write_bytes(b"w" * 1024)


def grow(storage, keep):
    """Use tiny files, so that a save's time measures only the record."""
    print("checkpoints  save: median   mean    max   report   CPU/checkpoint   memory")
    process, step = psutil.Process(), 0
    with core.init(checkpoint_storage=storage, run="large", keep=keep) as ctx:
        for done in range(TENTH, CHECKPOINTS + 1, TENTH):
            saves, reporting, cpu = [], 0.0, time.process_time()
            for _ in range(TENTH):
                began = time.perf_counter()
                for _ in range(REPORTS_PER_CHECKPOINT):
                    step += 1
                    ctx.train.report_training_metrics(step, {"loss": 1 / step})
                reported = time.perf_counter()
                save(ctx, step)
                saves.append(1e3 * (time.perf_counter() - reported))
                reporting += reported - began
            print(
                f"{done:11}  {statistics.median(saves):9.2f} ms"
                f" {statistics.mean(saves):6.2f} {max(saves):6.1f}"
                f"  {1e6 * reporting / TENTH / REPORTS_PER_CHECKPOINT:4.1f} us"
                f"  {1e3 * (time.process_time() - cpu) / TENTH:12.2f} ms"
                f"  {process.memory_info().rss / 2**20:5.1f} MiB",
                flush=True,
            )


def add_small_runs(storage):
    """Make real runs of 1 to 24 checkpoints, to cover every log length between snapshots, and copy them."""
    runs = pathlib.Path(storage, ".det-lite", "runs")
    for number in range(RUNS - 1):
        if number >= 24:
            shutil.copytree(runs / f"small-{number % 24}", runs / f"small-{number}")
            continue
        with core.init(checkpoint_storage=storage, run=f"small-{number}", hparams={"lr": 0.1}) as ctx:
            for step in range(1, number + 2):
                ctx.train.report_training_metrics(step, {"loss": 1 / step})
                save(ctx, step)


def time_commands(storage):
    for words, rounds in (
        (["runs"], 5),
        (["show", "large"], 3),
        (["checkpoints", "large"], 3),
        (["gc", "--keep-latest", "1", "--dry-run"], 1),
        (["metrics", "large", "--csv"], 1),
    ):
        command, seconds = [sys.executable, "-m", "determined_lite", *words, "--storage", storage], []
        for _ in range(rounds):
            began = time.perf_counter()
            lines = subprocess.run(command, check=True, capture_output=True).stdout.count(b"\n")
            seconds.append(time.perf_counter() - began)
        print(f"det-lite {' '.join(words):32} {statistics.median(seconds):6.2f} s  {lines} lines", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to make the storage; default: the temporary folder")
    parser.add_argument("--keep", choices=KEEPS, default="all", help="the large run's retention policy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as storage:
        grow(storage, KEEPS[arguments.keep])
        add_small_runs(storage)
        time_commands(storage)


if __name__ == "__main__":
    main()
