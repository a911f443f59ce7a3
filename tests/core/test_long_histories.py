import threading

import pytest

from determined_lite import core, open_run
from determined_lite._internal.query.overview import overviews
from determined_lite._internal.storage.stores.filesystem import FilesystemStore


def test_the_best_validation_is_found_without_reading_the_whole_history(folder_storage):
    class Counting(FilesystemStore):
        reads = 0

        def get(self, key, *arguments, **options):
            self.reads += "/metrics/" in key
            return super().get(key, *arguments, **options)

    with pytest.raises(ZeroDivisionError), core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        for step in range(1, 3001):
            ctx.train.report_validation_metrics(step, {"loss": 0.5 if step == 7 else 1, "text": "x" * 1000})
        ctx.checkpoint.save({"numbers": []}, 3000).wait()
        ctx.train.report_validation_metrics(3001, {"loss": 0.1})
        1 / 0  # noqa: B018
    store = Counting(folder_storage)
    with core.init(checkpoint_storage=store, run="job") as ctx:
        ctx.checkpoint.resume({"numbers": []})
        store.reads = 0
        assert ctx.train.get_experiment_best_validation() == 0.5 and store.reads <= 3
        ctx.train.report_validation_metrics(3001, {"loss": 0.4})
        assert ctx.train.get_experiment_best_validation() == 0.4


def test_steps_that_start_again_hide_no_row(folder_storage):
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        for epoch in range(2):
            for batch in (1, 2):
                ctx.train.report_training_metrics(batch, {"loss": epoch})
        ctx.train.report_training_metrics(1, {"late": True})
    rows = [tuple(row.values()) for row in open_run("job", folder_storage).metrics()]
    assert rows == [(0, 1), (0, 2), (1, 1, True), (1, 2)]


def test_a_summary_has_no_arrays_and_outlasts_a_reopening(folder_storage):
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        ctx.train.report_training_metrics(3, {"loss": 0.5, "predictions": [1, 2]})
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        ctx.train.set_metadata({"tags": ["paper"]})
    [summary] = overviews(FilesystemStore(folder_storage))
    assert (summary.steps_completed, summary.metrics) == (3, {"training": {"loss": 0.5}})


def test_an_integer_too_long_for_json_is_refused_by_its_own_call(folder_storage):
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        with pytest.raises(ValueError, match="digits"):
            ctx.train.report_training_metrics(1, {"count": 10**4300})
        ctx.train.report_validation_metrics(1, {"count": 10**4300 - 1})
    assert open_run("job", folder_storage).metrics("validation")[0]["count"] == 10**4300 - 1


def test_storage_that_hangs_does_not_hold_up_a_fast_loop(folder_storage):
    released = threading.Event()

    class Hanging(FilesystemStore):
        def put(self, key, data):
            if "/metrics/" in key:
                released.wait()
            super().put(key, data)

    with core.init(checkpoint_storage=Hanging(folder_storage), run="job", tensorboard_mode="MANUAL") as ctx:
        for step in range(15_000):
            ctx.train.report_training_metrics(step, {"loss": 1.0})
        released.set()
    assert len(open_run("job", folder_storage).metrics()) == 15_000
