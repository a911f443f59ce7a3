"""Which checkpoints retention leaves for a run's evaluators. These rules are pure."""

from collections.abc import Sequence
from typing import NamedTuple

from determined_lite._internal.record.evaluators import Evaluator
from determined_lite._internal.record.log.run_state import RunState

# How many checkpoints wait for a score while no evaluator is alive to give it.
MOST_UNATTENDED = 4


class Backlog(NamedTuple):
    spared: set[str]  # being read, or waiting for a score
    overdue: list[str]  # without a score and beyond the limit for an evaluator that is gone, oldest first
    is_abandoned: bool = False  # every evaluator went before its first report, so nothing has the metric


def backlog(state: RunState, metric: str | None, live: Sequence[Evaluator]) -> Backlog:
    """`metric` is the one by which retention keeps the best checkpoints, if it does."""
    spared = {evaluator.reading for evaluator in live if evaluator.reading}
    if metric is None or "evaluators" not in state.about:
        return Backlog(spared, [])
    commits = [commit for commit in state.current_checkpoints if commit.usable]
    unscored = [commit.uuid for commit in commits if metric not in commit.validation]
    known = {evaluation.evaluator for evaluation in state.evaluations}
    givers = {evaluation.evaluator for evaluation in state.evaluations if metric in evaluation.metrics}
    order = {uuid: number for number, uuid in enumerate(state.checkpoints)}
    for evaluator in live:
        # Until its first report, any evaluator may be the one that gives the metric.
        if evaluator.name in givers or evaluator.name not in known:
            spared.update(uuid for uuid in unscored if order[uuid] >= order.get(evaluator.reading or "", 0))
    is_abandoned = not (live or known) and len(unscored) == len(commits)
    if is_abandoned or (givers and not any(evaluator.name in givers for evaluator in live)):
        spared.update(unscored[-MOST_UNATTENDED:])
        return Backlog(spared, [uuid for uuid in unscored if uuid not in spared], is_abandoned)
    return Backlog(spared, [])
