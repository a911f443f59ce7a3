import math
import pathlib
import random
import threading

import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.checkpoint.retention import Keep, RetentionTracker, expendable
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.training import make_run, restore, resumed_step, save, saved_steps


def kept(root, keep, losses, *, validate_first=True):
    with core.init(checkpoint_storage=root, run="job", keep=keep) as ctx:
        for step, loss in enumerate(losses, restore(ctx) + 1):
            if not validate_first:
                save(ctx, step)
            if loss is not None:
                ctx.train.report_validation_metrics(step, {"loss": loss})
            if validate_first:
                save(ctx, step)
    on_disk = {path.name for path in pathlib.Path(root).glob("*-*")} - {".det-lite"}
    assert on_disk == {checkpoint.uuid for checkpoint in open_run("job", root).checkpoints()}
    return saved_steps(root)


@pytest.mark.parametrize("validate_first", [True, False])
@pytest.mark.parametrize(
    ("keep", "losses", "steps"),
    [
        (None, [3, 2, 1], [1, 2, 3]),
        (core.Keep(), [3, 2, 1], [2, 3]),
        (core.Keep(latest=0), [1, 2], [2]),
        (core.Keep(latest=None, metric="loss"), [1, 2, 3], [1, 2, 3]),
        (core.Keep(latest=1, best=1, metric="loss"), [0.3, 0.5, 0.9], [1, 3]),
        (core.Keep(latest=1, best=1, metric="loss"), [0.5, 0.3, 0.3, 0.9], [2, 4]),
        (core.Keep(latest=1, best=1, metric="loss", smaller_is_better=False), [1, 3, 2, 0], [2, 4]),
        (core.Keep(latest=1, best=1, metric="loss"), [math.nan, None, 0.5, math.inf, 0.9, 0.9], [3, 6]),
        (core.Keep(latest=1, every=2), [1, 1, 1, 1, 1], [2, 4, 5]),
        (core.Keep(latest=1, best=1, metric="loss"), [0.1, 0.5, None, None, 0.9], [1, 5]),
    ],
)
def test_what_a_policy_keeps(folder_storage, keep, losses, steps, validate_first):
    assert kept(folder_storage, keep, losses, validate_first=validate_first) == steps


def test_scores_last_across_attempts_and_other_runs_are_untouched(folder_storage):
    keep = core.Keep(latest=1, best=1, metric="loss")
    assert kept(folder_storage, keep, [0.5, 0.1], validate_first=False) == [2]
    assert kept(folder_storage, keep, [0.4, 0.3]) == [2, 4]
    make_run(folder_storage, [1, 2], name="other", keep=core.Keep(latest=1))
    assert saved_steps(folder_storage) == [2, 4]


def test_nothing_is_deleted_while_the_metric_is_unreported(folder_storage, caplog):
    assert kept(
        folder_storage, core.Keep(latest=1, best=1, metric="los", smaller_is_better=True), [3, 2, 1]
    ) == [1, 2, 3]
    assert caplog.text.count("'los' has been reported") == 1 and "so far: 'loss'" in caplog.text


def test_exports_and_saved_states_are_counted_apart(folder_storage):
    keep = core.Keep(latest=1, best=1, metric="loss")
    with core.init(checkpoint_storage=folder_storage, run="job", keep=keep) as ctx:
        for step, loss in enumerate([0.1, 0.5, 0.4], 1):
            ctx.train.report_validation_metrics(step, {"loss": loss})
            ctx.checkpoint.save({"counts": [step]}, step)
            save(ctx, step)
        save(ctx, 4)
    assert saved_steps(folder_storage) == [1, 1, 3, 4]


def test_a_damaged_checkpoint_takes_no_place(folder_storage):
    _, bad = make_run(folder_storage, [1, 2])
    pathlib.Path(folder_storage, bad, "step").write_text("x")
    make_run(folder_storage, [], keep=core.Keep(latest=1))
    assert saved_steps(folder_storage) == [1, 2]
    make_run(folder_storage, [3], keep=core.Keep(latest=1))
    assert saved_steps(folder_storage) == [3]


def test_a_checkpoint_that_is_being_read_is_not_deleted(folder_storage):
    make_run(folder_storage, [1])
    with core.init(checkpoint_storage=folder_storage, run="job", keep=core.Keep(latest=1)) as ctx:
        with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint):
            save(ctx, 2)
            assert saved_steps(folder_storage) == [1, 2]
    assert saved_steps(folder_storage) == [2]


def test_a_slow_and_then_failing_deletion_holds_nothing_up_and_is_finished_later(folder_storage):
    let_go = threading.Event()

    class Busy(FilesystemStore):
        def delete_tree(self, prefix):
            let_go.wait()
            raise errors.StorageError("Device or resource busy")

    with core.init(checkpoint_storage=Busy(folder_storage), run="job", keep=core.Keep(latest=1)) as ctx:
        first, *_ = (save(ctx, step) for step in (1, 2, 3))
        assert saved_steps(folder_storage) == [3]
        with pytest.raises(errors.CheckpointNotFound, match="was deleted"):
            ctx.checkpoint.get_metadata(first)
        let_go.set()
    assert open_run("job", folder_storage).state == "completed"
    assert pathlib.Path(folder_storage, first).exists()

    assert resumed_step(folder_storage) == 3
    assert not pathlib.Path(folder_storage, first).exists()


@pytest.mark.parametrize(
    "options", [{"best": 1}, {"latest": -1}, {"every": 0}, {"latest": True}, {"best": 1.5}]
)
def test_an_invalid_policy_is_refused(options):
    with pytest.raises(ValueError, match=f"Keep.{next(iter(options))}"):
        core.Keep(**options)


def commit(step, chance):
    score = {"loss": chance.choice([chance.random(), math.nan])}
    return Commit(f"id-{step}", 1, step, step, step, chance.choice(["files", "state"]), 1, 0.0, score)


@pytest.mark.parametrize("meddling", [False, True])
@pytest.mark.parametrize("keep", [Keep(), Keep(latest=1, every=3), Keep(best=2, metric="loss", every=4)])
def test_the_tracker_deletes_what_the_policy_does_and_never_more(keep, meddling):
    chance, tracker, checkpoints = random.Random(1), RetentionTracker(keep), {}
    for step in sorted(chance.sample(range(1, 450), 300)):
        checkpoints[f"id-{step}"] = commit(step, chance)
        if meddling:
            other = checkpoints[chance.choice(list(checkpoints))]
            change = chance.choice([{"damaged": True}, {"validation": {"loss": -step}}, {"pins": ("pin",)}])
            checkpoints[other.uuid] = other._replace(**change)
            if chance.random() < 0.2:
                del checkpoints[other.uuid]
        going, plain = tracker.expendable(checkpoints), expendable(keep, list(checkpoints.values()))
        assert set(going) <= set(plain) if meddling else going == plain
        for uuid in going:
            del checkpoints[uuid]
    assert len(checkpoints) < 250
