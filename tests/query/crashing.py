"""Kills an evaluator at each of its storage operations in turn, and checks the run afterwards.

It is a program of its own, so that it can fork from a process with no threads.
"""

import itertools
import os
import shutil
import signal
import sys

from determined_lite import core, open_run
from determined_lite._internal.storage import locate
from tests.core import crashing
from tests.support.training import make_run, saved_steps
from tests.tensorboard.support import curves

ERRORS = {1: 0.5, 2: 0.25}


def evaluate(store):
    run = open_run("job", store)
    run.annotate(add_tags=["a", "b"], note="scored")
    for checkpoint in run.follow_checkpoints():
        checkpoint.report_metrics({"error": ERRORS[checkpoint.steps_completed]})
    run.checkpoint("best").pin()


def check(store):
    run = open_run("job", store)
    assert (run.tags, run.note) in [([], None), (["a", "b"], "scored")]
    scored = {row["steps_completed"]: row["error"] for row in run.metrics("validation")}
    assert all(it.metrics.get("error") == scored.get(it.steps_completed) for it in run.checkpoints())

    evaluate(store)
    assert [row["error"] for row in run.metrics("validation", all_attempts=True)] == [*ERRORS.values()]
    assert (run.state, len(run.attempts), saved_steps(store)) == ("completed", 1, [2])
    assert run.checkpoint(2).pins == ["by hand"] and not run._log.state.deleting
    if folder := store.local_path("local/tensorboard/experiment/job/trial/0/evaluators"):
        assert [*curves(folder).values()].count([*ERRORS.items()]) == 1, curves(folder)


def main(root):
    # A kill at any other call leaves the same files as one at the next of these.
    crashing.FOLDER_CALLS = ("link", "rename", "replace", "rmdir", "unlink")
    make_run(f"{root}/trained", ERRORS, keep=core.Keep(latest=1, best=1, metric="error"))
    for fatal in itertools.count():
        store = locate.open_store(shutil.copytree(f"{root}/trained", f"{root}/{fatal}"))
        if (pid := os.fork()) == 0:
            crashing.die_at(fatal, store)
            evaluate(store)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        check(store)
        if code == 0:
            print(f"crashed at {fatal} operations")
            return


if __name__ == "__main__":
    main(sys.argv[1])
