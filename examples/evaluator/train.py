"""Trains without ever validating. `evaluate.py` scores the checkpoints, and the best one is kept.

python examples/evaluator/train.py & python examples/evaluator/evaluate.py
"""

import torch
from task import make_model, make_points

from determined_lite import core

STEPS = 1000

keep = core.Keep(latest=1, best=1, metric="accuracy", smaller_is_better=False)
with core.init(run="circle", keep=keep) as ctx:
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer}
    for step in range(ctx.checkpoint.resume(state) + 1, STEPS + 1):
        points, labels = make_points(64)
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.train.report_training_metrics(step, {"loss": loss})
        stop = ctx.preempt.should_preempt()
        if stop or step % 200 == 0:
            ctx.checkpoint.save(state, step)
        if stop:
            break
