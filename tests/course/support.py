"""A run whose every step depends on the seed, the random generator, the hparams and all earlier steps."""

import pathlib
import random

from determined_lite import core, open_run
from tests.tensorboard.support import curves


def train(storage, run, until, rate=1.0, **options):
    """Save and validate at every second step, and return the step that the run resumed at."""
    with core.init(checkpoint_storage=storage, run=run, hparams={"rate": rate}, **options) as ctx:
        random.seed(ctx.info.trial.trial_seed)
        model = {"weight": 0.0, "rate": rate}
        done = ctx.checkpoint.resume({"model": model})
        for step in range(done + 1, until + 1):
            model["weight"] += model["rate"] * (random.random() + ctx.info.trial.trial_seed % 97)
            ctx.train.report_training_metrics(step, {"weight": model["weight"], "by": ctx.info.attempt})
            if step % 2 == 0:
                ctx.checkpoint.save({"model": model}, step)
                ctx.train.report_validation_metrics(step, {"loss": abs(step - 4), "accuracy": step})
    return done


def column(storage, run, name="weight"):
    return [row[name] for row in open_run(run, storage).metrics()]


def board(storage, run):
    return curves(pathlib.Path(storage, "local/tensorboard/experiment", run, "trial/0"))
