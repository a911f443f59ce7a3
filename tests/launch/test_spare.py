"""The spare torchrun, which makes a restart quick."""

import contextlib
import re
import signal

import psutil
import pytest

from determined_lite import open_run
from tests.launch.support import PYTHON, is_alive, start, stored_output, write_ranks_script
from tests.support.processes import wait_until

RANK = """
    import os, time
    from determined_lite import core

    with core.init() as ctx:
        print(f"attempt {ctx.info.attempt} is {os.getpid()}.")
        time.sleep(600)
"""


def rank_of(job, attempt):
    (pid,) = wait_until(lambda: re.findall(rf"attempt {attempt} is (\d+)\.", job.output), 120)
    return psutil.Process(int(pid))


def spare_beside(rank):
    def spares():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [each for each in rank.parents()[1].children() if "--spare" in each.cmdline()]

    return wait_until(lambda: set(spares() or ()) - {rank.parent()}).pop()


@pytest.mark.slow
def test_a_restart_uses_the_spare_if_it_lives_and_none_outlasts_the_supervisor(tmp_path):
    write_ranks_script(tmp_path / "train.py", RANK)
    with start(tmp_path, "run", "--run=job", "--nproc-per-node=1", "--", PYTHON, "train.py") as job:
        first = rank_of(job, 1)
        dead = spare_beside(first)
        dead.kill()
        wait_until(lambda: dead.status() == psutil.STATUS_ZOMBIE)
        first.kill()

        second = rank_of(job, 2)
        used = spare_beside(second)
        second.kill()

        third = rank_of(job, 3)
        assert third.parent() == used
        processes = [third, used, spare_beside(third)]
        wait_until(lambda: "attempt 3 is" in stored_output(tmp_path / "storage", "job", 3))
        job.send(signal.SIGKILL)
        wait_until(lambda: not any(is_alive(each.pid) for each in processes))
    assert len(open_run("job", tmp_path / "storage").attempts) == 3
