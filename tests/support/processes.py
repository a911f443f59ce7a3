"""Running users' scripts as real processes."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time


def wait_until(condition, timeout=60, describe=lambda: ""):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s\n{describe()}"
        time.sleep(0.01)
    return value


def write_script(path, source):
    path.write_text(textwrap.dedent(source))
    return path


class Job:
    """A Python process in a session of its own, with stdout and stderr in one file.

    As a context manager, it kills whatever is left of that session's first process group.
    """

    def __init__(self, folder, *arguments, env=None, command=(sys.executable,)):
        self._log = folder / f"output-{os.urandom(4).hex()}.txt"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                cwd=folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **{k: str(v) for k, v in (env or {}).items()}},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, timeout=60):
        ended_or_said = lambda: self.process.poll() is not None or text in self.output  # noqa: E731
        wait_until(ended_or_said, timeout, lambda: self.output)
        assert text in self.output, self.output

    def send(self, signum):
        self.process.send_signal(signum)

    def release(self):
        """Let the script past an `input()`."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def wait(self, timeout=120):
        wait_until(lambda: self.process.poll() is not None, timeout, lambda: self.output)
        return self.process.returncode


def run_script(folder, *arguments, expect=0, **options):
    """Run to the end, check the exit code and return the output."""
    with Job(folder, *arguments, **options) as job:
        assert job.wait() == expect, job.output
        return job.output
