"""The steps that are redone after a crash verify the resume."""

import contextlib
import json
import math
import os
import random

import pytest

from determined_lite import core, open_run
from tests.support.processes import run_script


def train(storage, metrics_at, *, until=40, **options):
    """Save at step 10 only, and crash at the end."""
    with (
        contextlib.suppress(ZeroDivisionError),
        core.init(checkpoint_storage=storage, run="job", **options) as ctx,
    ):
        for step in range(ctx.checkpoint.resume({"progress": {}}) + 1, until + 1):
            ctx.train.report_training_metrics(step, metrics_at(step))
            if step == 10:
                ctx.checkpoint.save({"progress": {}}, step).wait()
        raise ZeroDivisionError
    return open_run("job", storage).attempts[-1].resume_check


def loss(step):
    return 2 / step**0.3 + 0.1 * math.sin(step)


def bfloat16(value):
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 256) / 256, exponent)


# Each case gets the step, whether it is being redone, and a random number between -1 and 1.
HEALTHY = {
    "timings": lambda n, again, noise: {"loss": loss(n), "tokens/s": 9 + noise, "stepTime": 2 + noise},
    "a timing with an odd name": lambda n, again, noise: {"loss": loss(n), "pace": 2 + noise},
    "a timing without a loss": lambda n, again, noise: {"value": n * 0.5, "elapsed": n - 10.0 * again},
    "rounding that grows": lambda n, again, noise: {"loss": loss(n) * (1 + noise * 1e-7 * 1.5 ** (n - 10))},
    "mixed precision": lambda n, again, noise: {
        "loss": loss(n) * (1 + noise * 3e-4),
        "hits": 9 + (noise > 0),
    },
    "drift in metrics that are logged by step and epoch": lambda n, again, noise: {
        "loss_step": loss(n) * (1 + noise * 3e-4),
        "acc_step": 0.5 + (noise > 0) / 64,
        "epoch_correct": 90 + (noise > 0),
        "momentum_norm": 1 + noise * 1e-3,
    },
    "timings of a step": lambda n, again, noise: {
        "loss": loss(n),
        "timing/total": 2 + noise,
        "step/fwd": noise,
    },
    "a bfloat16 loss": lambda n, again, noise: {"loss": bfloat16(loss(n) * (1 + noise * 3e-4))},
    "a mean since the last report": lambda n, again, noise: {"loss": loss(n) + (again and n == 11)},
    "text and NaN": lambda n, again, noise: {"loss": math.nan, "file": f"sample-{noise}.png"},
}
FORGOTTEN = {
    "data position": (11, "loss", lambda n, again: {"loss": loss(n - 10 * again)}),
    "momentum": (12, "loss", lambda n, again: {"loss": loss(n) * (1 + again * 1e-4 * (n - 11))}),
    "scheduler": (21, "lr", lambda n, again: {"loss": loss(n), "lr": 0.1 if again or n <= 20 else 0.01}),
    "counter": (11, "tokens", lambda n, again: {"loss": loss(n), "tokens": 64 * (n - 10 * again)}),
    "epoch": (11, "epoch", lambda n, again: {"loss": loss(n), "epoch": (n - 10 * again) / 8}),
    "average": (11, "smooth", lambda n, again: {"loss": loss(n), "smooth": 2 - again * 0.9 ** (n - 10)}),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_raises_no_alarm(tmp_path, caplog, case):
    draw = random.Random(0).uniform
    assert train(tmp_path, lambda step: HEALTHY[case](step, False, draw(-1, 1))) == (0, None)
    assert train(tmp_path, lambda step: HEALTHY[case](step, True, draw(-1, 1)), until=50) == (30, None)
    assert "does not repeat" not in caplog.text


@pytest.mark.parametrize("case", FORGOTTEN)
def test_forgotten_state_is_found_and_announced_once(tmp_path, caplog, case):
    step, metric, metrics_at = FORGOTTEN[case]
    train(tmp_path, lambda step: metrics_at(step, False))
    check = train(tmp_path, lambda step: metrics_at(step, True))
    values = (metrics_at(step, False)[metric], metrics_at(step, True)[metric])
    assert check == (step - 11, (step, metric, *values))
    assert [f"{metric} at step {step}" in record.message for record in caplog.records] == [True]


def test_a_second_crash_is_compared_with_the_unbroken_attempt_and_show_prints_it(tmp_path):
    for shift in (0, 0, 1, 1):
        train(tmp_path, lambda step, shift=shift: {"loss": 1.5 + shift * (step > 12)})
    show = ("-m", "determined_lite", "show", "job", "--storage", tmp_path)
    text = run_script(tmp_path, *show)
    assert "Attempt 2  30 redone steps matched" in text
    assert "Attempt 4  differs: loss at step 13 is 2.5, and was 1.5 (2 redone steps matched" in text
    assert json.loads(run_script(tmp_path, *show, "--json"))["attempts"][3]["resume_check"] == {
        "matched": 2,
        "first_difference": {"step": 13, "metric": "loss", "earlier": 1.5, "later": 2.5},
    }


def test_changed_hparams_explain_a_difference_however_slow_git_is(tmp_path, caplog, monkeypatch):
    train(tmp_path, lambda step: {"loss": 1.5}, hparams={"lr": 1})
    (git := tmp_path / "git").write_text("#!/bin/sh\nsleep 0.5\n")
    git.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    check = train(tmp_path, lambda step: {"loss": 2.5}, hparams={"lr": 2}, allow_changed_hparams=True)
    assert check == (0, None) and "does not repeat" not in caplog.text
