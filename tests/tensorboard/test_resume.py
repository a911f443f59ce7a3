"""After a crash and a resume, TensorBoard's own loaders show each step once."""

import contextlib
import signal

import pytest

from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.tensorboard.session import EventSession
from tests.support.processes import Job, write_script
from tests.tensorboard.support import Bucket, PythonLoaders, Server, UserWriter, curves, points, row

LOSS = "Determined/loss"


def begin(store, attempt, after=None, reported=(), rank=0):
    session = EventSession(store, "trial", attempt=attempt, rank=rank, automatic=True)
    session.resume_after(after, frozenset(reported))
    return session


def train(session, steps, value):
    for step in steps:
        session.report(row(step, {"loss": value}))


def crash(session):
    session.sync()
    session.discard()


@pytest.mark.slow
def test_every_loader_shows_each_step_once_live_and_afterwards(tmp_path):
    logdir = tmp_path / "logs"
    logdir.mkdir()
    stores = {"folder": FilesystemStore(logdir / "folder"), "bucket": Bucket(logdir / "bucket")}
    views = [(f"{name}/trial", tag) for name in stores for tag in (LOSS, "mine")]
    views += [(f"{name}/trial/eval", "mine") for name in stores]
    live = {}
    expected = []
    with Server(logdir, tmp_path) as server:
        for attempt, after, stops in [(1, None, [70, 150]), (2, 100, [120, 200]), (3, 180, [190])]:
            expected = expected[:after]
            with contextlib.ExitStack() as stack:
                sessions = [begin(store, attempt, after) for store in stores.values()]
                for session in sessions:
                    stack.callback(crash, session)
                writers = [
                    stack.enter_context(UserWriter(session.path / folder))
                    for session in sessions
                    for folder in ("", "eval")
                ]
                for stop in stops:
                    steps = range(len(expected) + 1, stop + 1)
                    expected += points(steps, attempt)
                    for writer in writers:
                        writer.add("mine", attempt, steps)
                    for session in sessions:
                        train(session, steps, attempt)
                        session.sync()
                    for run, tag in views:
                        assert live.setdefault(run, PythonLoaders(logdir / run)).curves()[tag] == expected
                        assert curves(logdir / run)[tag] == expected
                        server.wait_for(run, tag, expected)
        assert expected == points(range(1, 101), 1) + points(range(101, 181), 2) + points(range(181, 191), 3)

        # A run that appears all at once is read as by a server that was started afterwards.
        for name in stores:
            (logdir / name).rename(logdir / f"{name}-afterwards")
        for run, tag in views:
            server.wait_for(run.replace("/", "-afterwards/", 1), tag, expected)


@pytest.mark.slow
def test_a_killed_job_with_an_unflushed_summary_writer_leaves_no_hole(tmp_path, root):
    script = write_script(
        tmp_path / "job.py",
        """
        import os, signal, sys, time
        from torch.utils.tensorboard import SummaryWriter
        from determined_lite._internal.record.history import MetricRow
        from determined_lite._internal.storage.stores.filesystem import FilesystemStore
        from determined_lite._internal.tensorboard.session import EventSession

        session = EventSession(FilesystemStore(sys.argv[1]), "trial", attempt=1, rank=0, automatic=True)
        session.start()
        writer = SummaryWriter(session.path)
        for step in range(1, 101):
            session.report(MetricRow("training", step, time.time(), {"loss": 1}, None))
            writer.add_scalar("mine", 1, step)
        session.sync()
        os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    with Job(tmp_path, script, root) as job:
        assert job.wait() == -signal.SIGKILL, job.output
    assert curves(root / "trial") == {LOSS: points(range(1, 101), 1), "mine": points(range(1, 101), 1)}


def test_values_at_the_checkpoints_own_step_survive_and_are_not_repeated(store, root):
    first = begin(store, 1)
    train(first, range(1, 16), 1)
    first.report(row(10, {"a": 1}, "validation"))
    crash(first)
    second = begin(store, 2, 10, [("training", "loss"), ("validation", "a")])
    second.report(row(10, {"a": 2, "b": 2}, "validation"))
    second.report(row(11, {"a": 2}, "validation"))
    train(second, [10, 11], 2)
    second.close()
    assert curves(root / "trial") == {
        LOSS: [*points(range(1, 11), 1), (11, 2)],
        "Determined/val_a": [(10, 1), (11, 2)],
        "Determined/val_b": [(10, 2)],
    }


def test_steps_that_count_from_zero_or_count_epochs_show_once(store, root):
    for attempt, after in [(1, None), (2, 10)]:
        session = begin(store, attempt, after)
        with UserWriter(session.path) as writer:
            for step in range((after or 0) + 5, 21, 5):
                session.report(row(step, {"loss": 9, "rate": attempt}, batches=[{"loss": attempt}] * 5))
                writer.add("by_epoch", attempt, [step // 5])
        crash(session)
    assert curves(root / "trial") == {
        LOSS: points(range(10), 1) + points(range(10, 20), 2),
        "Determined/rate": [(5, 1), (10, 1), (15, 2), (20, 2)],
        "by_epoch": [(1, 1), (2, 1), (3, 2), (4, 2)],
    }


@pytest.mark.parametrize("validates_first", [False, True])
def test_a_script_that_ignores_its_resume_point_starts_its_curves_over(store, root, validates_first):
    first = begin(store, 1)
    train(first, range(1, 16), 1)
    first.report(row(10, {"a": 1}, "validation"))
    crash(first)
    second = begin(store, 2, 10, [("training", "loss")])
    if validates_first:
        second.report(row(0, {"b": 2}, "validation"))
        second.sync()
    train(second, range(1, 13), 2)
    second.close()
    baseline = {"Determined/val_b": [(0, 2)]} if validates_first else {}
    assert curves(root / "trial") == {LOSS: points(range(1, 13), 2), **baseline}


def test_the_latest_resume_point_counts(store, root):
    first = begin(store, 1)
    train(first, range(1, 16), 1)
    crash(first)
    second = begin(store, 2, 5)
    second.sync()
    second.resume_after(10)
    train(second, range(11, 15), 2)
    second.resume_after(12)
    train(second, [13], 3)
    second.close()
    assert curves(root / "trial")[LOSS] == [*points(range(1, 11), 1), (11, 2), (12, 2), (13, 3)]


@pytest.mark.parametrize("after", [None, 10])
def test_an_attempt_that_writes_nothing_still_hides_abandoned_points(store, root, after):
    first, worker = begin(store, 1), begin(store, 1, rank=1)
    train(first, range(1, 16), 1)
    for folder in (first.path / "eval", worker.path):
        with UserWriter(folder) as writer:
            writer.add("mine", 1, range(1, 16))
    crash(first)
    crash(worker)
    begin(store, 2, after).close()
    for folder, tag in [("", LOSS), ("eval", "mine"), ("rank-1", "mine")]:
        assert curves(root / "trial" / folder) == ({tag: points(range(1, 11), 1)} if after else {})


def test_a_stale_attempts_late_records_come_before_its_successors(store, root):
    stale = begin(store, 9)
    successor = begin(store, 10, 3)
    train(successor, [4, 5], 2)
    successor.close()
    for steps in ([1, 2, 3, 4], [5, 6]):
        train(stale, steps, 1)
        stale.sync()
    stale.discard()
    assert curves(root / "trial")[LOSS] == points([1, 2, 3], 1) + points([4, 5], 2)


def test_half_a_record_left_by_a_kill_does_not_hide_the_next_attempt(root):
    first = begin(FilesystemStore(root), 1)
    train(first, range(1, 6), 1)
    crash(first)
    [path] = (root / "trial").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    second = begin(FilesystemStore(root), 2, 3)
    train(second, [4, 5], 2)
    second.close()
    assert curves(root / "trial")[LOSS] == points([1, 2, 3], 1) + points([4, 5], 2)


def test_a_writers_own_restart_marker_spares_the_reported_metrics(store, root):
    session = begin(store, 1)
    train(session, range(1, 6), 1)
    with UserWriter(session.path) as writer:
        writer.purge(2)
        writer.add("mine", 1, [2, 3])
    session.close()
    assert curves(root / "trial") == {LOSS: points(range(1, 6), 1), "mine": points([2, 3], 1)}
