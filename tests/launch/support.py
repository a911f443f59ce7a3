import contextlib
import os
import pathlib
import re
import sys
import textwrap

from determined_lite._internal.record.output import OutputReader
from determined_lite._internal.storage.locate import open_store
from tests.support.processes import Job, run_script, write_script
from tests.support.ranks import NO_DNS

PYTHON = sys.executable
DET_LITE = (PYTHON, "-m", "determined_lite")
DDP_EXAMPLE = pathlib.Path(__file__).parents[2] / "examples/ddp.py"

# Written as for Determined: no storage argument, and the resume point read before init().
# It counts until the file `finish` exists. A case adds its own lines at the marks.
COUNTER = """
import os, pathlib, signal, sys, time
import determined_lite as det
info = det.get_cluster_info()
latest = info.latest_checkpoint
{before}
with det.core.init({arguments}) as ctx:
    step = 0
    if latest:
        with ctx.checkpoint.restore_path(latest) as path:
            step = int((path / "step").read_text())
    print("began at %s pid %s" % (step, os.getpid()))
    def save():
        with ctx.checkpoint.store_path({{"steps_completed": step}}) as (path, _):
            (path / "step").write_text(str(step))
    {inside}
    ctx.preempt.should_preempt()
    print("listening in attempt %s" % ctx.info.attempt)
    while True:
        step += 1
        if ctx.preempt.should_preempt() or {done}:
            {leaving}
            save()
            print("saved %s" % step)
            break
        time.sleep(0.02)
"""


def quick_import(module="torch"):
    """A first line for a script with ranks. Python's collector makes importing torch a third slower."""
    return f"import gc; gc.disable(); import {module}; gc.freeze(); gc.enable()"


def write_ranks_script(path, source):
    path.write_text(quick_import() + textwrap.dedent(source))
    return path


def write_counter(folder, *, before="", arguments="", inside="", leaving="", done="os.path.exists('finish')"):
    parts = {"before": before, "arguments": arguments, "inside": inside, "leaving": leaving, "done": done}
    return write_script(folder / "train.py", COUNTER.format(**parts))


def write_paced_ddp(folder):
    """The example, slowed down in its first attempt so that there is time to interrupt it."""
    source = f"""
        {quick_import("torch._dynamo")}
        import os, runpy, time
        import determined_lite as det
        from determined_lite import core

        ask = core.PreemptContext.should_preempt

        def ask_slowly(self):
            answer = ask(self)
            if det.get_cluster_info().attempt == 1:
                print("training")
                time.sleep(0.5)
            return answer

        core.PreemptContext.should_preempt = ask_slowly
        runpy.run_path({str(DDP_EXAMPLE)!r}, run_name="__main__")
    """
    return write_script(folder / "paced.py", source)


def final_weights(output):
    (weights,) = re.findall(r"final weights: (\w+)", output)
    return weights


def start(folder, *arguments, env=None):
    return Job(folder, *arguments, command=DET_LITE, env=_environment(folder, env))


def det_lite(folder, *arguments, expect=0, env=None):
    return run_script(folder, *arguments, command=DET_LITE, expect=expect, env=_environment(folder, env))


def _environment(folder, extra):
    return {**NO_DNS, "DET_LITE_STORAGE": folder / "storage", **(extra or {})}


def stored_output(storage, run, attempt, node=0):
    reader = OutputReader(open_store(storage), run, attempt, node)
    return b"".join(reader.read()).decode(errors="replace")


def states(run):
    return [attempt.state for attempt in run.attempts]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    with contextlib.suppress(OSError):  # Where nothing reaps orphans, they stay as zombies.
        return b") Z" not in pathlib.Path(f"/proc/{pid}/stat").read_bytes()
    return sys.platform != "linux"
