"""Stop signals sent to a whole job: each test signals only the process group that it started."""

import multiprocessing
import os
import re
import signal
import time

import psutil
import pytest
import torch

from determined_lite import core, data, open_run
from tests.support.processes import Job, wait_until, write_script
from tests.support.ranks import Ranks

SCRIPT = """
    import itertools, multiprocessing, signal, sys
    import torch
    from determined_lite import core, data

    if __name__ == "__main__":
        kind, method, storage = sys.argv[1:]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        options = {"num_workers": 2, "multiprocessing_context": method}
        with core.init(run="job", checkpoint_storage=storage) as ctx:
            if kind == "resumable":
                batches = data.ResumableLoader(range(1000), **options)
            else:
                batches = iter(torch.utils.data.DataLoader(range(1000), **options))
            next(batches), next(batches)
            assert not ctx.preempt.should_preempt()
            print("workers", *(child.pid for child in multiprocessing.active_children()), "ready")
            input()
            # More batches than were prefetched, so the workers must still be serving.
            seen = list(itertools.islice(batches, 20))
            assert ctx.preempt.should_preempt()
            ctx.checkpoint.save({"seen": seen}, len(seen))
            sys.exit()
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers_in(output):
    return [int(pid) for pid in re.search(r"workers ([\d ]+) ready", output)[1].split()]


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("stock", "fork"),
        ("stock", "spawn"),
        pytest.param("stock", "forkserver", marks=pytest.mark.slow),
        ("resumable", "fork"),
    ],
)
@pytest.mark.slow
def test_the_last_save_survives_signals_to_the_process_group(tmp_path, kind, method):
    script = write_script(tmp_path / "train.py", SCRIPT)
    with Job(tmp_path, script, kind, method, tmp_path / "storage") as job:
        job.wait_for("ready", timeout=120)
        for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            os.killpg(job.process.pid, signum)
        job.release()
        assert job.wait() == 130, job.output
        assert all(map(has_ended, workers_in(job.output)))
    assert "Traceback" not in job.output
    assert [each.steps_completed for each in open_run("job", tmp_path / "storage").checkpoints()] == [20]


class StuckAfterOne:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(600 * (index > 1))
        return index


_alive_at_exit = []


def train_with_stuck_workers(rank, linger):
    loader = torch.utils.data.DataLoader(StuckAfterOne(), num_workers=2, worker_init_fn=data.worker_init_fn)
    batches = iter(loader)
    _alive_at_exit.append(batches)
    next(batches), next(batches)
    print("workers", *(child.pid for child in multiprocessing.active_children()), "ready")
    time.sleep(linger)


@pytest.mark.slow
def test_stuck_workers_do_not_hold_up_the_exit():
    with Ranks(train_with_stuck_workers, 1, 0) as job:
        job.results()
        assert all(map(has_ended, workers_in(job.output())))


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed():
    with Ranks(train_with_stuck_workers, 1, 600) as job:
        job.wait_for("ready")
        job.send(0, signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, workers_in(job.output()))))


class SignalsOnArrival:
    """Signals the job when it is unpickled, which a spawned worker does before any worker_init_fn."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index

    def __getstate__(self):
        return {"job": os.getpgrp()}

    def __setstate__(self, state):
        os.killpg(state["job"], signal.SIGTERM)


def load_through_an_early_signal(rank, storage):
    with core.init(checkpoint_storage=storage) as ctx:
        ctx.preempt.should_preempt()
        loader = data.ResumableLoader(
            SignalsOnArrival(), 4, shuffle=False, num_workers=1, multiprocessing_context="spawn"
        )
        return next(loader).tolist(), ctx.preempt.should_preempt()


@pytest.mark.slow
def test_a_resumable_loaders_worker_is_shielded_while_it_starts(tmp_path):
    with Ranks(load_through_an_early_signal, 1, tmp_path) as job:
        assert job.results() == [([0, 1, 2, 3], True)]


def test_worker_init_fn_refuses_to_shield_the_training_process():
    with pytest.raises(RuntimeError, match="outside a DataLoader worker"):
        data.worker_init_fn(0)
