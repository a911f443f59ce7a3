"""Restarts the job as a scheduler would, and fails if it hangs or keeps failing without a fault."""

import contextlib
import json
import signal
import time

from determined_lite._internal.checkpoint import resume_point
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.chaos import job, starts

HANG_SECONDS = 120
# A few starts may fail because of a fault or the previous attempt's heartbeat. More than this is a bug.
_MOST_FAILED_STARTS = 3


class Harness:
    def __init__(self, folder, place, staging):
        self.folder, self.place, self.staging = folder, place, staging
        self.environment = {
            **place.job_environment,
            "CHAOS_FOLDER": folder,
            "DET_LITE_STORAGE": place.url,
            "DET_LITE_STAGING": staging,
            "DET_LITE_LEASE_SECONDS": 0.6,
            "DET_LITE_STORAGE_RETRY_SECONDS": 0.5,
        }
        self.open_log()
        self.entries = []  # as they were written, before any damage
        self.flipped = set()  # checkpoint ids
        self.lost_rows = set()  # groups and steps
        self.signalled = None  # the last start of the job that a fault sent a signal to
        self.supervise = False  # how the job is started from now on
        self.job = self.collector = None
        self._open = []
        self._began = time.monotonic()
        self._story = (folder / "story.txt").open("w", buffering=1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for start in self._open:
            self.note(f"still running:\n{start.output()}")
            start.close()
        self._story.close()

    def note(self, text):
        self._story.write(f"[{time.monotonic() - self._began:7.2f}] {text}\n")

    def open_log(self):
        self.log = RunLog(open_store(self.place.url), job.RUN)

    def remember_entries(self):
        self.log.refresh()
        for number in range(len(self.entries), self.log.length):
            self.entries.append(json.loads(self.place.read(self.log.files.entry(number)))["body"])

    @property
    def state(self):
        self.log.refresh()
        return self.log.state

    def saves(self):
        """The committed checkpoints that `resume` considers, newest first."""
        return resume_point.candidates(self.state, "state")

    def supervise_from_now(self, supervise):
        self.supervise = supervise
        if self.job and self.job.is_supervised != supervise:
            self.kill_job()
            self.wait_for_exit(self.job)

    def start_job(self):
        if self.supervise:
            self.job = starts.Supervised(self.folder, self.environment)
        else:
            self.job = starts.Forked(job.train, 2, env=self.environment)
        self._open.append(self.job)

    def start_gc(self):
        if self.collector:
            self.wait_for_exit(self.collector)
        rules = ["--keep-latest", job.KEEP.latest, "--keep-best", job.KEEP.best, "--metric", job.KEEP.metric]
        self.collector = self.start_command("gc", "--yes", *rules)

    def start_command(self, *arguments):
        self._open.append(starts.Command(arguments, self.environment))
        return self._open[-1]

    def wait_for_exit(self, start):
        """Wait for its processes to end by themselves, and return their exit codes."""
        if start in self._open:
            self.wait(start.has_ended, "the processes to end")
            output = start.output()
            self.note(f"ended with {start.exit_codes()}:\n{output}")
            self._open.remove(start)
            start.close()
            assert job.UNEXPECTED not in output, f"an error that is not one of ours:\n{output}"
            if isinstance(start, starts.Command):
                assert "Traceback" not in output, output
            elif start.is_supervised:
                assert start.exit_codes() != [0], f"an unfinished job exited with 0:\n{output}"
        return start.exit_codes()

    def restart_if_ended(self):
        if self.job in self._open and not self.job.has_ended():
            return False
        if self.job:
            self.wait_for_exit(self.job)
        self.start_job()
        return True

    def run_until(self, condition, what):
        restarts = 0

        def is_reached():
            nonlocal restarts
            restarts += self.restart_if_ended()
            assert restarts <= _MOST_FAILED_STARTS, f"the job keeps failing, with no fault, before {what}"
            return condition()

        self.wait(is_reached, what)

    def run_to_next_save(self):
        known = {commit.uuid for commit in self.saves()}
        self.run_until(lambda: any(commit.uuid not in known for commit in self.saves()), "a new save")

    def run_for(self, seconds):
        """Keep the job running during a lasting fault. Any number of starts may fail."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.restart_if_ended()
            time.sleep(0.04)

    @contextlib.contextmanager
    def frozen(self):
        start, stopped = self.job, []
        while unstopped := [process for process in start.processes() if process not in stopped]:
            starts.send(unstopped, signal.SIGSTOP)
            stopped += unstopped
        try:
            yield start
        finally:
            starts.send(stopped, signal.SIGCONT)

    def kill_job(self):
        self.signalled = self.job
        starts.send(self.job.processes(), signal.SIGKILL)

    def wait(self, condition, what):
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                for start in self._open:
                    starts.send([] if start.is_supervised else start.processes(), signal.SIGUSR1)
                time.sleep(1)  # Give the processes time to print their stacks.
                raise AssertionError(f"a hang: waited {HANG_SECONDS} s for {what}")
            time.sleep(0.06)
