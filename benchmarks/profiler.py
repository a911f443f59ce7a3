"""The share of a core that `ctx.profiler` takes, beside Determined's profiler.

    python -m benchmarks.profiler [--seconds 20]

Each case is an idle process, so they all run at once. A case with the profiler off gives the baseline.
"""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

from determined_lite import core, testing

SETTINGS = {"off": None, "every 1 s (default)": (1, 10), "every 0.1 s": (0.1, 10)}


def determined_profiler(stack):
    """Build Determined's profiler and metrics sender as its init() does in a trial."""
    from determined import core as theirs
    from determined.common.api import authentication

    session = authentication.login_from_task(os.environ["DET_MASTER"], cert=None)
    metrics = theirs._MetricsContext(session, int(os.environ["DET_TRIAL_ID"]), 1)
    metrics.start()
    stack.callback(metrics.close)
    return theirs.ProfilerContext("agent", metrics, theirs.DummyDistributedContext())


def measure(package, setting, seconds):
    with contextlib.ExitStack() as stack:
        theirs = package == "determined"
        profiler = determined_profiler(stack) if theirs else stack.enter_context(core.init()).profiler
        if SETTINGS[setting]:
            profiler.on(*SETTINGS[setting])
        time.sleep(3)  # until every case has started
        began = time.process_time()
        time.sleep(seconds)
        print(100 * (time.process_time() - began) / seconds)
        profiler.off()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        return measure(*arguments.case, arguments.seconds)

    clients = [("determined_lite", "no master"), ("determined_lite", "master")]
    if importlib.util.find_spec("determined"):
        clients.append(("determined", "master"))
    with contextlib.ExitStack() as stack:
        jobs = {}
        for package, mode in clients:
            for setting in SETTINGS:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                variables = {"DET_LITE_STORAGE": folder, "DET_LITE_INFO_DIR": folder, "DET_MASTER": ""}
                if mode == "master":
                    variables = stack.enter_context(testing.FakeMaster(folder)).allocate()
                command = [
                    sys.executable,
                    __file__,
                    f"--seconds={arguments.seconds}",
                    "--case",
                    package,
                    setting,
                ]
                jobs[package, mode, setting] = subprocess.Popen(
                    command,
                    env=os.environ | variables,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
        for (package, mode, setting), job in jobs.items():
            output, problems = job.communicate()
            if job.returncode:
                sys.exit(problems)
            print(f"{package:16} {mode:10} {setting:20} {float(output):6.3f}% of a core")


if __name__ == "__main__":
    main()
