import json
import math
import pathlib
import signal
import threading

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from determined_lite import InvalidHP, core, errors, open_run
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.processes import Job, run_script, wait_until, write_script
from tests.support.training import restore, save, saved_steps


@pytest.fixture
def start(folder_storage):
    return lambda **options: core.init(checkpoint_storage=folder_storage, run="job", **options)


@pytest.fixture
def run(folder_storage):
    return lambda: open_run("job", folder_storage)


def events_folder(root):
    return pathlib.Path(root, "local/tensorboard/experiment/job/trial/0")


def curves(root):
    events = EventAccumulator(str(events_folder(root)), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_values_are_taken_as_they_are_at_the_call(start, run, folder_storage):
    import torch

    tensor, array, listed = torch.tensor(0.5, requires_grad=True), np.array([1, 2]), [1]
    metrics = {
        "tensor": tensor,
        "array": array,
        "list": listed,
        "f32": np.float32(0.25),
        "flag": np.bool_(True),
    }
    metrics |= {
        "bf16": torch.tensor(2.0, dtype=torch.bfloat16),
        "inf": -math.inf,
        "nan": math.nan,
        "text": "NaN",
    }
    with start() as ctx:
        ctx.train.report_training_metrics(np.int64(1), metrics)
        tensor.data.add_(1)
        array += 1
        listed.append(2)
        metrics.clear()

    [row] = run().metrics()
    assert math.isnan(row.pop("nan"))
    assert row == {
        "tensor": 0.5,
        "array": [1, 2],
        "list": [1],
        "f32": 0.25,
        "flag": True,
        "bf16": 2.0,
        "inf": -math.inf,
        "text": "NaN",
        "steps_completed": 1,
    }
    for path in pathlib.Path(folder_storage, ".det-lite").rglob("*.json"):
        assert json.loads(path.read_text(), parse_constant=pytest.fail)["format"] == 1


def test_groups_and_batch_metrics_reach_the_record_and_tensorboard(start, run, folder_storage):
    with start() as ctx:
        ctx.train.report_training_metrics(2, {"loss": 1.5}, [{"loss": 2.0}, {"loss": 1.0}])
        ctx.train.report_validation_metrics(2, {"loss": 0.5, "image": b"png"})
        ctx.train.report_metrics("validation", 2, {"accuracy": 0.75})
        ctx.train.report_metrics("inference", 2, {"latency": 3})

    batches = [{"loss": 2.0}, {"loss": 1.0}]
    assert run().metrics("training") == [{"loss": 1.5, "steps_completed": 2, "batch_metrics": batches}]
    assert run().metrics("validation") == [{"loss": 0.5, "accuracy": 0.75, "steps_completed": 2}]
    assert run().metrics("inference") == [{"latency": 3, "steps_completed": 2}]
    assert curves(folder_storage) == {
        "Determined/loss": [(0, 2.0), (1, 1.0)],
        "Determined/val_loss": [(2, 0.5)],
        "Determined/val_accuracy": [(2, 0.75)],
        "Determined/inference/latency": [(2, 3.0)],
    }


def test_bad_reports_are_refused_and_later_ones_still_count(start, run):
    with start() as ctx:
        train = ctx.train
        for call, error, cause in [
            (lambda: train.report_training_metrics(1.5, {}), TypeError, "whole number"),
            (lambda: train.report_training_metrics(-1, {}), ValueError, "0 or more"),
            (lambda: train.report_training_metrics(1, 0.5), TypeError, "must be a dict"),
            (lambda: train.report_training_metrics(1, {"model": ctx}), TypeError, r"metrics\['model'\]"),
            (lambda: train.report_training_metrics(1, {}, [0.5]), TypeError, "batch_metrics"),
            (lambda: train.report_validation_metrics(1, {"loss": None}), RuntimeError, "'loss' is None"),
            (lambda: train.report_training_metrics(1, {"w": np.empty(4_000_000)}), ValueError, "at most"),
            (lambda: train.report_metrics("a.b", 1, {}), ValueError, "without dots"),
            (lambda: train.report_progress(1.5), ValueError, "from 0 to 1"),
            (lambda: train.report_progress(math.nan), ValueError, "from 0 to 1"),
            (lambda: ctx.alert("title", level="loud"), ValueError, "level must be"),
        ]:
            with pytest.raises(error, match=cause):
                call()
        train.report_training_metrics(1, {"loss": 1})
    assert run().metrics() == [{"loss": 1, "steps_completed": 1}]
    with pytest.raises(RuntimeError, match="closed"):
        train.report_training_metrics(2, {"loss": 1})


def test_reporting_goes_on_while_storage_hangs_or_fails(folder_storage, run, caplog):
    stuck, let_go = threading.Event(), threading.Event()

    class Stalling(FilesystemStore):
        def put(self, key, data):
            if "/metrics/" in key and not stuck.is_set():
                stuck.set()
                let_go.wait()
                raise errors.StorageError("the server went away")
            super().put(key, data)

    with core.init(checkpoint_storage=Stalling(folder_storage), run="job") as ctx:
        for step in range(1, 12001):
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            if step == 3000:
                assert stuck.wait(60)
        let_go.set()
    assert [row["loss"] for row in run().metrics()] == [1 / step for step in range(1, 12001)]
    assert "the server went away" in caplog.text


def test_status_progress_and_metadata(start, run, caplog):
    with start() as ctx:
        assert ctx.train.get_metadata() == {}
        assert ctx.train.set_metadata({"rows": np.int32(5)}) == {"rows": 5}
        ctx.train.report_progress(np.float32(0.5))
        ctx.train.set_status("warming up")
        wait_until(lambda: (run().status, run().progress) == ("warming up", 0.5))
        assert run().state == "running"
        ctx.train.report_progress(1)
        ctx.alert("Loss spike", "at step 5", "warn")
    assert (run().status, run().progress, run().metadata) == ("warming up", 1.0, {"rows": 5})
    assert "Loss spike: at step 5" in caplog.text
    with start() as ctx:
        assert ctx.train.get_metadata() == {"rows": 5}


def test_the_best_validation_spans_attempts_but_not_abandoned_steps(start):
    with start() as ctx:
        assert ctx.train.get_experiment_best_validation() is None
        for step, loss in enumerate([math.nan, 0.4, 0.6, 0.1], 1):
            ctx.train.report_validation_metrics(step, {"val_loss": loss, "accuracy": 1 - loss})
            if step == 3:
                save(ctx, step)
        assert ctx.train.get_experiment_best_validation() == 0.1
    with start(keep=core.Keep(metric="accuracy", smaller_is_better=False)) as ctx:
        assert ctx.train.get_experiment_best_validation() == 0.6


@pytest.mark.slow
def test_after_a_crash_readers_and_tensorboard_show_each_step_once(folder_storage, run, tmp_path):
    script = write_script(
        tmp_path / "train.py",
        """
        from determined_lite import core

        with core.init(run="job") as ctx:
            attempt, done = ctx.info.attempt, 0
            if uuid := ctx.info.latest_checkpoint:
                with ctx.checkpoint.restore_path(uuid):
                    done = ctx.checkpoint.get_metadata(uuid)["steps_completed"]
            ctx.train.report_metrics("start", done, {"attempt": attempt})
            for step in range(done + 1, 201):
                ctx.train.report_training_metrics(step, {"x": attempt})
                if step == 100:
                    with ctx.checkpoint.store_path({"steps_completed": step}):
                        pass
                if step % 50 == 0:
                    ctx.train.report_validation_metrics(step, {"x": attempt})
                if step == 150 and attempt < 3:
                    input()
        """,
    )
    env = {"DET_LITE_STORAGE": folder_storage}
    for attempt in (1, 2):
        with Job(tmp_path, script, env=env) as job:
            job.wait_for(f"attempt {attempt}")
            wait_until(lambda: run().metrics("validation")[-1:] == [{"x": attempt, "steps_completed": 150}])  # noqa: B023
            wait_until(
                lambda: (
                    events_folder(folder_storage).exists()
                    and len(curves(folder_storage).get("Determined/val_x", ())) == 3
                )
            )
            job.send(signal.SIGKILL)
            job.wait()
    run_script(tmp_path, script, env=env)

    training = [(step, 1 if step <= 100 else 3) for step in range(1, 201)]
    validation = [(50, 1), (100, 1), (150, 3), (200, 3)]
    assert [(row["steps_completed"], row["x"]) for row in run().metrics()] == training
    assert [(row["steps_completed"], row["x"]) for row in run().metrics("validation")] == validation
    shown = curves(folder_storage)
    assert shown["Determined/x"] == training and shown["Determined/val_x"] == validation
    assert [step for step, _ in shown["Determined/start/attempt"]] == [0, 100]
    abandoned = [row for row in run().metrics(all_attempts=True) if row["abandoned"]]
    assert [(row["attempt"], row["steps_completed"]) for row in abandoned] == [
        (attempt, step) for attempt in (1, 2) for step in range(101, 151)
    ]


def test_a_baseline_reported_at_every_start_hides_nothing(start, run, folder_storage):
    for step in (10, 20):
        with start() as ctx:
            ctx.train.report_validation_metrics(0, {"loss": 9.0})
            restore(ctx)
            ctx.train.report_validation_metrics(step, {"loss": 1.0})
            save(ctx, step)
    assert [row["steps_completed"] for row in run().metrics("validation")] == [0, 10, 20]
    assert curves(folder_storage) == {"Determined/val_loss": [(0, 9.0), (10, 1.0), (20, 1.0)]}


def test_continuing_from_an_older_checkpoint_rolls_back_to_it_but_looking_does_not(start, run, tmp_path):
    with start() as ctx:
        for step in (1, 2, 3):
            ctx.train.report_training_metrics(step, {"x": 1})
            save(ctx, step)
    oldest = run().checkpoints()[0].uuid
    with start() as ctx:
        ctx.checkpoint.download(oldest, tmp_path)
    assert len(run().metrics()) == 3

    with start() as ctx:
        ctx.checkpoint.download(oldest, tmp_path)
        ctx.train.report_training_metrics(2, {"x": 2})
        save(ctx, 2)
    assert [row["x"] for row in run().metrics()] == [1, 2]


def test_files_in_the_tensorboard_folder_are_synced_by_mode(start, folder_storage):
    with start() as ctx:
        (ctx.train.get_tensorboard_path() / "automatic.txt").write_text("a")
        with pytest.raises(RuntimeError, match="MANUAL"):
            ctx.train.upload_tensorboard_files()
    with start(tensorboard_mode=core.TensorboardMode.MANUAL) as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1.0})
        for name in ("chosen.txt", "left.txt"):
            (ctx.train.get_tensorboard_path() / name).write_text("a")
        ctx.train.upload_tensorboard_files(
            lambda path: path.name == "chosen.txt", lambda path, rank: path.with_name(f"{rank}-{path.name}")
        )
    assert sorted(path.name for path in events_folder(folder_storage).glob("*.txt")) == [
        "0-chosen.txt",
        "automatic.txt",
    ]
    assert curves(folder_storage) == {}


def test_one_operation_of_the_configured_length(start, run):
    with start(max_length={"batches": 40}) as ctx:
        assert ctx.searcher.get_configured_units() is core.Unit.BATCHES
        lengths = []
        for op in ctx.searcher.operations():
            lengths.append(op.length)
            op.report_progress(10)
            op.report_completed(np.float32(0.5))
            with pytest.raises(RuntimeError, match="after op"):
                op.report_completed(0.5)
        assert lengths == [40] and ctx.train.get_experiment_best_validation() == 0.5
        with pytest.raises(RuntimeError, match="report_completed"):
            list(ctx.searcher.operations())
    assert run().progress == 1.0


def test_without_a_length_the_operation_is_one_epoch(start, caplog):
    with start() as ctx:
        assert next(ctx.searcher.operations()).length == 1
        assert ctx.searcher.get_configured_units() is core.Unit.EPOCHS
    assert "max_length" in caplog.text


@pytest.mark.parametrize("length", [{"steps": 5}, {"batches": 0}, {"batches": 1, "epochs": 1}, "long"])
def test_a_bad_length_is_refused(start, length):
    with pytest.raises((TypeError, ValueError), match="max_length"):
        start(max_length=length)


def test_invalid_hp_ends_the_process_with_0(start, run, folder_storage):
    with pytest.raises(SystemExit) as leaving, start() as ctx:
        save(ctx, 1)
        raise InvalidHP("the batch is too large")
    assert leaving.value.code == 0 and saved_steps(folder_storage) == [1]
    assert run().attempts[-1].reason == "InvalidHP: the batch is too large"
    with pytest.raises(TypeError):
        InvalidHP(5)


def test_an_early_exit_is_the_attempts_reason(start, run):
    with start() as ctx:
        ctx.train.report_early_exit(core.EarlyExitReason.USER_REQUESTED_STOP)
    assert (run().state, run().attempts[-1].reason) == ("completed", "early exit: USER_REQUESTED_STOP")


def test_checkpoints_that_count_epochs_hide_no_batches(start, folder_storage):
    for epoch in (1, 2):
        with start() as ctx:
            restore(ctx)
            for batch in range(epoch * 5 - 4, epoch * 5 + 1):
                ctx.train.report_training_metrics(batch, {"loss": 1.0})
            save(ctx, epoch)
    assert [step for step, _ in curves(folder_storage)["Determined/loss"]] == list(range(1, 11))


def test_checkpoints_without_a_step_hide_nothing_of_the_users_own_writer(start, folder_storage):
    from torch.utils.tensorboard import SummaryWriter

    for steps in ([1, 2], [3, 4]):
        with start() as ctx, SummaryWriter(ctx.train.get_tensorboard_path()) as writer:
            restore(ctx)
            for step in steps:
                writer.add_scalar("own", 1.0, step)
            save(ctx, step, steps_completed=None)
    assert [step for step, _ in curves(folder_storage)["own"]] == [1, 2, 3, 4]


def test_reopening_a_completed_run_to_add_a_score_keeps_its_metrics(start, run):
    with start() as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1.0})
    with start() as ctx:
        ctx.train.report_metrics("test", 1, {"accuracy": 0.5})
    assert len(run().metrics()) == len(run().metrics("test")) == 1
