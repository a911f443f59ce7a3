"""The script with which the first release wrote the runs in format-1/."""

import os
import signal
import sys

import numpy
import torch

from determined_lite import core


def make_state(step):
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, step)
    torch.nn.init.constant_(model.bias, -step)
    plain = {"pair": (step, b"bytes"), 3: numpy.full(2, step), "half": torch.full((2,), step).bfloat16()}
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "plain": plain}


def train():
    """Preempted at step 2, killed at step 5, and preempted again at step 6."""
    keep = core.Keep(latest=2, best=1, metric="loss")
    with core.init(run="train", hparams={"lr": 0.1}, keep=keep) as ctx:
        attempt = ctx.info.attempt
        ctx.train.set_metadata({"dataset": "none"})
        for step in range(ctx.checkpoint.resume(make_state(0)) + 1, 7):
            ctx.train.report_training_metrics(step, {"attempt_number": attempt, "limit": float("inf")})
            if step <= 4:
                ctx.train.report_validation_metrics(step, {"loss": step})
            if step != 5:
                ctx.checkpoint.save(make_state(step), step).wait()
            elif attempt == 2:
                ctx.train.get_experiment_best_validation()  # which stores the row that will be abandoned
                os.kill(os.getpid(), signal.SIGKILL)
            if step in (2, 6):
                ctx.preempt.acknowledge_preemption_signal()
                return


def export():
    """Enough commits for a snapshot."""
    with core.init(run="export", keep=core.Keep(latest=1)) as ctx:
        for step in range(1, 11):
            with ctx.checkpoint.store_path({"steps_completed": step}) as (path, _):
                (path / "weights.txt").write_text(str(step))


if __name__ == "__main__":
    {"train": train, "export": export}[sys.argv[1]]()
