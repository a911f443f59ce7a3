"""A guarded training loop without torch. Its weight is the sum of the batches that it has trained on."""

import math

import numpy

from determined_lite import core, errors, open_run


def marks(storage):
    """Each checkpoint's step, and whether it is healthy."""
    commits = open_run("job", storage)._log.state.current_checkpoints
    return [(commit.step, not commit.unhealthy) for commit in commits]


def train(
    storage,
    batches,
    *,
    poison=(),
    ruin=math.nan,
    steps=60,
    accumulate=1,
    every=10,
    until=None,
    reports=1,
    on_ruin=lambda: None,
    **options,
):
    """Return the samples that it has trained on in all. A `poison` sample ruins the weight for good."""
    options = {"run": "job", "guard": core.Guard(), "keep": core.Keep(latest=1), **options}
    with core.init(checkpoint_storage=storage, **options) as ctx:
        state = {"weights": numpy.ones(2), "seen": [], "data": batches}
        for step in range(ctx.checkpoint.resume(state) + 1, steps + 1):
            loss = float(state["weights"][0]) + 0.01 * math.sin(step)
            for _ in range(accumulate):
                state["seen"].append(sample := int(next(batches)[0]))
                if sample in poison:
                    state["weights"][:] = ruin
                    on_ruin()
            if step % reports == 0:
                ctx.train.report_training_metrics(step, {"loss": loss})
            if step % every == 0:
                ctx.checkpoint.save(state, step)
            if step == until:
                break
    return state["seen"]


def recover(storage, make_batches, **options):
    """Start the run again until it completes. Return its samples, and the guard's messages."""
    messages = []
    while len(messages) < 8:
        try:
            return train(storage, make_batches(), **options), messages
        except errors.Diverged as error:
            messages.append(str(error))
    raise AssertionError(messages)
