"""Kills a run that reports media at each of its storage operations. It forks, so it is a program."""

import itertools
import os
import signal
import sys

from determined_lite._internal.storage import locate
from tests.core.crashing import die_at
from tests.media.support import marks, train
from tests.support.training import resumed_step


def main(root):
    train(f"{root}/warm-up", 1, 1, [1])
    resumed = set()
    for fatal in itertools.count():
        store = locate.open_store(f"{root}/{fatal}")
        if (pid := os.fork()) == 0:
            die_at(fatal, store)
            train(store, 2, 1, [1])
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL), code
        resumed.add(done := resumed_step(store))
        train(store, 2, 2, [2])
        assert marks(store) == {1: 1 if done else 2, 2: 2}, fatal
        if code == 0:
            print(f"resumed at {sorted(resumed)}")
            return


if __name__ == "__main__":
    main(sys.argv[1])
