"""The parts of the query layer that the page has brought."""

import shutil
import time
import types

import numpy
import pytest

from determined_lite import open_run
from determined_lite._internal.query.watching import output, watcher as watching
from determined_lite._internal.query.watching.curves import View, downsample
from determined_lite._internal.query.watching.watcher import RunWatcher
from determined_lite._internal.record.output import OutputBuffer, OutputWriter
from tests.support.faulty_front import FaultyFront
from tests.ui.support import train


@pytest.fixture
def poll(monkeypatch):
    """Polls a watcher as an open page does, without waiting between the polls."""
    now = [0.0]
    monkeypatch.setattr(watching, "time", types.SimpleNamespace(time=time.time, monotonic=lambda: now[0]))

    def poll(watcher, everything=False):
        now[0] += watcher.poll_seconds
        watcher.poll(everything=everything).join()
        return {run.overview.name: run.overview for run in watcher.runs()}

    return poll


def test_downsampling_keeps_spikes_ends_and_what_is_not_finite():
    x, y = numpy.arange(1_000_000), numpy.random.default_rng(0).random(1_000_000)
    spikes = {7: 90, 123_457: -40, 123_458: 1e300, 500_001: 30, 999_998: 8}
    y[[*spikes]] = [*spikes.values()]
    y[500_000], y[700_000:750_000] = numpy.nan, numpy.inf
    points = downsample(x, y, View())
    kept = dict(zip(points.x, points.y, strict=True))
    assert len(kept) <= 1010 and points.x == sorted(kept) and {0, 999_999} <= kept.keys()
    assert spikes.items() <= kept.items() and kept[500_000] is None
    assert all(value is None or value == y[step] for step, value in kept.items())
    assert points.mean[len(kept) // 3] == pytest.approx(0.5, abs=0.05)
    assert downsample(x, y, View(start=10.5, end=20)).x == [*range(10, 22)]
    assert downsample(x % 1000, y, View()).y.count(1e300) == 1  # steps that begin again
    assert downsample(x[:0], y[:0], View()).x == []
    assert {*downsample(x * 0, y, View()).y} >= {1e300, -40}


def test_the_watcher_sees_new_changed_and_replaced_runs(tmp_path, poll):
    watcher = RunWatcher(storage := tmp_path / "runs")
    assert poll(watcher) == {} and not storage.exists()
    train(storage, "lm", crash_at=15)
    assert poll(watcher)["lm"].state == "failed"
    earlier = watcher.run("lm")
    train(storage, "lm", steps=20)
    open_run("lm", storage).annotate(add_tags="best")
    assert (poll(watcher)["lm"].state, poll(watcher)["lm"].tags) == ("completed", ["best"])
    assert len(earlier.log.state.attempts) == 1 and earlier.revision != watcher.run("lm").revision
    shutil.rmtree(storage)
    train(storage, "lm", steps=1, lr=0.5)
    assert poll(watcher)["lm"].hparams["lr"] == 0.5
    shutil.rmtree(storage)
    assert poll(watcher) == {}


@pytest.mark.slow
def test_an_idle_bucket_gets_few_requests_and_an_outage_is_named(
    moto_server, moto_storage, monkeypatch, poll
):
    for number in range(6):
        train(moto_storage, f"run-{number}", steps=1)
    with FaultyFront(moto_server) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
        monkeypatch.setenv("DET_LITE_STORAGE_RETRY_SECONDS", "0.01")
        watcher = RunWatcher(moto_storage)
        assert len(poll(watcher)) == 6
        open_run("run-2", moto_storage).annotate(note="from elsewhere")
        assert [poll(watcher)["run-2"].note for _ in range(5)][-1] == "from elsewhere"
        for _ in range(6):
            front.requests.clear()
            poll(watcher)
            assert len(front.requests) <= 7
        open_run("run-3", moto_storage).annotate(note="at once")
        assert poll(watcher, everything=True)["run-3"].note == "at once"
        with front.outage():
            assert len(poll(watcher)) == 6 and "s3://" in watcher.table().error
        poll(watcher)
        assert watcher.table().error is None


def test_output_is_read_in_pieces_that_join_and_is_searched_whole(tmp_path):
    train(tmp_path, "lm", steps=1)
    log, buffer = RunWatcher(tmp_path).run("lm").log, OutputBuffer()
    writer, lines = OutputWriter(log.store, "lm", 1, 0), [f"líne {number}" for number in range(40_000)]
    buffer.add("\n".join([*lines, "\x1b[1m10%\r20%"]).encode())
    writer.flush(buffer)
    tail = piece = output.read_piece(log, 1, 0, None, None)
    found = tail.lines
    assert tail.start > 0 and (tail.unfinished_line, tail.is_finished) == ("20%", False)
    while piece.start:
        piece = output.read_piece(log, 1, 0, max(piece.start - 100_001, 0), piece.start)
        found = piece.lines + found
    assert found == lines
    buffer.add(b"\r100%\r\n\x1b[38:5:2m\x1b]8;;file:///a\x1b\\bye\x1b]8;;\x07\x1b(B\x1b[m")
    writer.close(buffer)
    rest = output.read_piece(log, 1, 0, tail.end, None)
    assert (rest.lines, rest.is_finished) == (["100%", "bye"], True)
    assert output.find_lines(log, 1, 0, "LÍNE 39999") == ([(40_000, "líne 39999")], 1)
    assert output.find_lines(log, 1, 0, "líne").total == 40_000
