"""Tests metrics that storage accepts late, or only in small pieces."""

import pathlib

import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.record import history
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.training import make_run, save


def stored_steps(storage):
    return [row["steps_completed"] for row in open_run("job", storage).metrics(all_attempts=True)]


def test_metrics_that_missed_their_commit_follow_it_at_once(folder_storage):
    class BackJustInTime(FilesystemStore):
        is_away = True

        def put(self, key, data):
            if self.is_away and "/metrics/" in key:
                raise errors.StorageError("away")
            super().put(key, data)

        def create(self, key, data):
            self.is_away &= b'"type":"commit"' not in data
            return super().create(key, data)

    with core.init(checkpoint_storage=BackJustInTime(folder_storage), run="job") as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1})
        save(ctx, 1)
        assert stored_steps(folder_storage) == [1]


@pytest.mark.parametrize("lands", [False, True], ids=["refused", "reply lost"])
def test_new_metrics_need_only_their_own_room_and_are_stored_once(folder_storage, lands):
    class NearlyFull(FilesystemStore):
        def put(self, key, data):
            if lands or len(data) < 300:
                super().put(key, data)
            if len(data) >= 300:
                raise errors.StorageError("full")

    make_run(folder_storage, [])
    writer, failures = history.HistoryWriter(NearlyFull(folder_storage), "job", 1), 0
    for step in range(20):
        writer.add(MetricRow("training", step, 0.0, {"loss": 1}, None))
        try:
            writer.flush()
        except errors.StorageError:
            failures += 1
            writer.flush()
    assert failures and stored_steps(folder_storage) == list(range(20))

    chunks = sorted(pathlib.Path(folder_storage, ".det-lite/runs/job/attempts/1/metrics").iterdir())
    chunks[1].unlink()
    left = stored_steps(folder_storage)
    assert left == sorted(set(left)) and len(left) < 20 and (left[0], left[-1]) == (0, 19)
