"""A reader's terminal, in which `python` and `det-lite` are those under test."""

import os
import pathlib
import sys

from tests.support.processes import Job


def start(folder, commands, env=None):
    path = f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    bash = ("bash", "-e", "-o", "pipefail", "-c")
    return Job(folder, commands, command=bash, env={"PATH": path, "COLUMNS": 200, **(env or {})})


def run(folder, commands, env=None):
    with start(folder, commands, env) as job:
        assert job.wait() == 0, job.output
        return job.output
