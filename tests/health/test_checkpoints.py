import json
import math

import numpy
import pytest
import torch

from determined_lite import core, open_run
from determined_lite._internal.maintenance import gc_rules
from determined_lite._internal.search import retention
from tests.cli.support import det_lite
from tests.health.support import marks
from tests.support.training import restore, save


def opened(storage, **options):
    return core.init(checkpoint_storage=storage, run="job", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf])
def test_dead_weights_never_replace_the_last_healthy_checkpoint(tmp_path, dtype, value):
    model = torch.nn.Linear(3, 3, dtype=dtype)
    with opened(tmp_path, keep=core.Keep(latest=2)) as ctx:
        for step in range(1, 7):
            if step == 3:
                model.bias.data[1] = value
            ctx.checkpoint.save({"model": model}, step)
    assert marks(tmp_path) == [(2, True), (5, False), (6, False)]
    assert [checkpoint.healthy for checkpoint in open_run("job", tmp_path).checkpoints()] == [
        True,
        False,
        False,
    ]


def test_arrays_are_the_weights_of_a_state_without_a_module(tmp_path):
    state = {"train": {"weights": numpy.ones(4), "best": numpy.full(2, math.inf)}}
    with opened(tmp_path) as ctx:
        ctx.checkpoint.resume(state)
        for step, value in enumerate([1, math.inf, math.nan], 1):
            state["train"]["weights"][2] = value
            ctx.checkpoint.save(state, step)
    assert marks(tmp_path) == [(1, True), (2, False), (3, False)]


def test_masks_placeholders_and_skipped_steps_are_healthy(tmp_path):
    model = torch.nn.Linear(3, 3)
    model.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
    model.register_buffer("unset", torch.full((3,), math.nan))
    model.register_buffer("least", torch.full((3,), math.inf))
    model.allowed = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    records = {"best_loss": math.inf, "best": torch.tensor(math.inf), "losses": torch.zeros(5)}
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "records": records}
    with opened(tmp_path, guard=core.Guard()) as ctx:
        ctx.checkpoint.resume(state)
        for step, factor in enumerate([1, math.inf, math.nan, math.inf, math.inf], 1):
            optimizer.zero_grad()
            loss = model(torch.ones(3)).square().sum() * factor
            scaler.scale(loss).backward()
            ctx.checkpoint.save(state, 2 * step - 1)  # with gradients that have overflowed
            scaler.step(optimizer)
            scaler.update()
            records["losses"][step - 1] = loss.item()
            ctx.train.report_training_metrics(2 * step, {"loss": loss, "best_loss": math.inf})
            ctx.checkpoint.save(state, 2 * step)
    assert marks(tmp_path) == [(step, True) for step in range(1, 11)]


def test_a_scaler_that_skips_every_step_does_not_cost_the_last_good_checkpoint(tmp_path):
    state = {"model": torch.nn.Linear(1, 1), "scaler": torch.amp.GradScaler("cpu")}
    with opened(tmp_path, keep=core.Keep(latest=1)) as ctx:
        for step in range(1, 31):
            ctx.train.report_training_metrics(step, {"loss": 1.0 if step <= 5 else math.nan})
            if step % 5 == 0:
                ctx.checkpoint.save(state, step)
    assert (5, True) in marks(tmp_path) and marks(tmp_path)[-1] == (30, False)


def diverge(storage, **options):
    with opened(storage, **options) as ctx:
        for step in range(1, 6):
            total = 1.0 if step <= 2 else math.nan
            ctx.train.report_training_metrics(step, {"loss": total, "loss/empty_class": math.nan})
            save(ctx, step)


@pytest.mark.usefixtures("no_scaler")
def test_the_losses_mark_the_scripts_own_files_even_after_a_resume(tmp_path):
    diverge(tmp_path, keep=core.Keep(latest=1))
    with opened(tmp_path, keep=core.Keep(latest=1)) as ctx:
        save(ctx, restore(ctx) + 1)
    assert marks(tmp_path) == [(2, True), (6, False)]


@pytest.mark.usefixtures("no_scaler")
def test_gc_and_a_search_keep_the_newest_healthy_checkpoint_and_commands_mark_the_others(tmp_path):
    diverge(tmp_path)
    state = open_run("job", tmp_path)._log.state
    steps = lambda uuids: sorted(state.checkpoints[uuid].step for uuid in uuids)  # noqa: E731
    assert steps(gc_rules.expired(state, core.Keep(latest=1))) == [1, 3, 4]
    state.about["trial"] = 1
    for latest, kept in ((0, [2]), (1, [2, 5])):
        assert steps(retention.wanted({"job": state}, retention.Saves(0, 0, latest), "loss", True)) == kept

    def output(*words):
        return det_lite(*words, "job", "--storage", tmp_path).stdout

    assert ["unhealthy" in line for line in output("checkpoints").splitlines()[1:]] == [False] * 2 + [
        True
    ] * 3
    assert "Step 3 is unhealthy" in output("show") and "'loss' was nan at step 3" in output("show")
    shown = json.loads(output("show", "--json"))["unhealthy_checkpoints"]
    assert [checkpoint["steps_completed"] for checkpoint in shown] == [3, 4, 5]
