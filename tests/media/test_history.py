"""Media follow the run through resumes, rewinds, forks, ranks and removal."""

import subprocess
import sys

import pytest

from determined_lite import core, errors, list_media, list_runs, open_run
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.cli.support import det_lite
from tests.frameworks.forking import ROOT
from tests.media.support import marks, report, shown_marks, steps, train
from tests.support.ranks import run_ranks
from tests.support.training import files_under, save


def test_media_roll_back_and_follow_a_rewind_and_its_undoing(tmp_path):
    train(tmp_path, 5, 1, [1, 2])
    train(tmp_path, 4, 2, [4])
    whole = {1: 1, 2: 1, 3: 2, 4: 2}
    assert marks(tmp_path) == whole and shown_marks(tmp_path) == [*whole.items()]
    assert [row["steps_completed"] for row in open_run("job", tmp_path).metrics()] == [1, 2, 3, 4]

    det_lite("rewind", "job@1", "--yes", "--storage", tmp_path)
    assert marks(tmp_path) == {1: 1} and shown_marks(tmp_path) == [(1, 1)]
    det_lite("rewind", "job@4", "--yes", "--storage", tmp_path)
    assert marks(tmp_path) == whole and shown_marks(tmp_path) == [*whole.items()]


def test_a_fork_owns_its_media_and_removal_leaves_none(tmp_path):
    train(tmp_path, 3, 1, [2, 3])
    train(tmp_path, 4, 2, [4], run="child", fork="job@2")
    det_lite("gc", "--remove", "job", "--yes", "--storage", tmp_path)
    whole = {1: 1, 2: 1, 3: 2, 4: 2}
    assert marks(tmp_path, "child") == whole and shown_marks(tmp_path, "child") == [*whole.items()]
    det_lite("gc", "--remove", "child", "--yes", "--storage", tmp_path)
    assert not [path for path, data in files_under(tmp_path).items() if "media" in path or b"PNG" in data]


def test_in_a_bucket(moto_storage):
    train(moto_storage, 3, 1, [1])
    train(moto_storage, 2, 2, [2])
    train(moto_storage, 3, 3, [], run="child", fork="job@2")
    assert (marks(moto_storage), marks(moto_storage, "child")) == ({1: 1, 2: 2}, {1: 1, 2: 2, 3: 3})


def test_media_that_cannot_be_stored_yet_cost_no_checkpoint_or_metric(tmp_path, monkeypatch, caplog):
    put = FilesystemStore.put

    def full(self, key, data):
        if "/media/" in key:
            raise errors.StorageError("the disk is full")
        put(self, key, data)

    with core.init(checkpoint_storage=tmp_path, run="job") as ctx:
        with monkeypatch.context() as patch:
            patch.setattr(FilesystemStore, "put", full)
            steps(ctx, 1, 7, [1])
            run = open_run("job", tmp_path)
            assert (len(run.checkpoints()), len(run.metrics()), run.media()) == (1, 1, [])
    assert marks(tmp_path) == {1: 7} and "the disk is full" in caplog.text


def pipeline(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        for step in (1, 2):
            report(ctx, step, rank + 1)
            if rank == 1:
                ctx.train.report_media(step, {"last stage": "é" * 50_000})
            ctx.preempt.should_preempt()


def test_each_name_comes_from_the_lowest_rank_that_reports_it(tmp_path):
    run_ranks(pipeline, 2, tmp_path)
    assert marks(tmp_path) == {1: 1, 2: 1}
    assert [it.read() for it in open_run("job", tmp_path).media("last stage")] == ["é" * 50_000] * 2


def test_on_a_master_media_go_to_the_storage_and_roll_back(fake_master, caplog):
    storage = fake_master.storage
    with fake_master.task(), core.init() as ctx:
        name = ctx.info.run_name
    assert list_media(name, storage) == []
    with fake_master.task(), core.init() as ctx:
        steps(ctx, 5, 1, [])
    with fake_master.task(), core.init() as ctx:
        steps(ctx, 2, 2, [2])
        assert marks(storage, name) == {1: 2, 2: 2}
        report(ctx, 3, 2)
        report(ctx, 4, 2)
    with fake_master.task(), core.init() as ctx:
        steps(ctx, 3, 3, [])
        save(ctx, 3)
    assert marks(storage, name) == {1: 2, 2: 2, 3: 3}
    assert "picture" in det_lite("media", name, "--storage", storage).stdout
    assert any(b"media/picture" in data for path, data in files_under(storage).items() if "tfevents" in path)
    assert all(row.keys() == {"loss", "steps_completed"} for row in fake_master.metrics())
    assert list_runs(storage) == [] and "Leaving out" not in caplog.text


@pytest.mark.slow
def test_a_kill_at_any_operation_loses_no_media_of_a_checkpoint(tmp_path):
    command = [sys.executable, "-m", "tests.media.crashing", tmp_path]
    assert "resumed at [0, 1]" in subprocess.check_output(command, cwd=ROOT, text=True)
