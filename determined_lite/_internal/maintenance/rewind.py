"""Rewinds a run that is not running."""

from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, launches, lookup
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.rewind import redraw


class Plan(NamedTuple):
    log: RunLog
    attempts: int  # how many the run had when the plan was made
    target: Commit
    set_aside: list[Commit]
    brought_back: list[Commit]


def plan_rewind(store: ObjectStore, checkpoint: str) -> Plan:
    """Say what a rewind to `checkpoint` would change, or raise if it is not possible. This writes nothing."""
    log, target = names.find_resume_point(store, checkpoint)
    state = log.state
    if experiment := state.about.get("experiment"):
        raise errors.Error(
            f"Run {log.name!r} is a trial of {experiment!r}, whose result a rewind would make untrue. "
            f"Branch from it with `det-lite continue {checkpoint}`."
        )
    if launches.seems_live(log.store, log.name, state):
        raise _in_use(log)
    manifest = Catalog(log.store).manifest(target.uuid)
    transfer.verify(log.store, target.uuid, manifest.files)
    aside = {commit.uuid for commit in state.set_aside_by_rewind(target.uuid)}
    changed = [commit for commit in state.checkpoints.values() if commit.set_aside != (commit.uuid in aside)]
    return Plan(
        log,
        len(state.attempts),
        target,
        set_aside=[commit for commit in changed if not commit.set_aside],
        brought_back=[commit for commit in changed if commit.set_aside],
    )


def rewind(plan: Plan) -> None:
    """One entry in the log does it. If this is interrupted, doing it again also corrects TensorBoard."""
    log = lookup.open_for_writing(plan.log.store, plan.log.name)
    if len(log.state.attempts) == plan.attempts and not log.state.attempts[-1].end:
        # A process in the same job or on another machine may only seem to be dead.
        if heartbeat.is_held(log, Holder.current()._replace(job=None)):
            raise _in_use(log)
        summary = heartbeat.read_heartbeat(log.store, log.name, plan.attempts)
        summary.pop("time", None)
        log.end_attempt(plan.attempts, {**summary, "outcome": "failed", "reason": "it recorded no outcome"})
    log.rewind(plan.target.uuid, plan.attempts)
    redraw(log)


def _in_use(log: RunLog) -> errors.RunInUse:
    return errors.RunInUse(f"Run {log.name!r} is running. End it first, with `det-lite stop --wait`.")
