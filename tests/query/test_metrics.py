"""Every fast way to read metrics gives what reading all of the history gives."""

import contextlib
import math
import random

import numpy
import pytest

from determined_lite import core, open_run
from determined_lite._internal.query.metrics.columns import ColumnReader
from determined_lite._internal.query.metrics.rows import History
from determined_lite._internal.record import groups, history
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite.cli import _text
from determined_lite.cli._query import metrics as command
from tests.cli.support import det_lite
from tests.query import histories
from tests.support.training import restore, save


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


@pytest.fixture
def long_run(folder_storage):
    """Two attempts, with one early validation. The second attempt does 50 steps again."""
    for last in (400, 600):
        with (
            contextlib.suppress(histories.Crash),
            core.init(checkpoint_storage=folder_storage, run="job") as ctx,
        ):
            for step in range(restore(ctx) + 1, last + 1):
                ctx.train.report_training_metrics(step, {"loss": step})
                ctx.train.report_training_metrics(step, {"by": ctx.info.attempt})
                if step == 7:
                    ctx.train.report_validation_metrics(step, {"error": 0.5})
                    ctx.train.report_media(step, {"sample": "text"})
                if step == 350:
                    save(ctx, step)
            raise histories.Crash
    return folder_storage


def test_the_last_rows_and_a_rare_group_are_found_without_reading_the_rest(long_run, monkeypatch):
    store = Counting(long_run)
    monkeypatch.setattr(command, "open_store", lambda _: store)
    rolled_back = 20  # chunks, at most. Any of them could hold a late row for an earlier step.
    assert len(histories.chunk_files(long_run, "job")) > 5 * rolled_back
    assert det_lite("metrics", "job", "--last", "2", "--csv").stdout.splitlines() == [
        "run,group,steps_completed,loss,by,error",
        "job,training,599,599,2,",
        "job,training,600,600,2,",
        "job,validation,7,,,0.5",
    ]
    assert store.reads < rolled_back + 5
    for read in (lambda run: run.metrics("validation"), lambda run: run.media()):
        store.reads = 0
        assert len(read(open_run("job", store))) == 1 and store.reads <= 3


def test_a_stream_of_rows_reads_only_as_far_as_it_has_got(long_run):
    store = Counting(long_run)
    stored = History(RunLog(store, "job"))
    plan = stored.plan("training")
    stored.release()
    store.reads = 0
    rows = stored.stream(plan)
    assert next(rows)[2].metrics == {"loss": 1, "by": 1} and store.reads == 1
    assert [row.metrics["by"] for _, _, row in rows] == [1] * 349 + [2] * 250


def test_the_command_shows_steps_that_begin_again_in_aligned_columns(folder_storage, monkeypatch):
    monkeypatch.setattr(_text, "_LINES_AT_ONCE", 2)
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        for step, loss in [(1, 4), (2, 3), (1, 2), (2, 123456)]:
            ctx.train.report_training_metrics(step, {"loss": loss})
    assert det_lite("metrics", "job", "--storage", folder_storage).stdout.splitlines() == [
        "group     steps_completed    loss",
        "training                1       4",
        "training                2       3",
        "training                1       2",
        "training                2  123456",
    ]


def test_a_run_with_too_many_names_for_the_summaries_still_has_them_all(folder_storage, monkeypatch):
    monkeypatch.setattr(groups, "_MOST_NAMES", 5)
    monkeypatch.setattr(groups, "_MOST_GROUPS", 5)
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        for step in range(60):
            ctx.train.report_metrics("training", step, {f"at {step}": step})
            ctx.train.report_metrics(f"group {max(step, 40)}", step, {"loss": step})
            if step in (30, 59):
                save(ctx, step)
                stored = History(RunLog(FilesystemStore(folder_storage), "job"))
                assert stored.names("training") == [f"at {it}" for it in range(step + 1)]
                assert len(stored.groups) == max(step, 40) - 38
                assert [row.steps_completed for _, _, row in stored.last("training", 2, ["at 3"])] == [3]
    assert max(path.stat().st_size for path in histories.chunk_files(folder_storage, "job")) < 1000
