"""One start of the job or of a `det-lite` command: its processes, and whether they ended as they should."""

import contextlib
import multiprocessing.forkserver
import pathlib
import runpy
import signal
import sys
import time

import psutil

from determined_lite import testing
from tests.chaos import job
from tests.launch.support import quick_import
from tests.support.processes import Job

_ROOT = pathlib.Path(__file__).parents[2]
_JOINING_SECONDS = 1.0
_HANG_TIMEOUT = 3
_RANK = f"{quick_import()}; import os, {job.__name__} as job; job.train(int(os.environ['RANK']))"


def preload():
    """Start the server that ranks are forked from, with all that they would otherwise import."""
    multiprocessing.forkserver.set_forkserver_preload(["tests.chaos.preloaded"])
    multiprocessing.forkserver.ensure_running()


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send(processes, signum):
    """psutil makes sure that an id still belongs to the process that we started."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


class Forked:
    """Ranks with no launcher: when one dies, the other has to notice by itself."""

    is_supervised = False

    def __init__(self, function, size, *arguments, env):
        self._ranks = testing.Ranks(function, size, *arguments, env=env)
        self._processes = []
        for process in self._ranks.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes.append(psutil.Process(process.pid))
        self._first_exit = None

    def processes(self):
        return [process for process in self._processes if _is_running(process)]

    def has_ended(self):
        alive = [rank for rank, process in enumerate(self._ranks.processes) if process.is_alive()]
        if 0 < len(alive) < len(self._ranks.processes):
            # A rank that has not joined its peer cannot notice its death, so kill it as a launcher would.
            self._first_exit = self._first_exit or time.monotonic()
            has_met = job.STARTED in self._ranks.output(alive[0])
            if not has_met and time.monotonic() - self._first_exit > _JOINING_SECONDS:
                send(self.processes(), signal.SIGKILL)
        return not alive

    def exit_codes(self):
        return [process.exitcode for process in self._ranks.processes]

    def output(self):
        return self._ranks.output()

    def close(self):
        self._ranks.__exit__()


class Command(Forked):
    def __init__(self, arguments, env):
        super().__init__(_det_lite, 1, *arguments, env=env)


class Supervised:
    """A real `det-lite run`. It has ended when the supervisor, its guardian, torchrun and the ranks have."""

    is_supervised = True

    def __init__(self, folder, env):
        launch = ["-m", "determined_lite", "run", "--run", job.RUN, "--nproc-per-node", 2]
        launch += ["--hang-timeout", _HANG_TIMEOUT]
        command = [sys.executable, "-c", _RANK]
        self._job = Job(folder, *launch, "--", *command, env={**env, "PYTHONPATH": _ROOT})
        self._seen = [psutil.Process(self._job.process.pid)]

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen += [each for each in self._seen[0].children(recursive=True) if each not in self._seen]
        return [process for process in self._seen if _is_running(process)]

    def has_ended(self):
        return self._job.process.poll() is not None and not self.processes()

    def exit_codes(self):
        return [self._job.process.returncode]

    def output(self):
        return self._job.output

    def close(self):
        send(self.processes(), signal.SIGKILL)
        self._job.__exit__()


def _det_lite(_rank, *arguments):
    sys.argv = ["det-lite", *map(str, arguments)]
    runpy.run_module("determined_lite", run_name="__main__")
