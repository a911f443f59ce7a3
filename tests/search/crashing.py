"""Kills a worker at each storage operation while it tries a failed search again, and checks what is left.

It is a program of its own, so that it can fork from a process with no threads.
"""

import itertools
import os
import pathlib
import signal
import sys

from determined_lite._internal.search.experiment_log import ExperimentLog
from tests.core.crashing import die_at
from tests.search.support import begin, worker

SEARCHER = {"name": "random", "max_trials": 2}
# How the second trial ends, and how many trials there are at last.
CASES = {
    "restart": (("failed", {"hparams": "They were not read."}), 4),
    "reopen": (("failed", None, "out of memory"), 2),
}


def finish(folder):
    experiment = begin(folder, SEARCHER)
    while trial := experiment.take(worker("last"), gone={"last"}):
        experiment.end(trial, "completed")
    experiment.finish()


def was_killed(folder, store, fatal):
    if (pid := os.fork()) == 0:
        die_at(fatal, store)
        finish(folder)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    return code != 0


def main(root, entry_type):
    ending, created = CASES[entry_type]
    for fatal in itertools.count():
        (folder := pathlib.Path(root, str(fatal))).mkdir()
        experiment = begin(folder, SEARCHER)
        experiment.end(experiment.take(worker("first")), "completed")
        experiment.end(experiment.take(worker("first")), *ending)
        killed = was_killed(folder, experiment.store, fatal)
        finish(folder)
        state = ExperimentLog(experiment.store, "exp").state
        assert state.finish and (state.created, state.ended["completed"]) == (created, 2), vars(state)
        entries = [path.read_text() for path in folder.glob("store/.det-lite/experiments/exp/log/*.json")]
        assert sum(f'"type":"{entry_type}"' in entry for entry in entries) == 1
        if not killed:
            print(f"crashed at {fatal} operations")
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
