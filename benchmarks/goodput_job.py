"""The job that goodput.py kills. Its one argument is a JSON object of settings.

Each rank appends what it has reached, and when, to a file of its own.
"""

import json
import os
import pathlib
import sys
import time

SETTINGS = json.loads(sys.argv[1])
FOLDER, RANK = pathlib.Path(SETTINGS["folder"]), int(os.environ.get("RANK", "0"))


def mark(name, step=None):
    with (FOLDER / f"marks-{RANK}").open("a") as file:
        file.write(json.dumps([name, step, time.monotonic(), os.getpid()]) + "\n")


mark("started")

import torch  # noqa: E402
from torch import distributed  # noqa: E402


def train(model, done, after_step):
    """A step waits as it would for a GPU, so that its length does not depend on the machine."""
    mark("resumed", done)
    assert all(weight[0] == done for weight in model)
    for step in range(done + 1, sys.maxsize):
        time.sleep(SETTINGS["step_seconds"])
        if distributed.is_initialized():
            distributed.all_reduce(torch.ones(1))
        for weight in model:
            weight.data[0] += 1
        after_step(step, is_due=step % SETTINGS["save_every"] == 1)
        mark("step", step)


def with_determined_lite(model):
    from determined_lite import core

    def after_step(step, is_due):
        ctx.train.report_training_metrics(step, {"loss": 1 / step})
        if (stop := ctx.preempt.should_preempt()) or is_due:
            ctx.checkpoint.save({"model": model}, step)
        if stop:
            sys.exit()

    with core.init(checkpoint_storage=FOLDER / "storage", run="job", keep=core.Keep(latest=1)) as ctx:
        mark("opened")
        train(model, ctx.checkpoint.resume({"model": model}), after_step)


def with_torch_save(model):
    path, partial, done = FOLDER / "state.pt", FOLDER / "state.partial", 0

    def after_step(step, is_due):
        if is_due and RANK == 0:
            with partial.open("wb") as file:
                torch.save({"model": model.state_dict(), "step": step}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)

    mark("opened")
    if path.exists():
        saved = torch.load(path, mmap=True)
        model.load_state_dict(saved["model"])
        done = saved["step"]
        del saved
    train(model, done, after_step)


def main():
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    model = torch.nn.ParameterList(torch.zeros(1 << 20) for _ in range(SETTINGS["mebibytes"] // 4))
    mark("built")
    {"determined_lite": with_determined_lite, "torch.save": with_torch_save}[SETTINGS["contender"]](model)


if __name__ == "__main__":
    main()
