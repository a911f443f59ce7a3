"""Which way a metric points, and scores that come late, out of order or from a later start."""

import contextlib

import pytest

from determined_lite import core, errors
from determined_lite._internal.checkpoint.direction import plain_direction
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.training import make_run, restore, save, saved_steps

BEST = core.Keep(latest=1, best=1, metric="loss")


def start(storage, keep=BEST):
    return core.init(checkpoint_storage=storage, run="job", keep=keep)


def score(ctx, losses):
    for step, loss in losses.items():
        ctx.train.report_validation_metrics(step, {"loss": loss})


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("loss val/loss_epoch valLoss logloss top1_error eval_ppl WER reward_loss", True),
        ("accuracy val_acc5 F1 eval_rougeL mAP@50 gloss_bleu error_detection_accuracy score", False),
        ("metric gloss neg_log_loss error_reduction negative_reward accuracy_on_error_set", None),
    ],
)
def test_what_a_name_says(names, direction):
    assert {name: plain_direction(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


def test_only_a_plain_loss_needs_no_direction():
    for name in ("accuracy", "quality"):
        with pytest.raises(ValueError, match="smaller_is_better=False"):
            core.Keep(best=1, metric=name)
    with pytest.raises(TypeError, match="True or False"):
        core.Keep(best=1, metric="accuracy", smaller_is_better="false")


@pytest.mark.parametrize("on_time", [0, 1, 3])
def test_scores_that_fall_behind_the_saves_keep_the_best(folder_storage, on_time):
    losses = {step: abs(step - on_time - 2) for step in range(1, 10)}
    with start(folder_storage) as ctx:
        for step in losses:
            save(ctx, step)
            due = step if step <= on_time else step - 2
            if step <= on_time or due > on_time:
                score(ctx, {due: losses[due]})
    assert saved_steps(folder_storage) == [on_time + 2, 8, 9]
    with start(folder_storage) as ctx:
        score(ctx, {8: 9, 9: 9})
    assert saved_steps(folder_storage) == [on_time + 2, 9]


def test_scores_that_suddenly_come_far_behind_keep_the_best_even_across_starts(folder_storage):
    with start(folder_storage) as ctx:
        for step in range(1, 10):
            save(ctx, step)
            score(ctx, {step: 5} if step <= 2 else {})
    make_run(folder_storage, [10, 11], keep=BEST)
    with start(folder_storage) as ctx:
        score(ctx, {step: abs(step - 8) for step in range(3, 12)})
    assert saved_steps(folder_storage) == [8, 11]


def test_late_scores_may_overtake_each_other(folder_storage):
    arrivals = {3: {1: 5}, 4: {3: 4}, 5: {2: 1}, 6: {4: 3, 5: 3, 6: 3}}
    with start(folder_storage) as ctx:
        for step in range(1, 7):
            save(ctx, step)
            score(ctx, arrivals.get(step, {}))
    assert saved_steps(folder_storage) == [2, 6]


@pytest.mark.parametrize(("lag", "most"), [(0, 3), (1, 10)])
def test_rare_validation_does_not_fill_the_disk(folder_storage, lag, most):
    counts = []
    with start(folder_storage) as ctx:
        for step in range(1, 41):
            save(ctx, step)
            if (step - lag) % 6 == 0 and step > lag:
                score(ctx, {step - lag: abs(step - lag - 18)})
            counts.append(len(saved_steps(folder_storage)))
    assert max(counts[14:]) <= most and saved_steps(folder_storage)[0] == 18


def test_later_starts_score_earlier_checkpoints_in_any_order(folder_storage):
    make_run(folder_storage, [1, 2], keep=BEST)
    make_run(folder_storage, [3, 4], keep=BEST)
    for step, loss in {4: 3, 3: 2, 1: 1, 2: 4}.items():
        with start(folder_storage) as ctx:
            score(ctx, {step: loss})
    assert saved_steps(folder_storage) == [1, 4]


@pytest.mark.parametrize("fails", [False, True])
def test_a_start_that_trains_from_the_beginning_scores_no_earlier_checkpoint(folder_storage, fails):
    with start(folder_storage) as ctx:
        for step, loss in enumerate([1, 3, 2], 1):
            score(ctx, {step: loss})
            save(ctx, step)
    with contextlib.suppress(ZeroDivisionError), start(folder_storage) as ctx:
        score(ctx, {1: 9})
        if fails:
            raise ZeroDivisionError
        ctx.train.report_training_metrics(1, {"loss": 9})
    make_run(folder_storage, [], keep=BEST)
    assert saved_steps(folder_storage) == [1, 3]


def test_a_score_that_reached_only_the_metrics_is_found_by_the_next_start(folder_storage):
    class LosesScores(FilesystemStore):
        def create(self, key, data):
            if b'"type":"score"' in data:
                raise errors.StorageError("No space left on device")
            return super().create(key, data)

    with start(LosesScores(folder_storage)) as ctx:
        for step in (1, 2, 3):
            save(ctx, step)
        score(ctx, {1: 2, 2: 1, 3: 3})
    with start(folder_storage) as ctx:
        score(ctx, {restore(ctx) + 1: 4})
        save(ctx, 4)
    assert saved_steps(folder_storage) == [2, 4]


def test_the_best_step_keeps_all_its_checkpoints(folder_storage):
    with start(folder_storage) as ctx:
        for step in (1, 2):
            score(ctx, {step: step})
            save(ctx, step, part="model")
            save(ctx, step, part="average")
    assert saved_steps(folder_storage) == [1, 1, 2]


def test_every_keeps_one_for_each_interval_when_no_save_hits_a_multiple(folder_storage):
    make_run(folder_storage, [7, 14, 19, 26, 30, 33, 38], keep=core.Keep(latest=1, every=10))
    assert saved_steps(folder_storage) == [14, 26, 30, 38]
