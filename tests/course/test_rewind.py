import pathlib

import pytest

from determined_lite import core, open_run
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.cli.support import as_json, det_lite, training
from tests.course.support import board, column, train
from tests.support.processes import run_script, wait_until, write_script
from tests.support.training import files_under, saved_steps
from tests.tensorboard.support import Server


def everything(storage):
    run, shown = open_run("lm", storage), as_json("show", "lm")
    best = as_json("checkpoints", "verify", "lm@best:accuracy")["uuid"]
    summary = [shown[key] for key in ("steps_completed", "metrics")]
    return (
        run.metrics(),
        run.metrics("validation"),
        saved_steps(storage, "lm"),
        best,
        summary,
        board(storage, "lm"),
    )


def test_a_rewind_sets_aside_and_a_later_step_undoes_it(storage):
    train(storage, "lm", 6)
    before, weights = everything(storage), column(storage, "lm")

    assert "2 checkpoints, at step 4, 6" in det_lite("rewind", "lm@2", "--yes").stdout
    metrics, validation, steps, best, summary, drawn = everything(storage)
    assert (metrics, validation, steps) == (before[0][:2], before[1][:1], [2])
    assert best == open_run("lm").checkpoints()[0].uuid
    assert summary == [
        2,
        {"training": {"weight": weights[1], "by": 1}, "validation": {"loss": 2, "accuracy": 2}},
    ]
    assert drawn == {tag: [point for point in curve if point[0] <= 2] for tag, curve in before[-1].items()}
    assert open_run("lm").state == "rewound"

    det_lite("rewind", "lm@6", "--yes")
    assert everything(storage) == before
    assert open_run("lm").state == "completed"
    assert [(it.after_attempt, it.steps_completed) for it in open_run("lm").rewinds] == [(1, 2), (1, 6)]


def test_nothing_deletes_what_was_set_aside_until_asked(storage):
    train(storage, "lm", 6)
    first_branch, weights = everything(storage), column(storage, "lm")
    tip = open_run("lm").checkpoints()[-1].uuid
    det_lite("rewind", "lm@2", "--yes")

    assert train(storage, "lm", 8, keep=core.Keep(latest=1, best=1, metric="loss")) == 2
    assert column(storage, "lm")[:6] == weights
    assert column(storage, "lm", "by") == [1, 1] + [2] * 6
    assert saved_steps(storage, "lm") == [4, 8]
    det_lite("gc", "--keep-latest", "1", "--yes")
    assert [it.steps_completed for it in open_run("lm").checkpoints(set_aside=True)] == [4, 6, 8]

    det_lite("rewind", tip[:8], "--yes")
    assert everything(storage)[:2] == first_branch[:2]
    assert board(storage, "lm") == first_branch[-1]
    det_lite("gc", "lm", "--set-aside", "--yes")
    assert [it.steps_completed for it in open_run("lm").checkpoints(set_aside=True)] == [4, 6]
    assert train(storage, "lm", 8) == 6
    assert column(storage, "lm", "by") == [1] * 6 + [3] * 2


def test_a_snapshot_keeps_the_rewinds(storage):
    train(storage, "lm", 6)
    for step in (2, 4) * 20:
        RunLog(open_store(storage), "lm").rewind(
            open_run("lm").checkpoints(set_aside=True)[step // 2 - 1].uuid, 1
        )
    loaded = vars(RunLog(open_store(storage), "lm").state)
    pathlib.Path(storage, ".det-lite/runs/lm/snapshot.json").unlink()
    assert loaded == vars(RunLog(open_store(storage), "lm").state)


@pytest.mark.slow
def test_the_same_command_continues_a_rewound_run_that_had_completed(storage, tmp_path):
    code = "from tests.course.support import train; print('resumed at', train(None, None, 4))"
    script, env = write_script(tmp_path / "train.py", code), {"PYTHONPATH": pathlib.Path(__file__).parents[2]}
    for _ in range(2):  # The second start notes in the index that the first run is complete.
        run_script(tmp_path, script, env=env)
    det_lite("rewind", f"{as_json('runs')[0]['name']}@2", "--yes")
    assert "resumed at 2" in run_script(tmp_path, script, env=env)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["lm@2"], 1, "--yes rewinds without asking"),
        (["lm@3", "--yes"], 1, "The nearest are at 2, 4, 6"),
        (["l@2", "--yes"], 1, "Did you mean 'lm'"),
        (["lm", "--yes"], 1, "lm@STEP"),
        (["lm@4", "--yes"], 1, "state.json of checkpoint"),
    ],
)
def test_mistakes_change_nothing(storage, arguments, code, message):
    train(storage, "lm", 6)
    pathlib.Path(storage, open_run("lm").checkpoints()[1].uuid, "state.json").write_text("damaged")
    before = files_under(pathlib.Path(storage))
    assert message in det_lite("rewind", *arguments, expect=code).stderr
    assert files_under(pathlib.Path(storage)) == before


def test_a_live_run_is_refused_and_a_killed_one_is_not(storage, tmp_path):
    with training(tmp_path, "--hold", 25) as job:
        wait_until((tmp_path / "held-1").exists)
        assert "is running" in det_lite("rewind", "job@10", "--yes", expect=1).stderr
        assert "is running" in det_lite("continue", "job", expect=1).stderr
        assert not open_run("job").rewinds
    assert job.wait() != 0
    det_lite("rewind", "job@10", "--yes")
    with training(tmp_path) as job:
        assert job.wait() == 0
    assert column(storage, "job", "by") == [1] * 10 + [2] * 20


@pytest.mark.slow
def test_the_default_server_follows_a_rewind_and_its_undoing(storage, tmp_path):
    train(storage, "lm", 6)
    with Server(pathlib.Path(storage, "local/tensorboard/experiment/lm/trial"), tmp_path) as server:
        for step in (2, 6):
            det_lite("rewind", f"lm@{step}", "--yes")
            server.wait_for("0", "Determined/by", [(each, 1.0) for each in range(1, step + 1)])
