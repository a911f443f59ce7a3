"""Carries out a garbage collection plan. It deletes only planned items, and checks each one again."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import delete
from determined_lite._internal.maintenance import gc_plan, gc_removal, gc_rules
from determined_lite._internal.maintenance.gc_plan import Item, Plan, RunPlan
from determined_lite._internal.record.evaluators import EvaluatorWatch
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import LeaseWatcher
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, lookup
from determined_lite._internal.storage.store import UnfinishedWrite

logger = logging.getLogger(__name__)

# A temporary file must be this old to be deleted, because another process may still be writing it.
_WRITE_SECONDS = 5.0
_PURGED_AT_ONCE = 16


class Outcome(NamedTuple):
    deleted: list[Item]
    errors: list[str]


def carry_out(plan: Plan) -> Outcome:
    """Delete the planned items. An error in one run does not stop the others."""
    outcome = Outcome([], [])
    failed: set[str] = set()

    def for_each_run(step: Callable[[_Collector], None]) -> None:
        def guarded(collector: _Collector) -> None:
            try:
                if collector.name not in failed:
                    step(collector)
            except errors.Error as error:
                failed.add(collector.name)
                outcome.errors.append(f"Run {collector.name!r}: {error}")

        lookup.for_each(plan.store, guarded, collectors)

    collectors = [_Collector(plan, run, outcome.deleted) for run in plan.runs if run.items]
    # Log all removals first, because a removed run's pins on other runs' checkpoints no longer count.
    for_each_run(_Collector.fence)
    for_each_run(_Collector.collect)
    try:
        _wait_for_writes(plan, plan.shared)
        for write in plan.shared:
            write.discard()
            outcome.deleted.append(Item(None, gc_plan.TEMPORARY, write.key, write.size))
    except errors.StorageError as error:
        outcome.errors.append(str(error))
    return outcome


def _wait_for_writes(plan: Plan, writes: Sequence[UnfinishedWrite]) -> None:
    """Wait until any write that was in progress when the plan was made has had time to finish."""
    if writes:
        age = max(time.time() - max(write.modified for write in writes), time.monotonic() - plan.made)
        time.sleep(max(_WRITE_SECONDS - age, 0))


class _Collector:
    _log: RunLog

    def __init__(self, plan: Plan, run: RunPlan, deleted: list[Item]) -> None:
        self.name = run.name
        self._plan = plan
        self._run = run
        self._deleted = deleted

    def fence(self) -> None:
        run = self._run
        removes = bool(run.ids(gc_plan.WHOLE_RUN)) and run.state.removing is None
        is_dead = (removes or run.garbage.doubtful) and self._confirm_dead()
        self._log = lookup.open_for_writing(self._plan.store, self.name)
        if removes:
            if not (is_dead and self._log.begin_removal(self._is_as_planned)):
                raise errors.RunInUse("It has changed since the plan was made, so it is not removed.")
        elif is_dead:
            self._log.abandon(set(run.garbage.doubtful))

    def _confirm_dead(self) -> bool:
        """Confirm that the run is dead by watching its heartbeat. The plan only compared clocks."""
        if gc_plan.is_quiet(self._run.state):
            return True
        last = self._run.state.attempts[-1]
        if (left := self._plan.made + last.lease - time.monotonic()) > 0:
            logger.info("Run %r seems lost. Watching its heartbeat for %.0f s to be sure.", self.name, left)
        read = functools.partial(heartbeat.read_heartbeat, self._plan.store, self.name, last.number)
        surveyed = (self._run.heartbeat, self._plan.made)
        return not LeaseWatcher(Holder.stored(last.holder), last.lease, read, surveyed).wait()

    def _has_same_attempts(self, state: RunState) -> bool:
        planned = self._run.state
        return (state.removals, len(state.attempts)) == (planned.removals, len(planned.attempts))

    def _is_as_planned(self, state: RunState) -> bool:
        return (
            self._has_same_attempts(state) and state.checkpoints.keys() <= self._run.state.checkpoints.keys()
        )

    def collect(self) -> None:
        run, log = self._run, self._log
        delete.log_deletion(log, self._still_unwanted, is_pinned=self._is_pinned)

        planned = {*run.ids(gc_plan.CHECKPOINT), *run.ids(gc_plan.HALF_DELETED)}
        uuids = [uuid for uuid in log.state.deleting if uuid in planned]
        batches = [uuids[start : start + _PURGED_AT_ONCE] for start in range(0, len(uuids), _PURGED_AT_ONCE)]
        try:
            lookup.for_each(log.store, lambda batch: delete.purge(log, batch), batches)
        finally:
            gone = planned.difference(log.state.checkpoints, log.state.deleting)
            self._report(gone, gc_plan.CHECKPOINT, gc_plan.HALF_DELETED)

        dead = set(self._garbage(log.state).orphaned)
        orphaned = [uuid for uuid in run.ids(gc_plan.UNFINISHED_SAVE) if uuid in dead]
        delete.sweep(log, orphaned)
        self._report(set(orphaned), gc_plan.UNFINISHED_SAVE)

        if run.ids(gc_plan.WHOLE_RUN):
            gc_removal.finish_removal(log, self.name, take_over=self._plan.options.take_over)
            self._report({self.name}, gc_plan.WHOLE_RUN)
        self._discard_temporaries()

    def _garbage(self, state: RunState) -> gc_rules.Garbage:
        options = self._plan.options._replace(remove=False)  # By now the log says whether the run is removed.
        is_gone = gc_plan.gone_test(self._plan.store)
        evaluators = EvaluatorWatch(self._log).live()
        return gc_rules.garbage(state, options, seems_lost=False, is_gone=is_gone, evaluators=evaluators)

    def _still_unwanted(self, state: RunState) -> list[str]:
        planned = set(self._run.garbage.unwanted)
        return [uuid for uuid in self._garbage(state).unwanted if uuid in planned]

    def _is_pinned(self, commit: Commit) -> bool:
        is_removal = self._log.state.removing is not None
        return gc_rules.pin_test(self._plan.options, is_removal, gc_plan.gone_test(self._plan.store))(commit)

    def _discard_temporaries(self) -> None:
        writes = self._run.temporaries
        _wait_for_writes(self._plan, writes)
        self._log.refresh()
        if self._has_same_attempts(self._log.state) or not self._log.state.attempts:
            for write in writes:
                write.discard()
            self._report({write.key for write in writes}, gc_plan.TEMPORARY)

    def _report(self, ids: set[str], *kinds: str) -> None:
        self._deleted += [item for item in self._run.items if item.kind in kinds and item.id in ids]
