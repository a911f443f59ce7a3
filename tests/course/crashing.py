"""Kills a rewind or a fork at each of its storage operations in turn, and checks the run afterwards.

It is a program of its own, so that it can fork from a process with no threads.
"""

import itertools
import os
import shutil
import signal
import sys

from determined_lite import open_run
from determined_lite._internal.maintenance import rewind
from determined_lite._internal.storage import locate
from tests.core.crashing import die_at
from tests.course.support import board, column, train
from tests.support.training import saved_steps


def go_back(root):
    rewind.rewind(rewind.plan_rewind(locate.open_store(root), "lm@2"))


def check_rewind(root, weights, drawn):
    steps = saved_steps(root, "lm")
    assert (steps, column(root, "lm")) in (([2, 4], weights), ([2], weights[:2]))
    assert len(open_run("lm", root).checkpoints(set_aside=True)) == 2
    go_back(root)
    assert board(root, "lm")["Determined/weight"] == drawn[:2]
    assert train(root, "lm", 4) == 2
    assert column(root, "lm") == weights
    return steps[-1]


def branch(root):
    return train(root, "twin", 2, fork="lm@2")


def check_fork(root, weights, drawn):
    assert train(root, "twin", 4, fork="lm@2") == 2
    assert column(root, "twin") == column(root, "lm") == weights
    assert board(root, "twin")["Determined/weight"] == drawn
    assert saved_steps(root, "twin") == saved_steps(root, "lm") == [2, 4]
    assert len(os.listdir(root)) == 6  # The record, the event files and four checkpoints.
    return len(open_run("twin", root).attempts)


def main(root, operation):
    act, check = {"rewind": (go_back, check_rewind), "fork": (branch, check_fork)}[operation]
    original, outcomes = f"{root}/original", set()
    train(original, "lm", 4)
    weights, drawn = column(original, "lm"), board(original, "lm")["Determined/weight"]
    for fatal in itertools.count():
        copy = shutil.copytree(original, f"{root}/{fatal}")
        if (pid := os.fork()) == 0:
            die_at(fatal, locate.open_store(copy))
            act(copy)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        outcomes.add(check(copy, weights, drawn))
        if code == 0:
            print(f"crashed at {fatal} operations, with outcomes {sorted(outcomes)}")
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
