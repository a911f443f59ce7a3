"""Training scripts. Their arguments name the mistakes that they make."""

NUMPY = """
import json, pickle, sys, time
import numpy
from determined_lite import core

flags = set(sys.argv[1:])
print("the script's own output")
with core.init({arguments}) as ctx:
    numpy.random.seed(None if "unseeded" in flags else ctx.info.trial.trial_seed)
    samples = numpy.random.randn(7, 3)
    parts = dict(
        model=dict(weights=numpy.zeros(3)),
        optimizer=dict(momentum=numpy.zeros(3), lr=0.1),
        scheduler=dict(steps=0),
        data=dict(position=0),
    )
    model, optimizer, scheduler, data = parts.values()
    state = dict((name, part) for name, part in parts.items() if f"forget-{{name}}" not in flags)

    def save(step):
        if "store_path" not in flags:
            return ctx.checkpoint.save(state, step)
        with ctx.checkpoint.store_path(dict(steps_completed=step, time=time.time())) as (path, _):
            (path / "state.pkl").write_bytes(pickle.dumps(state))
            (path / "step.json").write_text(json.dumps(step))

    done = 0
    if "store_path" in flags and "start-over" not in flags and ctx.info.latest_checkpoint:
        with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as path:
            done = json.loads((path / "step.json").read_text())
            for name, part in pickle.loads((path / "state.pkl").read_bytes()).items():
                state[name].update(part)
    elif not flags & {{"store_path", "start-over"}}:
        done = ctx.checkpoint.resume(state)
    assert not (done and "crash" in flags), "cannot go on"

    for step in range(done + 1, 13):
        error = model["weights"] - samples[data["position"] % 7]
        data["position"] += 1
        optimizer["momentum"] = 0.9 * optimizer["momentum"] + error
        model["weights"] -= optimizer["lr"] * optimizer["momentum"]
        scheduler["steps"] += 1
        optimizer["lr"] = 0.1 / scheduler["steps"]
        timing = dict(clock=time.time()) if "timed" in flags else dict()
        if "silent" not in flags:
            ctx.train.report_training_metrics(step, dict(loss=(error**2).sum(), **timing))
        stop = "deaf" not in flags and ctx.preempt.should_preempt()
        if stop and "unsaved" in flags:
            break
        due = ctx.checkpoint.is_due(600) if "is_due" in flags else step % 3 == 0 and "rare" not in flags
        if stop or due or step == 12:
            save(step)
        if stop:
            break
"""

# It forks its second rank, because under torchrun each of the six starts would import torch three times.
TWO_RANKS = """
import os, numpy
from determined_lite import core
from determined_lite.testing._ranks import free_port, launcher_environment

port = free_port()
child = os.fork()
variables = launcher_environment(0 if child else 1, 2, 1, port)
os.environ.update({name: str(value) for name, value in variables.items()})

with core.init() as ctx:
    own = numpy.random.default_rng(ctx.distributed.rank)
    weights, total = numpy.zeros(2), numpy.zeros(2)
    state = {"weights": weights, "own": own, "total": total}
    done = ctx.checkpoint.resume(state)
    if done == 6 and ctx.distributed.rank == 1:
        total[:] = 0  # a mistake that rank 0 and the metrics never see
    for step in range(done + 1, 13):
        noise = own.normal(size=2)
        weights += sum(ctx.distributed.allgather(noise))
        total += noise
        ctx.train.report_training_metrics(step, {"loss": weights.sum()})
        stop = ctx.preempt.should_preempt()
        if stop or step % 6 == 0:
            ctx.checkpoint.save(state, step)
        if stop:
            break
assert not child or os.waitpid(child, 0)[1] == 0
"""
