"""What a trial's run tells its experiment.

An attempt that the search starts puts a `search` field in its summary. That tells it from an attempt that
the user starts by hand, and holds the results of its checks.
"""

from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.heartbeat import read_heartbeat
from determined_lite._internal.search.log.entries import Checks
from determined_lite._internal.search.log.state import merged_checks
from determined_lite._internal.search.plan import Plan

SUMMARY_FIELD = "search"


def checked_names(plan: Plan) -> list[str | None]:
    """A check's result holds only until one of these is corrected."""
    return [plan.metric, plan.time_metric]


def checks_of(log: RunLog, plan: Plan) -> Checks:
    """Merge the checks of a trial's attempts. A resumed script need not repeat what an earlier start did."""
    checks: Checks = {}
    for attempt in log.state.attempts:
        summary = attempt.end or read_heartbeat(log.store, log.name, attempt.number)
        if field := summary.get(SUMMARY_FIELD):
            is_current = field["names"] == checked_names(plan)
            valid = {kind: text for kind, text in field["checks"].items() if is_current or text is None}
            checks = merged_checks(checks, valid)
    if checks.get("hparams") and _has_unchecked_work(log.state):
        del checks["hparams"]
    return checks


def _has_unchecked_work(run: RunState) -> bool:
    """An attempt that was killed after a save may have read the hparams since its last heartbeat."""
    killed = {attempt.number for attempt in run.attempts if SUMMARY_FIELD not in (attempt.end or {})}
    return any(attempt.base and attempt.base.attempt in killed for attempt in run.attempts)


def last_own_attempt(run: RunState) -> int:
    """The number of the last attempt that the search started, or 0 if the run is no trial."""
    if not run.about.get("trial"):
        return 0
    marked = [attempt.number for attempt in run.attempts if SUMMARY_FIELD in (attempt.end or {})]
    # Earlier releases did not mark attempts, and never started a completed trial again.
    completed = (attempt.number for attempt in run.attempts if attempt.outcome == "completed")
    return marked[-1] if marked else next(completed, len(run.attempts))


def own_checkpoints(run: RunState) -> list[Commit]:
    last = last_own_attempt(run)
    return [commit for commit in run.checkpoints.values() if commit.attempt <= last]
