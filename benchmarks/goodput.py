"""Goodput of a job that is killed every minute, beside torch.save under torchrun's restarts.

    python -m benchmarks.goodput [--minutes 2] [--mebibytes 256] [--save-every 100] [--folder DIR]

Goodput is the share of wall time that goes to steps which count. A step that is done again does not count.
The second table follows the way from a kill to the first new step.
"""

import argparse
import contextlib
import itertools
import json
import os
import pathlib
import signal
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

STEP_SECONDS = 0.1
RANKS = 2
JOB = pathlib.Path(__file__).with_name("goodput_job.py")
LAUNCHERS = {
    "determined_lite": "determined_lite run --max-restarts 1000 --nproc-per-node {} --",
    "torch.save": "torch.distributed.run --max-restarts 1000 --nproc-per-node {} --standalone"
    " --local-addr 127.0.0.1 --no-python",
}
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
}
# By default, torchrun's new workers can find the dead ones' addresses in its store, and then hang.
PEER_ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
# Each part of a restart ends at one of the job's marks.
PARTS = {
    "started": "Until the new processes run",
    "built": "Importing torch, joining the ranks, building the model",
    "opened": "Importing the library, and core.init()",
    "resumed": "Loading the checkpoint",
    "step": "The first step, beyond its usual length",
}
FIRST_KILL = 60  # a step by which all start-up work has ended
PATIENCE = 180


class Mark(NamedTuple):
    name: str
    step: int | None
    time: float
    pid: int


class Kill(NamedTuple):
    time: float
    step: int
    resumed_step: int
    parts: dict[str, float]


class Job:
    def __init__(self, contender, folder, options):
        self._folder = folder
        settings = {**vars(options), "contender": contender, "folder": str(folder)}
        launcher = [sys.executable, "-m", *LAUNCHERS[contender].format(RANKS).split()]
        command = [*launcher, sys.executable, JOB, json.dumps({**settings, "step_seconds": STEP_SECONDS})]
        env = {**os.environ, **ENVIRONMENT, **(PEER_ENVIRONMENT if contender == "torch.save" else {})}
        with (folder / "output").open("w") as output:
            self._process = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)

    def close(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()

    def follow(self, rank, since):
        """Yield the marks that a rank makes after a moment, as they come."""
        path, deadline, line = self._folder / f"marks-{rank}", time.monotonic() + PATIENCE, ""
        path.touch()
        with path.open() as file:
            while time.monotonic() < deadline and self._process.poll() is None:
                if not (line := line + file.readline()).endswith("\n"):
                    time.sleep(0.01)
                    continue
                mark, line, deadline = Mark(*json.loads(line)), "", time.monotonic() + PATIENCE
                if mark.time > since:
                    yield mark
        sys.exit(f"The job does not go on:\n{(self._folder / 'output').read_text()[-5000:]}")

    def start_after(self, rank, since):
        """The first mark of each name in the rank's next start."""
        marks = {}
        for mark in itertools.dropwhile(lambda mark: mark.name != "started", self.follow(rank, since)):
            marks.setdefault(mark.name, mark)
            if mark.name == "step":
                return marks

    def kill(self, rank, not_before, is_due):
        """Kill one rank after a step that `is_due`, and follow the restart."""
        last = next(it for it in self.follow(rank, not_before) if it.name == "step" and is_due(it.step))
        killed = time.monotonic()
        os.kill(last.pid, signal.SIGKILL)
        starts = [self.start_after(each, killed) for each in range(RANKS)]
        ends = [killed, *(max(marks[name].time for marks in starts) for name in PARTS)]
        parts = {
            name: end - start for name, (start, end) in zip(PARTS, itertools.pairwise(ends), strict=True)
        }
        parts["step"] -= STEP_SECONDS
        return Kill(killed, last.step, starts[0]["resumed"].step, parts)


def measure(contender, options):
    """The first kill begins the measurement, and the last one ends it."""
    every = options.save_every
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        contextlib.closing(Job(contender, pathlib.Path(folder), options)) as job,
    ):
        kills = [job.kill(0, time.monotonic(), lambda step: step >= FIRST_KILL)]
        for number in range(1, options.minutes + 1):
            # How much is lost depends on the time since the last save. So the kills are spread evenly over
            # the interval between two saves, and come at the same places for both contenders.
            place = int((number - 0.5) / options.minutes * every)
            not_before = kills[-1].time + options.minute - every * STEP_SECONDS / 2
            kills.append(job.kill(number % RANKS, not_before, lambda step, at=place: step % every == at))
    return kills


def shares(kills):
    wall = kills[-1].time - kills[0].time
    counted = (kills[-1].resumed_step - kills[0].resumed_step) * STEP_SECONDS
    redone = sum(kill.step - kill.resumed_step for kill in kills[1:]) * STEP_SECONDS
    restarts = sum(sum(kill.parts.values()) for kill in kills[:-1])
    seconds = {
        "Goodput": counted,
        "Steps that are done again": redone,
        "Restarts": restarts,
        "Waiting for saves, and all else": wall - counted - redone - restarts,
    }
    return {name: f"{value / wall:.1%}" for name, value in seconds.items()}


def restart(kills):
    seconds = {title: [kill.parts[name] for kill in kills] for name, title in PARTS.items()}
    seconds["In all"] = [sum(kill.parts.values()) for kill in kills]
    seconds["Beyond starting torch"] = [sum(kill.parts.values()) - kill.parts["built"] for kill in kills]
    return {title: f"{statistics.median(values):.2f}" for title, values in seconds.items()}


def print_table(heading, columns):
    print(f"\n| {heading} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=int, default=2, help="for each contender")
    parser.add_argument("--minute", type=float, default=60, help="the seconds between kills")
    parser.add_argument("--mebibytes", type=int, default=256, help="the size of the model")
    parser.add_argument("--save-every", type=int, default=100, help=f"steps of {STEP_SECONDS} s")
    parser.add_argument("--contenders", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    parser.add_argument("--folder")
    options = parser.parse_args()
    kills = {contender: measure(contender, options) for contender in options.contenders}
    print_table("Share of wall time", {name: shares(found) for name, found in kills.items()})
    print_table("From a kill, in seconds", {name: restart(found) for name, found in kills.items()})


if __name__ == "__main__":
    main()
