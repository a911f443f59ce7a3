"""The script that wrote the runs in format-2/. Its tests use the same classes and states."""

import collections
import dataclasses
import enum
import math
import pathlib
import subprocess
import sys

import numpy
import torch

from determined_lite import core, data, errors, open_run

Pair = collections.namedtuple("Pair", "left right")


class Phase(enum.Enum):
    WARM_UP = 1
    DECAY = 2


@dataclasses.dataclass
class Progress:
    phase: Phase
    pair: Pair
    sparse: torch.Tensor


def read_shard(shard):
    return range(shard * 100, shard * 100 + 20)


def torch_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.DataParallel(torch.nn.Linear(2, 2)))
    model.register_buffer("count", torch.zeros(1), persistent=False)
    return {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "progress": Progress(Phase.WARM_UP, Pair(0, 0), torch.zeros(2, 2).to_sparse()),
        "loader": data.ResumableLoader(range(10**12), batch_size=2, seed=0),
        "stream": data.ResumableStream(range(4), read=read_shard, batch_size=2, seed=0, shuffle_buffer=8),
    }


def advance(state):
    """Take one step, and the first batch of the next step's accumulation."""
    model, optimizer = state["model"], state["optimizer"]
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model(torch.full((2,), 3.0)).sum().backward()
    model.count += 7
    progress = state["progress"]
    progress.phase, progress.pair, progress.sparse = Phase.DECAY, Pair(1, "b"), torch.eye(2).to_sparse()
    for _ in range(3):
        next(state["loader"]), next(state["stream"])


def jax_state(value):
    import jax

    return {"arrays": {"half": jax.numpy.full(2, value, "bfloat16"), "key": jax.random.key(value)}}


def values():
    with core.init(run="values") as ctx:
        state = torch_state()
        ctx.checkpoint.resume(state)
        advance(state)
        ctx.train.report_media(1, {"sample": "some text"})
        ctx.checkpoint.save(state, 1)
    with core.init(run="jax") as ctx:
        ctx.checkpoint.save(jax_state(5), 1)


def guarded(run, steps, **options):
    """Return the samples that it has trained on. Sample 14 ruins the weights."""
    with core.init(run=run, guard=core.Guard(), **options) as ctx:
        batches = data.ResumableLoader(range(100), shuffle=False)
        state = {"weights": numpy.ones(1), "seen": [], "data": batches}
        for step in range(ctx.checkpoint.resume(state) + 1, steps + 1):
            ctx.train.report_training_metrics(step, {"loss": float(state["weights"][0])})
            state["seen"].append(int(next(batches)[0]))
            if state["seen"][-1] == 14:
                state["weights"][:] = math.nan
            if step % 10 == 0:
                ctx.checkpoint.save(state, step).wait()
    return state["seen"]


def det_lite(*arguments, check=True):
    subprocess.run([sys.executable, "-m", "determined_lite", *arguments], check=check)


def course():
    try:
        guarded("guarded", 30)
    except errors.Diverged:
        guarded("guarded", 30)
    guarded("fork", 30, fork="guarded@20")
    run = open_run("guarded")
    run.annotate(add_tags="baseline", note="a note")
    run.checkpoint(20).report_metrics({"accuracy": 0.5})
    det_lite("rewind", "guarded@20", "--yes")


def repaired():
    """Lose the last commit together with its copy."""
    guarded("repaired", 10)
    folder = pathlib.Path("storage/.det-lite/runs/repaired")
    for path in [*folder.glob("log*/*.json"), *folder.glob("snapshot.json")]:
        if path.name == "snapshot.json" or '"commit"' in path.read_text():
            path.unlink()
    det_lite("repair", "repaired", "--yes")


def search():
    """The entrypoint fails after its run has completed, and succeeds when it is run again."""
    det_lite("run", "experiment.yaml", check=False)
    pathlib.Path("ready").touch()
    det_lite("run", "experiment.yaml")
    pathlib.Path("ready").unlink()


if __name__ == "__main__":
    for write in (values, course, repaired, search):
        write()
