"""A setting that the script builds differently takes effect when the run continues."""

import functools
import types

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as S, swa_utils

from determined_lite import errors
from tests.state.support import bits, save, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STOP, END = 7, 12


def decay(step, *, length):
    return 1 - step / length


def reading_arguments(optimizer, n):
    arguments = types.SimpleNamespace(steps=n)
    return S.LambdaLR(optimizer, lambda step: 1 - step / arguments.steps)


# Each is built from an optimizer and a length.
SCHEDULES = {
    "none": lambda o, n: [],
    "lambda": reading_arguments,
    "partial": lambda o, n: S.LambdaLR(o, functools.partial(decay, length=n)),
    "multiplicative": lambda o, n: S.MultiplicativeLR(o, lambda _: 1 - 1 / n),
    "step": lambda o, n: S.StepLR(o, n // 5),
    "multi-step": lambda o, n: S.MultiStepLR(o, [n // 4, n // 2]),
    "constant": lambda o, n: S.ConstantLR(o, total_iters=n // 3),
    "linear": lambda o, n: S.LinearLR(o, total_iters=n),
    "exponential": lambda o, n: S.ExponentialLR(o, 1 - 1 / n),
    "polynomial": lambda o, n: S.PolynomialLR(o, n, 2),
    "cosine": lambda o, n: S.CosineAnnealingLR(o, n, 0.001),
    "restarts": lambda o, n: S.CosineAnnealingWarmRestarts(o, n // 5, 2),
    "cyclic": lambda o, n: S.CyclicLR(o, o.defaults["lr"], 1, n // 5, mode="exp_range", gamma=0.9),
    "one-cycle": lambda o, n: S.OneCycleLR(o, o.defaults["lr"], n),
    "plateau": lambda o, n: S.ReduceLROnPlateau(o, factor=n / 40, patience=1),
    "swa": lambda o, n: swa_utils.SWALR(o, 0.01, n),
    "sequential": lambda o, n: S.SequentialLR(
        o, [S.LinearLR(o, total_iters=n // 3), S.CosineAnnealingLR(o, n)], [n // 3]
    ),
    "chained": lambda o, n: S.ChainedScheduler([S.ConstantLR(o, total_iters=n), S.ExponentialLR(o, 0.9)]),
    "two": lambda o, n: [S.ExponentialLR(o, 0.9), S.MultiStepLR(o, [n // 3])],
}


def build(schedule="none", length=15, lr=0.1, **options):
    model = nn.Linear(2, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.05}]
    optimizer = torch.optim.AdamW(groups, lr=lr, **options)
    schedulers = SCHEDULES[schedule](optimizer, length)
    schedulers = schedulers if isinstance(schedulers, list) else [schedulers]
    return {"model": model, "optimizer": optimizer} | {f"schedule{i}": s for i, s in enumerate(schedulers)}


def train(storage, state, stop, run="run", after_step=None, warm=None, **options):
    """Returns the rates and momenta that each step used, and the last checkpoint."""
    optimizer, used = state["optimizer"], []
    with start(storage, run, **options) as ctx:
        for step in range(ctx.checkpoint.resume(state, warm=warm), stop):
            used += [value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])]
            used = [float(value) for value in used]
            optimizer.zero_grad()
            state["model"](torch.ones(2)).backward()
            optimizer.step()
            for scheduler in (each for each in state.values() if isinstance(each, S.LRScheduler)):
                scheduler.step(*[1.0] * isinstance(scheduler, S.ReduceLROnPlateau))
            if after_step:
                after_step(step, optimizer)
        return used, ctx.checkpoint.save(state, stop).uuid


def lines(caplog):
    return [message for message in caplog.messages if message.startswith("Changed settings")]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_changed_schedule_goes_on_as_if_it_had_always_been_so(tmp_path, caplog, schedule):
    train(tmp_path, build(schedule), 3)
    train(tmp_path, build(schedule), 5)
    assert not lines(caplog)
    used, _ = train(tmp_path, build(schedule, lr=0.3), STOP)
    assert used == pytest.approx(train(tmp_path, build(schedule, lr=0.3), STOP, "faster")[0][-len(used) :])
    assert len(lines(caplog)) == 1
    used = (
        train(tmp_path, build(schedule, 30, 0.3), END - 2)[0]
        + train(tmp_path, build(schedule, 30, 0.3), END)[0]
    )
    assert used == pytest.approx(train(tmp_path, build(schedule, 30, 0.3), END, "longer")[0][-len(used) :])
    assert len(lines(caplog)) == (1 if schedule == "none" else 2)


def test_the_line_names_the_setting_and_the_rate(tmp_path, caplog):
    train(tmp_path, build("step", lr=torch.tensor(0.5)), 4)
    train(tmp_path, state := build("step", 25, torch.tensor(0.5)), 4)
    assert lines(caplog) == [
        "Changed settings take effect: step_size of schedule0 from 3 to 5, and the learning rate is now "
        "0.5, 0.05."
    ]
    assert isinstance(state["optimizer"].param_groups[0]["lr"], torch.Tensor)


def test_another_setting_leaves_the_schedule_as_it_was_loaded(tmp_path):
    train(tmp_path, before := build("one-cycle"), STOP)
    train(tmp_path, after := build("one-cycle", weight_decay=0.5, betas=(0.9, 0.7)), STOP)
    old, new = (state["optimizer"].param_groups[0] for state in (before, after))
    assert (new["lr"], new["betas"], new["weight_decay"]) == (old["lr"], (old["betas"][0], 0.7), 0.5)


def halve_once(step, optimizer):
    optimizer.param_groups[0]["lr"] /= 2 if step == 1 else 1


def test_a_rate_that_the_script_lowers_itself_is_no_change_and_follows_one(tmp_path, caplog):
    train(tmp_path, state := build(), 3, after_step=halve_once)
    assert train(tmp_path, state, 4)[0][0] == train(tmp_path, build(), 5)[0][0] == 0.05
    assert not lines(caplog)
    assert train(tmp_path, build(lr=0.4), 6)[0][0] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("before", "after", "after_step", "cause"),
    [
        ({"schedule": "cosine"}, {"length": 30}, halve_once, "does not follow from the earlier schedule"),
        ({"schedule": "one-cycle"}, {"length": 5}, None, "stepping the new schedule failed"),
        ({}, {"amsgrad": True}, None, "needs a running value"),
    ],
)
def test_a_change_whose_result_is_unknown_is_refused(tmp_path, before, after, after_step, cause):
    train(tmp_path, build(**before), STOP, after_step=after_step)
    with pytest.raises(errors.StateMismatch, match=cause):
        train(tmp_path, build(**before, **after), END)
    assert train(tmp_path, build(**before), END)[0]


def test_a_warm_start_trains_with_the_new_runs_settings(tmp_path):
    _, source = train(tmp_path, build("cosine"), STOP, "source")
    whole, _ = train(tmp_path, build("cosine", 30, 0.3), END, "whole")
    continued, _ = train(tmp_path, build("cosine", 30, 0.3), END - STOP, "continued", warm_start=source)
    assert continued == pytest.approx(whole[-len(continued) :])
    anew, _ = train(tmp_path, build("cosine", 30, 0.3), END, "anew", warm=["optimizer"], warm_start=source)
    assert anew == whole


def test_changed_hparams_win_over_a_checkpoint_that_recorded_no_settings(tmp_path):
    state = build("exponential")
    state["optimizer"].step(), state["schedule0"].step()
    save(tmp_path, state, hparams={"lr": 0.1})
    used, _ = train(
        tmp_path, build("exponential", lr=0.3), 2, hparams={"lr": 0.3}, allow_changed_hparams=True
    )
    assert used[0] == pytest.approx(0.3 * 14 / 15)


def test_a_scheduler_gives_its_rate_to_an_optimizer_that_is_not_saved(tmp_path):
    def rates(stop):
        state = build("exponential")
        with start(tmp_path) as ctx:
            for _ in range(ctx.checkpoint.resume({"schedule": state["schedule0"]}), stop):
                state["schedule0"].step()
            ctx.checkpoint.save({"schedule": state["schedule0"]}, stop)
        return bits([group["lr"] for group in state["optimizer"].param_groups])

    assert rates(3) == rates(3)


def test_an_object_that_saves_its_own_optimizer_follows_a_change_too(tmp_path):
    class Learner:
        def __init__(self, **settings):
            _, self.optimizer, self.scheduler = build("exponential", **settings).values()

        def state_dict(self):
            return {name: each.state_dict() for name, each in vars(self).items()}

        def load_state_dict(self, state):
            for name, each in vars(self).items():
                each.load_state_dict(state[name])

    for steps, lr in enumerate([0.1, 0.1, 0.3], 1):
        with start(tmp_path) as ctx:
            ctx.checkpoint.resume(state := {"learner": Learner(lr=lr)})
            state["learner"].scheduler.step()
            ctx.checkpoint.save(state, steps)
        assert state["learner"].optimizer.param_groups[0]["lr"] == pytest.approx(lr * (14 / 15) ** steps)


def test_a_script_that_builds_each_phase_as_the_step_needs_changes_nothing(tmp_path):
    train(tmp_path, build(), 3, "lowered", after_step=halve_once)
    assert train(tmp_path, build(lr=0.05), 4, "lowered")[0][0] == 0.05
    with start(tmp_path, "replaced") as ctx:
        ctx.checkpoint.resume(state := build())
        state |= build(lr=0.01)
        halve_once(1, state["optimizer"])
        ctx.checkpoint.save(state, 1)
    assert train(tmp_path, build(lr=0.01), 2, "replaced")[0][0] == 0.005


def test_a_schedules_function_may_read_the_hparams(tmp_path):
    for length in (10, 20):
        with start(tmp_path, hparams={"length": length}, allow_changed_hparams=True) as ctx:
            optimizer = build()["optimizer"]
            scheduler = S.LambdaLR(optimizer, lambda step: 1 - step / ctx.hparams["length"])
            if not ctx.checkpoint.resume(state := {"optimizer": optimizer, "scheduler": scheduler}):
                scheduler.step()
                ctx.checkpoint.save(state, 1)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * (1 - 1 / length))


def test_a_copy_of_an_hparam_follows_it_and_a_counter_does_not(tmp_path):
    def run(hparams, *, saves):
        state = {"average": {"decay": hparams["decay"], "updates": 0}}
        with start(tmp_path, hparams=hparams, allow_changed_hparams=True) as ctx:
            step = ctx.checkpoint.resume(state)
            if saves:
                state["average"]["updates"] += 5
                ctx.checkpoint.save(state, step + 1)
        return state["average"]

    run({"decay": 0.9, "warmup": 5}, saves=True)
    for _ in range(2):
        assert run({"decay": 0.99, "warmup": 0}, saves=False) == {"decay": 0.99, "updates": 5}
