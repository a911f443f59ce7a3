"""Kills a guarded run at each storage operation that follows its divergence, and checks how it then ends.

It is a program of its own, so that it can fork from a process with no threads.
"""

import contextlib
import itertools
import os
import signal
import sys

from determined_lite import data, errors, open_run
from determined_lite._internal.storage import locate
from tests.core.crashing import die_at
from tests.health.support import marks, recover, train


def batches():
    return data.ResumableLoader(range(100), shuffle=False)


def crash(store, fatal, options):
    if (pid := os.fork()) == 0:
        with contextlib.suppress(errors.Diverged):
            train(store, batches(), on_ruin=lambda: die_at(fatal, store), **options)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    return code != 0


def main(root, poison):
    options = {"poison": {poison}, "steps": 4, "every": 2, "keep": None}
    expected, _ = recover(f"{root}/unbroken", batches, **options)
    assert poison not in expected
    for fatal in itertools.count():
        store = locate.open_store(f"{root}/{fatal}")
        killed = crash(store, fatal, options)
        seen, _ = recover(store, batches, **options)
        assert poison not in seen and len(seen) == 4, (fatal, seen)
        assert marks(store) == [(2, True), (4, True)], fatal
        run = open_run("job", store)
        assert [row["steps_completed"] for row in run.metrics() if row["loss"] < 2] == [1, 2, 3, 4], fatal
        assert len(run._log.state.rewinds) == 1, fatal
        if not killed:
            print(f"crashed at {fatal} operations")
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
