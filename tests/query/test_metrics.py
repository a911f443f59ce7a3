"""Every fast way to read metrics gives what reading all of the history gives."""

import math
import random

import numpy
import pytest

from determined_lite import core, open_run
from determined_lite._internal.query.metrics.columns import ColumnReader
from determined_lite._internal.query.metrics.rows import History
from determined_lite._internal.record import history
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.query import histories
from tests.support.training import save


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(history, "_CHUNK_BYTES", 500)
    monkeypatch.setattr(history, "_ROWS_AT_ONCE", 3)


class Counting(FilesystemStore):
    reads = 0

    def get(self, key, *arguments, **options):
        self.reads += "/metrics/" in key
        return super().get(key, *arguments, **options)


def as_float(value):
    if not isinstance(value, int | float):
        return math.nan
    return -math.inf if value == -(10**400) else float(value)


def text(rows):
    """NaN equals itself as text."""
    return [repr(sorted(row.items())) for row in rows]


def check_columns(columns, rows, names, fixed):
    expected = {key: [row[key] for row in rows] for key in fixed}
    for name in names:
        heading = f"metrics.{name}" if name in fixed else name
        expected[heading] = [as_float(row["values"].get(name)) for row in rows]
    numpy.testing.assert_equal(columns, {name: numpy.array(values) for name, values in expected.items()})


def check_group(store, name, group, all_attempts, rng):
    rows = histories.plain_rows(store, name, group, all_attempts)
    run, stored = open_run(name, store), History(RunLog(store, name), all_attempts=all_attempts)
    if group not in stored.groups:
        assert not rows
        return
    fixed = ["steps_completed", "time"] + ["attempt", "abandoned"] * all_attempts
    dicts = [row["values"] | {key: row[key] for key in fixed if key != "time"} for row in rows]
    assert text(run.metrics(group, all_attempts=all_attempts)) == text(dicts)

    known = stored.names(group)
    assert set(known) >= {name for row in rows for name in row["values"]} - {"batch_metrics"}
    check_columns(run.metric_columns(group, all_attempts=all_attempts), rows, known, fixed)
    everything = [*stored.rows(group)]
    assert repr([*stored.stream(stored.plan(group))]) == repr(everything)
    assert repr(stored.last(group, 3)) == repr(everything[-3:])
    for count in (1, 2)[: len(known)]:
        names = rng.sample(known, count)
        having = [row for row in rows if row["values"].keys() & names]
        check_columns(run.metric_columns(group, names, all_attempts=all_attempts), having, names, fixed)
        last = [entry for entry in everything if entry[2].metrics.keys() & names][-count:]
        assert repr(stored.last(group, count, names)) == repr(last)


@pytest.mark.parametrize("seed", range(16))
def test_all_readers_agree_on_a_random_history(folder_storage, seed):
    rng = random.Random(seed)
    name = histories.make_history(folder_storage, rng)
    for path in histories.chunk_files(folder_storage, name):
        if seed % 4 == 1 or (seed % 4 == 2 and rng.random() < 0.3):
            histories.as_first_release(path)
        if seed % 3 == 2 and rng.random() < 0.15:
            histories.damage(path, rng)
    store = FilesystemStore(folder_storage)
    store.parallel_requests = 4 if seed % 5 == 0 else 1  # as on a bucket
    for group in histories.GROUPS:
        for all_attempts in (False, True):
            check_group(store, name, group, all_attempts, rng)


def test_a_live_run_is_polled_by_reading_only_what_is_new(folder_storage):
    store = Counting(folder_storage)
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        log = RunLog(store, "job")
        reader = ColumnReader(log, "training", ["loss"])
        for steps in (range(1, 201), range(201, 202), range(202, 210)):
            for step in steps:
                ctx.train.report_training_metrics(step, {"loss": step / 2})
            save(ctx, step)
            log.refresh()
            store.reads = 0
            assert reader.read(History(log))["loss"].tolist() == [it / 2 for it in range(1, step + 1)]
            assert store.reads > 10 if steps[0] == 1 else store.reads <= 3


def test_a_misspelt_name_is_refused_and_one_that_may_yet_come_is_empty(folder_storage):
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1})
        save(ctx, 1)
        run = open_run("job", folder_storage)
        assert run.metric_columns(names="loss")["loss"].tolist() == [1.0]
        assert [len(column) for column in run.metric_columns(names=["accuracy"]).values()] == [0, 0, 0]
        with pytest.raises(ValueError, match="Did you mean 'loss'"):
            run.metric_columns(names=["los"])
        with pytest.raises(ValueError, match="no metric group 'train'"):
            run.metric_columns("train")
        with pytest.raises(TypeError, match="strings"):
            run.metric_columns(names=[1])
    with pytest.raises(ValueError, match=r"no training metric 'accuracy'\. It has 'loss'"):
        run.metric_columns(names=["accuracy"])
