"""Kills a copy at one storage operation after another, and checks the destination afterwards.

It is a program of its own, so that it can fork from a process with no threads.
"""

import itertools
import os
import shutil
import signal
import sys

from determined_lite import errors
from determined_lite._internal.maintenance.copying import Copier, cancel_run
from determined_lite._internal.storage.locate import open_store
from tests.core.crashing import die_at
from tests.course.support import column, train
from tests.support.training import saved_steps


def copy(source, target):
    Copier(open_store(source), open_store(target), "det-lite copy").copy_run("lm")


def steps_in(storage):
    try:
        return tuple(saved_steps(storage, "lm"))
    except errors.RunNotFound:
        return "none"
    except errors.RunExists:
        return "locked"


def main(root, operation, stride):
    source, start, outcomes = f"{root}/source", f"{root}/start", set()
    os.mkdir(start)
    train(source, "lm", 2)
    if operation == "update":
        copy(source, start)
        train(source, "lm", 4)
    before, after, weights = steps_in(start), steps_in(source), column(source, "lm")
    for fatal in itertools.count(step=int(stride)):
        target = shutil.copytree(start, f"{root}/{fatal}")
        if (pid := os.fork()) == 0:
            die_at(fatal, open_store(target))
            copy(source, target)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        outcomes.add(found := steps_in(target))
        if found == "locked" and fatal % 5 == 0:
            assert cancel_run(open_store(target), "lm")
            assert steps_in(target) == before
        if found != after or fatal % 2:
            copy(source, target)
        assert column(target, "lm") == weights
        assert train(target, "lm", after[-1]) == after[-1]
        if code == 0:
            assert outcomes == {before, "locked", after}, outcomes
            print(f"crashed at {fatal} operations")
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
