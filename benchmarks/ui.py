"""`det-lite ui` beside TensorBoard, in headless Chromium: python -m benchmarks.ui

Both get the same runs: 1,000 small ones, one with a million points and 20 spikes, and 24 in an idle bucket.
"""

import argparse
import contextlib
import os
import pathlib
import random
import re
import shutil
import statistics
import tempfile
import time

import psutil
import requests

from determined_lite import core
from tests.support import servers, stores
from tests.support.browser import chromium
from tests.support.faulty_front import FaultyFront
from tests.support.offline import OFFLINE_ENVIRONMENT
from tests.support.processes import Job, wait_until

REAL_RUNS, SPIKES, SPIKE = 24, 20, 50.0
EVENTS = "local/tensorboard/experiment"
PATIENCE = 120
# Neither the first reading of a bucket counts, nor the pause that follows it.
SETTLING_SECONDS = 15


def small_run(storage, number):
    hparams = {"lr": 0.1 / (number + 1), "width": 32 * (number % 4 + 1), "optimizer": "adamw"}
    with core.init(checkpoint_storage=storage, run=f"small-{number}", hparams=hparams) as ctx:
        for step in range(1, 101):
            ctx.train.report_training_metrics(step, {"loss": (number + 1) / step})
            if step % 50 == 0:
                ctx.train.report_validation_metrics(step, {"loss": (number + 2) / step})
                ctx.checkpoint.save({"progress": {"step": step}}, step)


def make_many(storage, runs):
    """Some runs are real, and the others are copies of them."""
    for number in range(runs):
        if number < REAL_RUNS:
            small_run(storage, number)
            continue
        for folder in (storage / ".det-lite/runs", storage / EVENTS):
            shutil.copytree(folder / f"small-{number % REAL_RUNS}", folder / f"small-{number}")


def make_long(storage, points):
    noise = random.Random(0)
    spikes = range(points // SPIKES // 2 + 7, points, points // SPIKES)
    with core.init(checkpoint_storage=storage, run="long") as ctx:
        for step in range(1, points + 1):
            loss = SPIKE if step in spikes else 4 * step**-0.1 + noise.random() / 4
            ctx.train.report_training_metrics(step, {"loss": loss})


class Server:
    """A server in a process of its own, which prints its link."""

    def __init__(self, job):
        self.job, self.started = job, time.perf_counter()
        found = wait_until(lambda: re.search(r"(http://127\S+:\d+)/(\S*)\s", job.output), PATIENCE)
        self.url, self.query = found.groups()

    def get(self, path, **parameters):
        headers = {"Authorization": f"Bearer {self.query.partition('=')[2]}"}
        response = requests.get(self.url + path, parameters, headers=headers)
        return response.json() if response.ok else None

    def peak_mib(self):
        process = psutil.Process(self.job.process.pid)
        statuses = (pathlib.Path(f"/proc/{it.pid}/status") for it in (process, *process.children(True)))
        return sum(int(re.search(r"VmHWM:\s*(\d+)", it.read_text())[1]) for it in statuses) / 1024


class Ours(Server):
    name = "det-lite ui"
    table_path, table, curve_path, curve = "/", "table.runs tbody tr", "/runs/long", ".plot canvas"

    @staticmethod
    def command(storage):
        return ["-m", "determined_lite", "ui", "--storage", storage, "--port", 0]

    def runs(self):
        return self.get("/api/runs")["runs"]

    def has_step(self, step):
        return True  # It reads a curve when the page asks for it.

    def values(self):
        return self.get("/api/curves", run="long", group="training", name="loss")["items"][0]["points"]["y"]


class TensorBoard(Server):
    name = "TensorBoard"
    table_path, table = "/", "runs-data-table tb-data-table-content-row"
    # A chart's legend gets its rows when the points arrive.
    curve_path, curve = "/", "scalar-card tb-data-table-content-row"

    @staticmethod
    def command(storage):
        return ["-m", "tensorboard.main", f"--logdir={storage}/{EVENTS}", "--host=127.0.0.1", "--port=0"]

    def runs(self):
        return self.get("/data/runs")

    def has_step(self, step):
        return any(last == step for _, last, _ in self._points()[-1:])

    def values(self):
        return [value for _, _, value in self._points()]

    def _points(self):
        tags = self.get("/data/plugin/scalars/tags") or {}
        pairs = [(run, tag) for run in tags for tag in tags[run]]
        return self.get("/data/plugin/scalars/scalars", run=pairs[0][0], tag=pairs[0][1]) if pairs else []


@contextlib.contextmanager
def serving(kind, storage, browser, env=None):
    with tempfile.TemporaryDirectory() as folder, browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE)
        with Job(pathlib.Path(folder), *kind.command(storage), env=env) as job:
            yield kind(job), page


def seconds_to_show(server, page, path, selector):
    page.goto("about:blank")
    began = time.perf_counter()
    page.goto(server.url + path + server.query, wait_until="commit")
    page.evaluate(
        """([selector, seconds]) => new Promise((done, fail) => {
            setTimeout(() => fail(new Error(`${selector} has not appeared`)), 1000 * seconds);
            const check = () => requestAnimationFrame(document.querySelector(selector) ? done : check);
            check();
        })""",
        [selector, PATIENCE],
    )
    return time.perf_counter() - began


def seconds_until(server, condition):
    while not condition():
        assert time.perf_counter() - server.started < PATIENCE, server.job.output
        time.sleep(0.2)  # Asking more often would slow the server down.
    return time.perf_counter() - server.started


def measure_table(kind, storage, browser, runs):
    with serving(kind, storage, browser) as (server, page):
        ready = seconds_until(server, lambda: len(server.runs()) == runs)
        first, second = (seconds_to_show(server, page, kind.table_path, kind.table) for _ in range(2))
        return {
            f"{runs:,} runs: from the command until all are read, s": ready,
            f"{runs:,} runs: first opening of the table, s": first,
            f"{runs:,} runs: second opening, s": second,
            f"{runs:,} runs: peak memory, MiB": server.peak_mib(),
        }


def measure_curve(kind, storage, browser, points):
    with serving(kind, storage, browser) as (server, page):
        ready = seconds_until(server, lambda: server.has_step(points))
        first, second = (seconds_to_show(server, page, kind.curve_path, kind.curve) for _ in range(2))
        return {
            f"{points:,} points: from the command until drawn, s": ready + first,
            f"{points:,} points: first opening of the chart, s": first,
            f"{points:,} points: second opening, s": second,
            f"{points:,} points: spikes kept, of {SPIKES}": server.values().count(SPIKE),
            f"{points:,} points: peak memory, MiB": server.peak_mib(),
        }


def measure_idling(kind, storage, browser, front, runs, seconds):
    env = {**stores.s3_environment(front.url), "S3_ENDPOINT": front.url}
    with serving(kind, storage, browser, env) as (server, page):
        seconds_until(server, lambda: len(server.runs()) == runs)
        seconds_to_show(server, page, kind.table_path, kind.table)
        page.wait_for_timeout(1000 * min(seconds, SETTLING_SECONDS))
        front.requests.clear()
        page.wait_for_timeout(1000 * seconds)
        return {f"An idle bucket with {runs} runs: requests a minute": len(front.requests) * 60 / seconds}


def compare(measure, storage, browser, *arguments, rounds=1):
    results = [
        [measure(kind, storage, browser, *arguments) for kind in (Ours, TensorBoard)] for _ in range(rounds)
    ]
    for name in results[0][0]:
        medians = (statistics.median(result[name] for result in side) for side in zip(*results, strict=True))
        print(f"{name:56}", *(f"{value:12.4g}" for value in medians), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["table", "curve", "bucket"], help="measure only this")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--idle-seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=1, help="print the medians of so many starts")
    arguments = parser.parse_args()
    os.environ.update(OFFLINE_ENVIRONMENT)
    parts = {
        "table": (make_many, measure_table, arguments.runs),
        "curve": (make_long, measure_curve, arguments.points),
    }
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        print(f"{'':56} {Ours.name:>12} {TensorBoard.name:>12}")
        for name, (make, measure, size) in parts.items():
            if arguments.only in (None, name):
                make(storage := pathlib.Path(folder, name), size)
                compare(measure, storage, browser, size, rounds=arguments.rounds)
        if arguments.only in (None, "bucket"):
            storage, runs = f"s3://{stores.BUCKET}/runs", min(arguments.runs, REAL_RUNS)
            with servers.moto() as url, FaultyFront(url) as front:
                stores.s3_client(url).create_bucket(Bucket=stores.BUCKET)
                os.environ.update(stores.s3_environment(url))
                for number in range(runs):
                    small_run(storage, number)
                compare(measure_idling, storage, browser, front, runs, arguments.idle_seconds)


if __name__ == "__main__":
    main()
