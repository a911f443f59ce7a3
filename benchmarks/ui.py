"""`det-lite ui` beside TensorBoard, in headless Chromium: python -m benchmarks.ui [--folder PATH]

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

RUNS, REAL_RUNS, POINTS = 1000, 24, 1_000_000
SPIKES = range(25_007, POINTS, 50_000)
EVENTS = "local/tensorboard/experiment"
PATIENCE = 300


def small_run(storage, number):
    hparams = {"lr": 0.1 / (number + 1), "width": 32 * (number % 4 + 1), "optimizer": "adamw"}
    with core.init(checkpoint_storage=storage, run=f"small-{number}", hparams=hparams) as ctx:
        for step in range(1, 101):
            ctx.train.report_training_metrics(step, {"loss": (number + 1) / step})
            if step % 50 == 0:
                ctx.train.report_validation_metrics(step, {"loss": (number + 2) / step})
                ctx.checkpoint.save({"progress": {"step": step}}, step)


def make_many(storage):
    """Some runs are real, and the others are copies of them."""
    for number in range(RUNS):
        if number < REAL_RUNS:
            small_run(storage, number)
            continue
        for folder in (storage / ".det-lite/runs", storage / EVENTS):
            shutil.copytree(folder / f"small-{number % REAL_RUNS}", folder / f"small-{number}")


def make_long(storage):
    noise = random.Random(0)
    with core.init(checkpoint_storage=storage, run="long") as ctx:
        for step in range(1, POINTS + 1):
            loss = 50.0 if step in SPIKES else 4 * step**-0.1 + noise.random() / 4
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

    def has_all_runs(self):
        return len(self.get("/api/runs")["runs"]) == RUNS

    def has_long_run(self):
        return True  # It reads a curve when the page asks for it.

    def values(self):
        return self.get("/api/curves", run="long", group="training", name="loss")["items"][0]["points"]["y"]


class TensorBoard(Server):
    name = "TensorBoard"
    table_path, table, curve_path, curve = "/", "runs-data-table .row-circle", "/", "scalar-card line-chart"

    @staticmethod
    def command(storage):
        return ["-m", "tensorboard.main", f"--logdir={storage}/{EVENTS}", "--host=127.0.0.1", "--port=0"]

    def has_all_runs(self):
        return len(self.get("/data/runs")) == RUNS

    def has_long_run(self):
        return any(step == POINTS for _, step, _ in self._points()[-1:])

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
        """selector => new Promise(done => {
            const check = () => requestAnimationFrame(document.querySelector(selector) ? done : check);
            check();
        })""",
        selector,
    )
    return time.perf_counter() - began


def seconds_until(server, condition):
    while not condition():
        time.sleep(0.2)
    return time.perf_counter() - server.started


def measure_table(kind, storage, browser):
    with serving(kind, storage, browser) as (server, page):
        ready = seconds_until(server, server.has_all_runs)
        shown = [seconds_to_show(server, page, kind.table_path, kind.table) for _ in range(3)]
        return {
            "1,000 runs: from the command until all are read, s": ready,
            "1,000 runs: first opening of the table, s": shown[0],
            "1,000 runs: later openings, s": statistics.mean(shown[1:]),
            "1,000 runs: peak memory, MiB": server.peak_mib(),
        }


def measure_curve(kind, storage, browser):
    with serving(kind, storage, browser) as (server, page):
        ready = seconds_until(server, server.has_long_run)
        shown = [seconds_to_show(server, page, kind.curve_path, kind.curve) for _ in range(3)]
        return {
            "A million points: from the command until drawn, s": ready + shown[0],
            "A million points: first opening of the chart, s": shown[0],
            "A million points: later openings, s": statistics.mean(shown[1:]),
            f"A million points: spikes kept, of {len(SPIKES)}": server.values().count(50),
            "A million points: peak memory, MiB": server.peak_mib(),
        }


def measure_idling(kind, storage, browser, front, seconds):
    env = {**stores.s3_environment(front.url), "S3_ENDPOINT": front.url}
    with serving(kind, storage, browser, env) as (server, page):
        page.goto(server.url + "/" + server.query)
        page.wait_for_timeout(20_000)  # for the first reading
        front.requests.clear()
        page.wait_for_timeout(1000 * seconds)
        return {
            f"An idle bucket with {REAL_RUNS} runs: requests a minute": len(front.requests) * 60 / seconds
        }


def compare(measure, storage, browser, *arguments, rounds=1):
    results = [
        [measure(kind, storage, browser, *arguments) for kind in (Ours, TensorBoard)] for _ in range(rounds)
    ]
    for name in results[0][0]:
        medians = (statistics.median(result[name] for result in side) for side in zip(*results, strict=True))
        print(f"{name:56}", *(f"{value:12.4g}" for value in medians), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", help="where to make the runs, or find them again; default: a temporary one"
    )
    parser.add_argument("--only", choices=["table", "curve", "bucket"], help="measure only this")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--idle-seconds", type=float, default=60)
    arguments = parser.parse_args()
    os.environ.update(OFFLINE_ENVIRONMENT)
    with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
        folder = pathlib.Path(arguments.folder or temporary).resolve()
        print(f"{'':56} {Ours.name:>12} {TensorBoard.name:>12}")
        for name, make, measure in (("table", make_many, measure_table), ("curve", make_long, measure_curve)):
            if arguments.only in (None, name):
                if not (folder / name).exists():
                    make(folder / name)
                compare(measure, folder / name, browser, rounds=arguments.rounds)
        if arguments.only in (None, "bucket"):
            with servers.moto() as url, FaultyFront(url) as front:
                stores.s3_client(url).create_bucket(Bucket=stores.BUCKET)
                os.environ.update(stores.s3_environment(url))
                for number in range(REAL_RUNS):
                    small_run(f"s3://{stores.BUCKET}/runs", number)
                compare(measure_idling, f"s3://{stores.BUCKET}/runs", browser, front, arguments.idle_seconds)


if __name__ == "__main__":
    main()
