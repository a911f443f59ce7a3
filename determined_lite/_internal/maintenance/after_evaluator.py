"""Applies the `Keep` of an attempt that ended before its evaluator did."""

from determined_lite._internal.checkpoint import backlog, delete, scores
from determined_lite._internal.checkpoint.retention import Keep, expendable, ranking_metric
from determined_lite._internal.record.evaluators import Evaluator, EvaluatorWatch
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog


def apply_after_evaluator(log: RunLog, evaluator: str) -> None:
    """Delete what an ended attempt had to leave for an evaluator that has now finished."""
    watch = EvaluatorWatch(log)

    def policy_left(state: RunState) -> Keep | None:
        left = state.about.get("last_keep")
        is_current = left and left["attempt"] == len(state.attempts) and state.attempts[-1].end
        return Keep(**left["keep"]) if left and is_current else None

    def unwanted(state: RunState) -> list[str]:
        if (keep := policy_left(state)) is None:
            return []
        last, commits = state.attempts[-1], list(state.checkpoints.values())
        metric = ranking_metric(keep)
        # This evaluator counts as being at the last checkpoint, since it left out any others on purpose.
        live = [*watch.live(), Evaluator(evaluator, commits[-1].uuid)] if commits else []
        waiting = backlog.backlog(state, metric, live)
        return [
            uuid
            for uuid in expendable(keep, commits, scores.lag(state, metric))
            if uuid not in waiting.spared and uuid not in waiting.overdue
            if last.base or state.checkpoints[uuid].attempt == last.number
        ]

    log.refresh()
    if policy_left(log.state):
        log.check_complete()
        delete.log_deletion(log, unwanted)
    if policy_left(log.state):  # A new attempt may still be reading what it has deleted.
        delete.purge(log, log.state.deleting)
