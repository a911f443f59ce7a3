import time

from determined_lite import core, open_run
from determined_lite._internal.ranks.collectives import SocketGroup
from tests.support.ranks import run_ranks

LOSSES = (0.9, 0.5, 0.7, 0.3)


def leave_collectives_last():
    exchange = SocketGroup._exchange
    SocketGroup._exchange = lambda *arguments: (exchange(*arguments), time.sleep(0.05))[0]


def pipeline(rank, storage):
    """Every rank reports `seen`, only the later ones have a loss, and the last has a long text."""
    best = []
    with core.init(run="job", checkpoint_storage=storage) as ctx:
        if rank == 0:
            leave_collectives_last()
        for step, loss in enumerate(LOSSES, 1):
            ctx.train.report_training_metrics(step, {"seen": rank, **({"loss": rank} if rank else {})})
            if rank:
                ctx.train.report_validation_metrics(step, {"loss": loss * rank})
            ctx.preempt.should_preempt()
            best.append(ctx.train.get_experiment_best_validation())
            ctx.preempt.should_preempt()
        if rank == 2:
            ctx.train.report_metrics("samples", 4, {"text": 'é"' * 100_000})
    return best


def test_each_metric_comes_from_the_lowest_rank_that_reports_it_and_all_agree_on_the_best(tmp_path):
    assert run_ranks(pipeline, 3, tmp_path) == [[0.9, 0.5, 0.5, 0.3]] * 3
    run = open_run("job", tmp_path)
    assert [(row["seen"], row["loss"]) for row in run.metrics("training")] == [(0, 1)] * 4
    assert tuple(row["loss"] for row in run.metrics("validation", all_attempts=True)) == LOSSES
    assert run.metrics("samples") == [{"steps_completed": 4, "text": 'é"' * 100_000}]
