import concurrent.futures
import json
import math
import pathlib
import re
import signal

import numpy as np
import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.checkpoint.retention import Retention
from determined_lite._internal.record.evaluators import EvaluatorWatch
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.cli.support import as_json, det_lite
from tests.support.processes import Job, wait_until, write_script
from tests.support.training import files_under, make_run, restore, save, saved_steps
from tests.tensorboard.support import curves

PROJECT = pathlib.Path(__file__).parents[2]
BEST = core.Keep(latest=1, best=1, metric="error")

EVALUATOR = """
    from determined_lite import open_run

    for checkpoint in open_run("job", wait=60).follow_checkpoints():
        step = checkpoint.steps_completed
        input(f"reading {step};")
        assert (checkpoint.download(f"copy-{step}") / "step").read_text() == str(step)
        checkpoint.report_metrics({"error": abs(step - 3)})
"""


def scores(name="job"):
    return {row["steps_completed"]: row["error"] for row in open_run(name).metrics("validation")}


def drawn(storage):
    return [*curves(pathlib.Path(storage, "local/tensorboard/experiment/job/trial/0/evaluators")).values()]


def test_a_slow_evaluator_loses_no_checkpoint_and_the_best_one_stays(storage):
    with core.init(run="job", keep=BEST) as ctx:
        save(ctx, 1)
        following = open_run("job").follow_checkpoints()
        next(following).report_metrics({"error": 2})
        for step in range(2, 9):
            save(ctx, step)
        assert saved_steps(storage) == [*range(1, 9)]
        next(following).report_metrics({"error": 1})
        next(following)  # It chooses not to score this one.
        next(following)
        save(ctx, 9)
        assert saved_steps(storage) == [2, 4, 5, 6, 7, 8, 9]
        assert ctx.train.get_experiment_best_validation() is None
    for checkpoint in following:
        checkpoint.report_metrics({"error": abs(checkpoint.steps_completed - 6)})

    run = open_run("job")
    assert saved_steps(storage) == [6, 9]
    assert scores() == {1: 2, 2: 1, 5: 1, 6: 0, 7: 1, 8: 2, 9: 3}
    assert run.checkpoint("best").metrics == {"error": 0} and run.summary()["best.error"] == 0
    assert [attempt.state for attempt in run.attempts] == ["completed"]


def test_saves_that_wait_for_storage_are_not_dropped_before_an_evaluator_has_seen_them(storage):
    make_run(storage, [1])
    following = open_run("job").follow_checkpoints()
    next(following).report_metrics({"error": 1})
    with core.init(run="job") as ctx:
        log = open_run("job")._log
        [first] = log.state.checkpoints.values()
        waiting = [first._replace(uuid=str(n), step=n, steps_completed=n, validation={}) for n in range(2, 9)]
        retention = Retention(AttemptLog(log, ctx.info.attempt, print), BEST, (), lambda: None)
        retention.scores.for_commit(1)
        assert retention.would_delete(waiting) == []
        following.close()
        log.refresh()
        assert retention.would_delete(waiting) == ["2", "3", "4"]


def test_retention_and_gc_leave_the_checkpoint_that_is_being_read(storage):
    with core.init(run="job", keep=core.Keep(latest=1)) as ctx:
        save(ctx, 1)
        for _ in open_run("job").follow_checkpoints():
            save(ctx, 2)
            save(ctx, 3)
            assert "for its evaluator" in det_lite("gc", "job", "--keep-latest", 1, "--yes").stdout
            assert saved_steps(storage) == [1, 3]
            assert len(as_json("show", "job")["evaluators"]) == 1
            break
        save(ctx, 4)
        assert saved_steps(storage) == [4]


@pytest.mark.parametrize("scored", [0, 3])
@pytest.mark.slow
def test_a_killed_evaluator_holds_nothing_and_its_restart_skips_what_it_scored(storage, tmp_path, scored):
    script = write_script(tmp_path / "evaluate.py", EVALUATOR)
    with Job(tmp_path, script) as job, core.init(run="job", keep=BEST) as ctx:
        for step in range(1, scored + 2):
            save(ctx, step)
            job.wait_for(f"reading {step};")
            if step <= scored:
                job.release()
        for step in range(scored + 2, 12):
            save(ctx, step)
        job.send(signal.SIGKILL)
        job.wait()
        counts = []
        for step in range(12, 21):
            save(ctx, step)
            counts.append(len(saved_steps(storage)))
        assert counts == sorted(counts, reverse=True) and counts[0] > counts[-1]
        assert saved_steps(storage) == [3] * bool(scored) + [17, 18, 19, 20]

    with Job(tmp_path, script) as job:
        for _ in range(4):
            job.release()
        assert job.wait() == 0, job.output
    assert re.findall(r"reading (\d+)", job.output) == ["17", "18", "19", "20"]
    assert saved_steps(storage) == [3 if scored else 17, 20]


def test_an_evaluator_on_another_machine_lives_as_long_as_its_heartbeat(storage, tmp_path, monkeypatch):
    make_run(storage, [1])
    monkeypatch.setattr(Holder, "is_running_here", lambda _: None)
    script = write_script(tmp_path / "evaluate.py", EVALUATOR)
    with Job(tmp_path, script, env={"DET_LITE_LEASE_SECONDS": 0.3}) as job:
        job.wait_for("reading 1;")
        watch = EvaluatorWatch(open_run("job")._log)
        wait_until(watch.live)
    wait_until(lambda: not watch.live())
    assert EvaluatorWatch(open_run("job")._log).live() == []


def test_evaluators_with_different_names_each_score_everything(storage):
    make_run(storage, [1, 2])
    for name in ("bleu", "error", "bleu"):
        for checkpoint in open_run("job").follow_checkpoints(name):
            checkpoint.report_metrics({name: checkpoint.steps_completed})
    assert open_run("job").metrics("validation") == [
        {"bleu": step, "error": step, "steps_completed": step} for step in (1, 2)
    ]
    assert len(open_run("job").metrics("validation", all_attempts=True)) == 4


def test_following_goes_on_through_a_restart_and_ends_without_one(storage):
    def fail_after(step):
        with pytest.raises(RuntimeError), core.init(run="job") as ctx:
            restore(ctx)
            save(ctx, step)
            raise RuntimeError

    fail_after(1)
    assert [it.steps_completed for it in open_run("job").follow_checkpoints(restart_timeout=0)] == [1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        following = open_run("job").follow_checkpoints(restart_timeout=math.inf)
        next(following)
        rest = pool.submit(lambda: [checkpoint.steps_completed for checkpoint in following])
        fail_after(2)
        make_run(storage, [3])
        assert rest.result(60) == [2, 3]


def test_scores_merge_with_the_trainers_and_follow_a_rewind(storage):
    with core.init(run="job") as ctx:
        for step in (1, 2, 3):
            save(ctx, step)
            ctx.train.report_validation_metrics(step, {"own": {"loss": step}})
    run = open_run("job")
    first, second, third = run.checkpoints()
    for checkpoint, error in ((third, 1), (first, 9), (second, 2), (first, np.float32(3))):
        checkpoint.report_metrics({"error": error})
    assert run.metrics("validation")[0] == {"own.loss": 1, "error": 3, "steps_completed": 1}
    assert first.metrics == {"own.loss": 1, "error": 3} and drawn(storage) == [[(1, 3), (2, 2), (3, 1)]]
    assert "error" in det_lite("metrics", "job", "--csv").stdout

    det_lite("rewind", "job@2", "--yes")
    assert drawn(storage) == [[(1, 3), (2, 2)]]
    third.report_metrics({"error": 0})
    assert scores() == {1: 3, 2: 2} and run.checkpoint("best:error").uuid == second.uuid
    assert [it.steps_completed for it in run.follow_checkpoints("other", restart_timeout=0)] == [1, 2]
    make_run(storage, [3])
    assert "error" not in run.checkpoint(3).metrics and run.summary()["best.error"] == 2

    det_lite("rewind", third.uuid, "--yes")
    assert scores() == {1: 3, 2: 2, 3: 0} and drawn(storage) == [[(1, 3), (2, 2), (3, 0)]]
    with core.init(run="child", fork="job@2"):
        assert scores("child") == {1: 3, 2: 2}


def test_following_needs_only_read_access(storage, tmp_path, monkeypatch, caplog):
    make_run(storage, [1, 2], keep=BEST)

    def refuse(*_):
        raise errors.StorageError("Permission denied")

    for name in ("put", "create", "rewrite", "delete", "delete_tree"):
        monkeypatch.setattr(FilesystemStore, name, refuse)
    caplog.clear()
    checkpoints = list(open_run("job").follow_checkpoints())
    assert [it.steps_completed for it in checkpoints] == [1, 2]
    assert caplog.text.count("Permission denied") == 1
    with pytest.raises(errors.StorageError):
        checkpoints[0].report_metrics({"error": 1})


def test_bad_scores_and_a_deleted_checkpoint_change_nothing(storage):
    make_run(storage, [1, 2])
    gone, kept = open_run("job").checkpoints()
    det_lite("gc", "job", "--keep-latest", 1, "--yes")
    before = files_under(pathlib.Path(storage))
    for wrong in ({"error": "low"}, {"error": [1, 2]}, {"error": None}, {"error": 10**400}, 0.5, {}):
        with pytest.raises((TypeError, ValueError)):
            kept.report_metrics(wrong)
    for call in (lambda: gone.report_metrics({"error": 1}), gone.pin, lambda: gone.download("nowhere")):
        with pytest.raises(errors.CheckpointNotFound, match="deleted"):
            call()
    assert files_under(pathlib.Path(storage)) == before


def test_earlier_releases_can_read_every_entry_and_their_snapshots_lose_no_score(storage):
    make_run(storage, range(1, 10))
    open_run("job").annotate(add_tags="a")
    for checkpoint in open_run("job").follow_checkpoints():
        checkpoint.report_metrics({"error": checkpoint.steps_completed})
    open_run("job")._log.leave()
    folder = pathlib.Path(storage, ".det-lite/runs/job")
    assert {json.loads(path.read_text())["format"] for path in folder.glob("log/*.json")} == {1}
    snapshot = codec.decode((folder / "snapshot.json").read_bytes())
    assert snapshot["state"].pop("evaluations")
    (folder / "snapshot.json").write_bytes(codec.encode(snapshot))
    assert scores() == {step: step for step in range(1, 10)}


@pytest.mark.slow
def test_an_evaluator_and_annotations_race_a_live_trainer(each_storage, tmp_path):
    trainer = """
        from determined_lite import core
        from tests.support.training import save

        with core.init(run="job", keep=core.Keep(latest=1, best=1, metric="error")) as ctx:
            for step in range(1, 13):
                save(ctx, step)
                ctx.train.report_validation_metrics(step, {"loss": step})
    """
    with Job(tmp_path, write_script(tmp_path / "train.py", trainer), env={"PYTHONPATH": PROJECT}) as job:
        run = open_run("job", wait=60)
        for checkpoint in run.follow_checkpoints():
            step = int((checkpoint.download(tmp_path / "copy") / "step").read_text())
            checkpoint.report_metrics({"error": abs(step - 5)})
            run.annotate(add_tags=str(step))
        assert job.wait() == 0, job.output
    steps = range(1, 13)
    assert run.metrics("validation") == [
        {"loss": n, "error": abs(n - 5), "steps_completed": n} for n in steps
    ]
    assert run.tags == [*map(str, steps)] and saved_steps(each_storage) == [5, 12]
    assert run.checkpoint("best").metrics == {"loss": 5, "error": 0}


@pytest.mark.slow
def test_a_crash_at_any_storage_operation_loses_nothing_and_repeats_no_score(storage, tmp_path):
    with Job(tmp_path, "-m", "tests.query.crashing", storage, env={"PYTHONPATH": PROJECT}) as job:
        assert job.wait(timeout=280) == 0, job.output[-3000:]
    assert int(re.search(r"crashed at (\d+) operations", job.output)[1]) >= 20


def test_a_value_that_an_evaluator_has_replaced_is_no_longer_the_best(storage):
    with core.init(run="job") as ctx:
        for step, error in ((1, 0.1), (2, 0.5), (3, 0.3)):
            ctx.train.report_validation_metrics(step, {"error": error, "accuracy": 1 - error})
            save(ctx, step)
    run = open_run("job")
    run.checkpoint(1).report_metrics({"error": 0.9})
    assert (run.summary()["best.error"], run.checkpoint("best").metrics["error"]) == (0.3, 0.3)
    assert run.summary()["best.accuracy"] == 0.9


def test_a_secret_in_the_name_of_a_score_is_hidden(storage, monkeypatch):
    make_run(storage, [1])
    monkeypatch.setenv("JUDGE_API_KEY", "q7Zx91kLmP02w")
    open_run("job").checkpoint(1).report_metrics({"judge/q7Zx91kLmP02w": 1})
    assert open_run("job").checkpoint(1).metrics == {"judge/********": 1}
