"""Tests the commands runs, show, metrics, logs and checkpoints."""

import csv
import io
import json
import math
import os
import pathlib
import subprocess

import pytest

from determined_lite import core, open_run
from determined_lite._internal.record import trackers
from determined_lite._internal.record.output import CHUNK, OutputBuffer, OutputWriter
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _text
from determined_lite.cli._query import plot
from tests.cli.support import COMMAND, as_json, det_lite, supervised
from tests.support.processes import Job
from tests.support.training import files_under, make_run, save

HOSTILE = "\x1b[2J\x1b]0;title\x07[red]x[/red]\r\u202e\x9b"


@pytest.mark.slow
def test_a_run_that_crashed_twice_is_shown_as_it_happened(storage, tmp_path):
    with supervised(tmp_path, "--crash", 14, 27) as job:
        assert job.wait() == 0, job.output
    trackers.remember(RunLog(open_store(), "job"), "links", {"W&B": {"url": "http://127.0.0.1/r", "id": "r"}})
    before = files_under(pathlib.Path(storage))

    shown = as_json("show", "j")
    timeline = [(a["state"], a["first_step"], a["last_step"], a["steps_redone"]) for a in shown["attempts"]]
    assert timeline == [("failed", 0, 14, 4), ("failed", 10, 27, 7), ("completed", 20, 30, 0)]
    assert shown["steps_redone"] == 11
    assert 0 < shown["save_seconds"] < sum(attempt["seconds"] for attempt in shown["attempts"])
    text = det_lite("show", "job").stdout
    for expected in ("RuntimeError: crash at 27", "train.py --crash 14 27", "http://127.0.0.1/r", "10-27"):
        assert expected in text

    rows = as_json("metrics", "job")
    assert [row["steps_completed"] for row in rows] == list(range(1, 31))
    assert [row["metrics"]["by"] for row in rows] == [1] * 10 + [2] * 10 + [3] * 10
    everything = csv.DictReader(io.StringIO(det_lite("metrics", "job", "--all-attempts", "--csv").stdout))
    abandoned = [int(row["steps_completed"]) for row in everything if row["abandoned"] == "True"]
    assert abandoned == [*range(11, 15), *range(21, 28)]
    chart = det_lite("metrics", "job", "--plot", "--all-attempts", "-m", "loss").stdout
    assert chart.startswith("loss (training)") and "+ job, attempt 3" in chart and "\x1b" not in chart

    output = det_lite("logs", "job").stdout
    marks = [
        "--- attempt 1 ---",
        "crash at 14",
        "--- attempt 2 ---",
        "crash at 27",
        "attempt 3 begins after 20",
    ]
    assert sorted(marks, key=output.index) == marks
    assert files_under(pathlib.Path(storage)) == before


def test_every_store_is_listed_read_and_collected(each_storage, tmp_path):
    with core.init(run="job", hparams={"optimizer": {"lr": 0.1}}) as ctx:
        for step in (1, 2, 3):
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            ctx.train.report_validation_metrics(step, {"accuracy": [0.2, 0.9, 0.5][step - 1]})
            save(ctx, step)
        ctx.train.report_progress(0.75)

    row = det_lite("runs").stdout.splitlines()[1].split()
    assert row[:4] + row[-2:] == ["job", "completed", "3", "75%", "loss=0.333333", "val_accuracy=0.5"]
    det_lite("checkpoints", "download", "job@2", tmp_path / "out")
    assert (tmp_path / "out" / "step").read_text() == "2"
    result = as_json("gc", "--keep-best", 1, "--metric", "accuracy", "--larger-is-better", "--yes")
    assert [item["step"] for item in result["deleted"]] == [1]
    assert not list(open_store().list(result["deleted"][0]["id"]))


def test_runs_filters_and_leaves_out_what_it_cannot_read(storage):
    assert "no runs" in det_lite("runs").stderr
    for name in ("good", "bad", "again"):
        make_run(storage, [5], name)
    pathlib.Path(storage, ".det-lite/runs/bad/log/0000000000.json").write_text('{"format":999}')
    pathlib.Path(storage, ".det-lite/runs/bad/snapshot.json").unlink(missing_ok=True)
    with core.init(run="again"):
        result = det_lite("runs", "--json")
        assert "Leaving out run 'bad'" in result.stderr
        listed = [(run["name"], run["state"], run["steps_completed"]) for run in json.loads(result.stdout)]
        assert listed == [("good", "completed", 5), ("again", "running", 5)]
        assert [run["name"] for run in as_json("runs", "--state", "running")] == ["again"]


def test_users_text_stays_text(storage):
    name = "=[bold]run"
    with pytest.raises(RuntimeError):
        with core.init(run=name, hparams={HOSTILE: HOSTILE, "password": "hunter2"}) as ctx:
            values = {HOSTILE: 1.5, "=1+1": "@SUM(A1);=2", "run": -2, "low": -math.inf, "odd": math.nan}
            ctx.train.report_training_metrics(1, values)
            ctx.train.report_validation_metrics(1, {HOSTILE: 1.0})
            ctx.train.set_status(HOSTILE)
            save(ctx, 1)
            raise RuntimeError(HOSTILE)
    det_lite("checkpoints", "pin", f"{name}@latest", "--reason", HOSTILE)

    for arguments in (
        ["runs"],
        ["show", name],
        ["metrics", name],
        ["metrics", name, "--plot"],
        ["checkpoints", name],
    ):
        raw = det_lite(*arguments).stdout
        assert raw.replace("\n", "").isprintable() and "\\x1b[2J" in raw and "[red]x[/red]" in raw
        assert "hunter2" not in raw
    heading, row, _ = csv.reader(io.StringIO(det_lite("metrics", name, "--csv").stdout))
    assert heading[4:] == ["'=1+1", "metrics.run", "low", "odd"]
    assert [row[0], *row[4:6]] == ["'=[bold]run", "'@SUM(A1);'=2", "-2"] and float(row[6]) == -math.inf
    exact = as_json("metrics", name, "-g", "training")[0]["metrics"]
    assert exact[HOSTILE] == 1.5 and exact["odd"] is None


def test_logs_joins_chunks_labels_machines_and_disarms_escapes(storage):
    make_run(storage, [])
    first = b"x" * (CHUNK - 1) + "\u00e9\n10%\r20%\r\n\x1b[31mred\x1b[0m \x1b]0;t\x07\nend".encode()
    for node, data in enumerate([first, b"other \xff\n"]):
        buffer = OutputBuffer()
        buffer.add(data)
        OutputWriter(open_store(), "job", 1, node).close(buffer)

    lines = det_lite("logs", "job", "--attempt", 1).stdout.splitlines()
    assert lines[0].endswith("xx\u00e9")
    assert lines[1:] == [
        *("[node 0] 10%", "[node 0] 20%", "[node 0] red \\x1b]0;t\\x07"),
        *("[node 1] other \\xff", "[node 0] end"),
    ]
    assert subprocess.check_output([*COMMAND, "logs", "job", "--raw", "--node", "0"]) == first
    assert as_json("logs", "job", "--node", 1) == {"attempt": 1, "node": 1, "line": "other \\xff"}


def test_logs_takes_a_long_run_of_carriage_returns_for_one_line_end(storage):
    make_run(storage, [])
    buffer = OutputBuffer()
    buffer.add(b"one" + b"\r" * (20 * CHUNK) + b"two\r\r\n\nthree")
    OutputWriter(open_store(), "job", 1, 0).close(buffer)
    assert det_lite("logs", "job", "--attempt", 1).stdout == "one\ntwo\n\nthree\n"


@pytest.mark.slow
def test_following_logs_crosses_a_restart_and_ends_with_the_run(storage, tmp_path):
    with supervised(tmp_path, "--hold", 5, "--crash", 14) as job:
        job.wait_for("holding")
        with Job(tmp_path, "logs", "job", "-f", command=COMMAND) as follower:
            follower.wait_for("holding")
            (tmp_path / "go").touch()
            assert follower.wait() == job.wait() == 0
            assert follower.output == det_lite("logs", "job").stdout
            assert "attempt 2 begins after 10" in follower.output


def test_checkpoints_are_verified_pinned_and_downloaded_by_a_prefix(storage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = make_run(storage, [1, 2])
    det_lite("checkpoints", "pin", first[:8], "--reason", "paper")
    make_run(storage, [], "tuned", warm_start=first)
    listed = as_json("checkpoints", "job")
    assert [entry["pins"] for entry in listed] == [["by hand: paper", "warm start of run tuned"], []]
    assert as_json("checkpoints", "unpin", first)["pins"] == ["warm start of run tuned"]
    det_lite("checkpoints", "unpin", first, "--all")
    assert not open_run("job").checkpoints()[0].pinned

    assert as_json("checkpoints", "verify", second[:8])["verified"]
    (tmp_path / second).mkdir()
    (tmp_path / second / "step").write_text("mine")
    assert "--overwrite" in det_lite("checkpoints", "download", second, expect=1).stderr
    assert files_under(tmp_path / second) == {"step": b"mine"}
    det_lite("checkpoints", "download", second, "--overwrite")
    assert files_under(tmp_path / second) == files_under(pathlib.Path(storage, second))

    pathlib.Path(storage, second, "step").write_text("7")
    assert "step of checkpoint" in det_lite("checkpoints", "verify", "job@latest", expect=1).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["show", "train"], 2, "fits more than one run: train-a, train-b"),
        (["show", "absent"], 1, "There is no run 'absent'"),
        (["logs", "../x"], 2, "not a valid run name"),
        (["metrics", "train-a", "-m", "los"], 1, "No metric 'los'"),
        (["checkpoints", "verify", "train-a@9"], 1, "at step 9. The nearest are at 1, 2."),
        (["checkpoints", "verify", "zz"], 1, "There is no checkpoint 'zz'"),
        (["checkpoints", "download", "other"], 1, "other@latest"),
        (["checkpoints", "delete", "other@1"], 2, "`det-lite gc` deletes"),
        (["gc", "--remove", "--yes"], 2, "--remove needs the runs' names"),
        (["gc", "--remove", "--yes", "oth"], 2, "did you mean 'other'"),
        (["gc", "--keep-latest", "1", "--yes", "oth"], 2, "did you mean 'other'"),
        (["gc", "--keep-best", "1", "--yes"], 2, "--metric"),
        (["gc", "--remove", "--yes", "--experiment", "train"], 1, "no experiment 'train'"),
        (["stop", "--experiment", "train"], 1, "no experiment 'train'"),
        (["stop"], 2, "Name one run"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(storage, arguments, code, message):
    for name in ("train-a", "train-b", "other"):
        make_run(storage, [1, 2], name)
    before = files_under(pathlib.Path(storage))
    (line,) = det_lite(*arguments, expect=code).stderr.splitlines()
    assert message in line
    assert files_under(pathlib.Path(storage)) == before


@pytest.mark.slow
def test_the_shell_completes_run_names(folder_storage):
    for name in ("train-a", "train-$(b)", "other"):
        make_run(folder_storage, [], name)
    typed = {"COMP_WORDS": f"det-lite show --storage {folder_storage} tr", "COMP_CWORD": "4"}
    env = {**os.environ, **typed, "_DET_LITE_COMPLETE": "complete_bash"}
    assert subprocess.check_output(COMMAND, env=env) == b"train-a\n"


def test_a_chart_puts_points_where_they_belong():
    series, single = {"run": plot.Series()}, plot.Series()
    for step, value in [(0, 1e308), (5, math.nan), (9, -1e308)]:
        series["run"].add(step, value)
    single.add(3, 2.0)
    lines = plot.chart("loss", series, columns=23, rows=10, unicode=False, colour=False)
    assert lines[0] == "loss (1 not finite)"
    assert [line.partition("|")[2].index("*") for line in lines[1:11]] == list(range(10))
    flat = plot.chart("loss", {"run": single}, columns=23, rows=3, unicode=True, colour=False)
    assert flat[2].split() == ["2", "|", "\u2802"]  # the seventh of 12 dots from the bottom


def test_columns_line_up_with_wide_characters():
    assert _text.table(["A", "B"], [["\u65e5\u672c", 1], ["abc", 22]], right=[1]) == [
        "A      B",
        "\u65e5\u672c   1",
        "abc   22",
    ]
