import concurrent.futures
import contextlib
import ctypes
import os
import queue
import signal
import sys
import threading
import time

import pytest

from determined_lite.core._distributed import detect
from determined_lite.errors import CollectiveMismatch, RankFailed
from tests.support.processes import wait_until
from tests.support.ranks import Ranks, rank_outcomes, run_ranks

SHAPES = [(2, 1, 0), (2, 1, 1), (3, 1, 0), (3, 1, 2), (4, 2, 2)]


@contextlib.contextmanager
def session():
    """Leaves the job as `core.Context` does, and checks that no thread remains."""
    ranks = detect()
    try:
        yield ranks
    except BaseException as error:
        ranks._groups.abort(error)
        raise
    finally:
        ranks.close()
        assert threading.active_count() == 1


def assert_others_failed(outcomes, culprit, text):
    for rank, outcome in enumerate(outcomes):
        if rank != culprit:
            assert isinstance(outcome.error, RankFailed), outcome.output
            assert text in str(outcome.error), outcome.output


def one_rank_ends(rank, culprit, how):
    with session() as ranks:
        ranks.allgather(None)
        if rank != culprit:
            ranks.allgather_local(None)
            ranks.broadcast(None)
        elif how == "raises":
            raise OSError("cannot read https://user:hunter2@example.invalid/data")
        elif how == "is killed":
            if os.fork() == 0:  # like a DataLoader worker, which outlives its rank for a while
                time.sleep(300)
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("size", "machines", "culprit"), SHAPES)
def test_a_rank_that_raises_fails_the_others_with_its_error(size, machines, culprit):
    outcomes = rank_outcomes(one_rank_ends, size, culprit, "raises", machines=machines)
    text = f"Rank {culprit} failed with OSError: cannot read https://********@example.invalid/data"
    assert_others_failed(outcomes, culprit, text)


@pytest.mark.parametrize(("size", "machines", "culprit"), SHAPES)
def test_a_killed_rank_fails_the_others_although_its_child_lives(size, machines, culprit):
    outcomes = rank_outcomes(one_rank_ends, size, culprit, "is killed", machines=machines)
    assert_others_failed(outcomes, culprit, f"Rank {culprit} died")


@pytest.mark.parametrize(("size", "machines", "culprit"), SHAPES)
def test_a_rank_that_leaves_early_fails_those_who_need_it(size, machines, culprit):
    outcomes = rank_outcomes(one_rank_ends, size, culprit, "leaves", machines=machines)
    assert_others_failed(outcomes, culprit, f"Rank {culprit} left the job without calling")
    assert not any("[W" in outcome.output for outcome in outcomes)


def raises_outside_any_block(rank):
    ranks = detect()
    if rank == 1:
        raise KeyError("forgotten")
    ranks.allgather(None)


def test_an_uncaught_error_reaches_the_others_without_a_close():
    assert_others_failed(rank_outcomes(raises_outside_any_block, 2), 1, "Rank 1 failed with KeyError")


def listens_for_failure(rank):
    with session() as ranks:
        received = queue.SimpleQueue()
        ranks._groups.on_failure(received.put)
        print("listening")
        return str(received.get(timeout=60))


def test_ranks_outside_any_collective_learn_of_a_death():
    with Ranks(listens_for_failure, 3) as job:
        for rank in range(3):
            job.wait_for("listening", rank)
        job.send(1, signal.SIGKILL)
        assert all("Rank 1 died" in job.outcome(rank).result for rank in (0, 2))


def carries_on_without_the_chief(rank, chief_gone):
    with session() as ranks:
        if rank >= 2:
            wait_until(chief_gone.exists)
            return ranks.allgather_local(rank)


def test_the_chief_exits_without_waiting_and_other_machines_carry_on(tmp_path):
    with Ranks(carries_on_without_the_chief, 4, tmp_path / "gone", machines=2) as job:
        assert job.outcome(0).exit_code == 0
        (tmp_path / "gone").touch()
        assert job.results() == [None, None, [2, 3], [2, 3]]
        assert [job.output(rank) for rank in range(4)] == [""] * 4


def one_rank_differs(rank, culprit, usual, odd):
    with session() as ranks:
        getattr(ranks, odd if rank == culprit else usual)(None)
        ranks.allgather(None)


@pytest.mark.parametrize(
    ("size", "machines", "culprit", "usual", "odd"),
    [
        (2, 1, 0, "gather", "broadcast"),
        (2, 1, 1, "gather", "broadcast"),
        (3, 1, 0, "allgather", "broadcast"),
        (3, 1, 2, "broadcast", "broadcast_local"),
        (4, 2, 2, "allgather", "allgather_local"),
        (4, 2, 3, "gather", "broadcast_local"),
    ],
)
def test_mismatched_calls_are_both_named(size, machines, culprit, usual, odd):
    for outcome in rank_outcomes(one_rank_differs, size, culprit, usual, odd, machines=machines):
        assert isinstance(outcome.error, CollectiveMismatch), outcome.output
        assert f"ank {culprit} called {odd}()" in str(outcome.error)
        assert f"called {usual}()" in str(outcome.error)


def waits_for_a_file(rank, slow, release):
    with session() as ranks:
        signal.signal(signal.SIGTERM, lambda *_: print("handler ran"))
        print("joined")
        if rank in slow:
            wait_until(release.exists)
        return ranks.allgather(rank)


QUICK_WARNINGS = {"DET_LITE_SLOW_RANK_WARNING": 0.2}


@pytest.mark.parametrize(("slow", "named"), [([1, 3], "ranks 1, 3."), ([0], "rank 0.")])
def test_slow_ranks_are_named_again_and_again(tmp_path, slow, named):
    with Ranks(waits_for_a_file, 4, slow, tmp_path / "go", env=QUICK_WARNINGS) as job:
        wait_until(lambda: job.output(0).count(f"in allgather() for {named}") >= 2, describe=job.output)
        (tmp_path / "go").touch()
        assert job.results() == [[0, 1, 2, 3]] * 4


def test_signal_handlers_run_while_the_chief_is_frozen_and_it_is_not_taken_for_dead(tmp_path):
    env = {**QUICK_WARNINGS, "DET_LITE_NETWORK_TIMEOUT": 1}
    with Ranks(waits_for_a_file, 2, [0], tmp_path / "go", env=env, machines=2) as job:
        job.wait_for("joined", 0)
        job.send(0, signal.SIGSTOP)
        job.wait_for("2 s in allgather() for rank 0, which does not answer", 1)
        job.send(1, signal.SIGTERM)
        job.wait_for("handler ran", 1)
        job.send(0, signal.SIGCONT)
        (tmp_path / "go").touch()
        assert job.results() == [[0, 1]] * 2


def test_ctrl_c_interrupts_a_wait_and_fails_the_others(tmp_path):
    with Ranks(waits_for_a_file, 3, [2], tmp_path / "go", env=QUICK_WARNINGS) as job:
        job.wait_for("in allgather() for rank 2.", 0)
        job.send(1, signal.SIGINT)
        assert isinstance(job.outcome(1).error, KeyboardInterrupt)
        (tmp_path / "go").touch()
        assert_others_failed(job.wait(), 1, "Rank 1 failed with KeyboardInterrupt")


def under_frequent_signals(rank):
    with session() as ranks:
        signal.signal(signal.SIGALRM, lambda *_: None)
        # Where the main thread blocks the signal, it interrupts the watcher thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM] if rank else [])
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        right = all(ranks.allgather(step) == [step] * 3 for step in range(300))
        right &= len(ranks.broadcast(bytes(5_000_000))) == 5_000_000
        signal.setitimer(signal.ITIMER_REAL, 0)
        return right


def test_signals_do_not_break_collectives():
    assert run_ranks(under_frequent_signals, 3) == [True] * 3


def holds_the_gil(rank, busy):
    with session() as ranks:
        if rank == busy:
            ctypes.PyDLL(None).sleep(3)
        # This fills the busy rank's socket buffer, which a TCP user timeout would take for a dead peer.
        return [len(part) for part in ranks.allgather(bytes(20_000_000))]


@pytest.mark.parametrize("busy", [0, 1])
@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_not_taken_for_dead(busy):
    env = {"DET_LITE_NETWORK_TIMEOUT": 1}
    assert run_ranks(holds_the_gil, 2, busy, machines=2, env=env) == [[20_000_000] * 2] * 2


def sends_to_an_absent_chief(rank, release):
    with session() as ranks:
        if rank == 0:
            wait_until(release.exists)
        ranks.gather(bytes(20_000_000))


def test_ctrl_c_interrupts_a_blocked_send(tmp_path):
    with Ranks(sends_to_an_absent_chief, 2, tmp_path / "go", env=QUICK_WARNINGS) as job:
        job.wait_for("in gather() for rank 0.", 0)
        job.send(1, signal.SIGINT)
        assert isinstance(job.outcome(1).error, KeyboardInterrupt)
        (tmp_path / "go").touch()
        assert_others_failed(job.wait(), 1, "Rank 1 failed with KeyboardInterrupt")


def closes_during_a_background_collective(rank):
    with concurrent.futures.ThreadPoolExecutor(1) as thread, contextlib.closing(detect()) as ranks:
        groups = ranks._groups
        if rank == 0:
            return wait_until(lambda: groups._communicators[0].ended)
        waiting = thread.submit(groups.background.allgather, "save()", None)
        wait_until(lambda: groups._communicators[0].channels[1].entered)
    return str(waiting.exception())


def test_closing_ends_another_threads_collective():
    message = run_ranks(closes_during_a_background_collective, 2)[1]
    assert message == "save() cannot be called after the DistributedContext was closed."


def forks_a_child(rank):
    with session() as ranks:
        if (child := os.fork()) == 0:
            with pytest.raises(RuntimeError, match="forked"):
                ranks.allgather(None)
            ranks._groups.abort(ValueError("not the rank's own error"))
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), ranks.allgather(rank)


def test_a_forked_child_can_neither_speak_for_its_rank_nor_end_it():
    assert run_ranks(forks_a_child, 2) == [(7, [0, 1])] * 2
