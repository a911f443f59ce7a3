"""A run's log, with one method for each kind of entry. No other module writes to it.

Each method decides on the replayed state. If another process appends first, it reads that entry and
decides again, so an entry always follows the state that it was decided on.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, cast

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log import entries
from determined_lite._internal.record.log.append_log import Entry, Log
from determined_lite._internal.record.log.entries import Kind, RunEntry
from determined_lite._internal.record.log.run_state import AttemptEntry, RunState
from determined_lite._internal.storage.store import ObjectStore

Proposal = Callable[[RunState], RunEntry | None]
Condition = Callable[[RunState], bool]
# Given what is known about a run, it returns the fields to set.
AboutChange = Callable[[dict[str, Any]], dict[str, Any]]


class RunLog(Log[RunState]):
    """The entries that any process may write. A run that does not exist has no attempts."""

    def __init__(self, store: ObjectStore, name: str, *, exclusive: bool = True) -> None:
        self.name = name
        super().__init__(
            store,
            layout.run(name),
            RunState,
            exclusive=exclusive,
            check=RunState.check,
            formats=entries.FORMATS,
        )

    def check_complete(self) -> None:
        """Also raise if an attempt has stored files, though the log ends before it began."""
        if self._is_complete:
            return
        # A suspended attempt may write to its folder after the run's removal.
        last = 0 if self.state.removals else max(self.files.numbers("attempts"), default=0)
        super().check_complete()
        while last > len(self.state.attempts) and not self.state.removals:
            self._read_through(self.length, f"though attempt {last} has stored files")

    def begin_attempt(
        self,
        number: int,
        hold: entries.Hold,
        choose_base: Callable[[RunState], str | None],
        about: dict[str, Any],
    ) -> bool:
        """False if another process has begun attempt `number` first."""

        def propose(state: RunState) -> entries.Attempt | None:
            if state.removing is not None:
                raise errors.RunExists(
                    f"Run {self.name!r} is being removed from {self.store.url}, and cannot be continued. "
                    "Finish that with `det-lite gc`, or choose another name."
                )
            if len(state.attempts) + 1 != number:
                return None
            return {"type": "attempt", **hold, "base": choose_base(state), "about": about}

        return self.append(propose)

    def end_attempt(self, number: int, end: dict[str, Any]) -> None:
        """Record the outcome of an attempt whose process died, unless it already has one."""
        entry = entries.End(type="end", attempt=number, end=end)
        self._append_if(lambda state: len(state.attempts) == number and not state.attempts[-1].end, entry)

    def request_stop(self) -> None:
        """Ask the last attempt to stop. If it has failed or was preempted, this forbids its restart."""

        def propose(state: RunState) -> entries.Stop | None:
            if state.attempts and (last := state.attempts[-1]).may_go_on and not last.stop_requested:
                return {"type": "stop", "attempt": last.number}
            return None

        self.append(propose)

    def update_about(self, change: AboutChange) -> None:
        self.append(_about_proposal(change))

    def change_run(self, change: Callable[[RunState], dict[str, Any]]) -> None:
        """Like `update_about`, for a process that has no attempt, so the run may be gone."""

        def propose(state: RunState) -> RunEntry | None:
            if not state.attempts:
                raise errors.RunNotFound(f"Run {self.name!r} has been removed from {self.store.url}.")
            return _about_proposal(lambda _: change(state))(state)

        self.append(propose)

    def score_from_outside(self, uuid: str, evaluator: str, metrics: dict[str, float]) -> None:
        def validation(state: RunState) -> dict[str, float]:
            if uuid not in state.checkpoints:
                raise errors.CheckpointNotFound(
                    f"Checkpoint {uuid} of run {self.name!r} has been deleted, so its scores were not stored."
                )
            return {**state.checkpoints[uuid].validation, **metrics}

        validation(self.state)
        # This field tells readers to skip the snapshots of earlier releases, which would lose the report.
        self.change_run(lambda state: {"evaluators": state.about.get("evaluators", {})})
        self.append(
            lambda state: entries.OutsideScore(
                type="score", uuid=uuid, validation=validation(state), evaluator=evaluator, metrics=metrics
            )
        )

    def change_pins(self, uuid: str, change: Callable[[list[str]], list[str]]) -> None:
        def propose(state: RunState) -> entries.Pins | None:
            if uuid not in state.checkpoints:
                raise errors.CheckpointNotFound(f"Checkpoint {uuid} has just been deleted.")
            before = list(state.checkpoints[uuid].pins)
            after = change(before)
            return None if after == before else {"type": "pins", "uuid": uuid, "pins": after}

        self.append(propose)

    def trim(self, uuid: str, size: int, check: Callable[[RunState], None] = lambda _: None) -> None:
        """`check` raises to refuse."""

        def propose(state: RunState) -> entries.Trim:
            check(state)
            return {"type": "trim", "uuid": uuid, "size": size}

        self.append(propose)

    def delete(self, choose: Callable[[RunState], Sequence[str]], by: "AttemptLog | None" = None) -> None:
        """With `by`, nothing is deleted once that attempt has been replaced."""

        def propose(state: RunState) -> entries.Delete | None:
            uuids = [uuid for uuid in choose(state) if uuid in state.checkpoints]
            return {"type": "delete", "uuids": uuids} if uuids else None

        self.append(by.fenced(propose) if by else propose)

    def note_purged(self, gone: Container[str]) -> None:
        def propose(state: RunState) -> entries.Purged | None:
            uuids = [uuid for uuid in state.deleting if uuid in gone]
            return {"type": "purged", "uuids": uuids} if uuids else None

        self.append(propose)

    def abandon(self, saves: Container[str]) -> None:
        """Make these saves impossible to commit, even if their attempt is still alive."""

        def propose(state: RunState) -> entries.Abandon | None:
            uuids = [uuid for uuid in state.intents if uuid in saves]
            return {"type": "abandon", "uuids": uuids} if uuids else None

        self.append(propose)

    def rewind(self, uuid: str, after_attempt: int, reason: str | None = None) -> None:
        """Make a checkpoint the resume point. Attempt `after_attempt` must be the last, and have ended."""

        def propose(state: RunState) -> entries.Rewind:
            if len(state.attempts) != after_attempt or not state.attempts[-1].end:
                raise errors.RunInUse(f"Run {self.name!r} has just been started, so it was not rewound.")
            return _rewind_entry(state, uuid, reason)

        self.append(propose)

    def begin_removal(self, condition: Condition) -> bool:
        def propose(state: RunState) -> entries.Remove | None:
            about = {"trial": state.about.get("trial")}
            return {"type": "remove", "about": about} if condition(state) else None

        return self.append(propose)

    def set_clearing(self, by: entries.Hold | None, condition: Condition) -> bool:
        return self._append_if(condition, entries.Clearing(type="clearing", by=by))

    def finish_removal(self, condition: Condition) -> None:
        self._append_if(condition, entries.Removed(type="removed"))

    def _append_if(self, condition: Condition, entry: RunEntry) -> bool:
        return self.append(lambda state: entry if condition(state) else None)

    def _write(self, data: bytes, entry: Entry) -> Entry:
        # The notice outdates the run's summary in the index. It goes first, so that a crash cannot lose it.
        changes_summary = "identity" in entry.get("about", {}) or entry["type"] == "rewind"
        if self.length and changes_summary and (prefix := layout.command_prefix(self.name)):
            self.store.put(f"{layout.index(prefix)}/{self.name}.{self.length}", b"")
        return super()._write(data, entry)


class AttemptLog:
    """The entries that only a run's live attempt may write. Each raises `Superseded` for any other."""

    def __init__(self, log: RunLog, number: int, on_superseded: Callable[[Exception], None]) -> None:
        self.log = log
        self.number = number
        self._on_superseded = on_superseded
        self._removals = log.state.removals
        self._entry = log.state.attempts[number - 1]

    @property
    def entry(self) -> AttemptEntry:
        """What the log says of this attempt, or last said before the run was removed."""
        if self.log.state.removals == self._removals:
            self._entry = self.log.state.attempts[self.number - 1]
        return self._entry

    def set_base(self, uuid: str | None) -> bool:
        """Record the checkpoint that this attempt continues from. False if the log says so already."""

        def propose(state: RunState) -> entries.Base | None:
            if uuid is not None and uuid not in state.checkpoints:
                return None
            is_repaired = uuid is not None and state.checkpoints[uuid].damaged
            if uuid == (self.entry.base and self.entry.base.uuid) and not is_repaired:
                return None
            return {"type": "base", "attempt": self.number, "base": uuid}

        return self._append(propose)

    def mark_damaged(self, uuid: str) -> None:
        self._append(lambda _: entries.Damaged(type="damaged", uuid=uuid))

    def note_intent(self, uuid: str) -> None:
        self._append(lambda _: entries.Intent(type="intent", attempt=self.number, uuid=uuid))

    def commit(
        self,
        uuid: str,
        kind: Kind,
        *,
        position: int,
        step: int | None,
        steps_completed: int | None,
        size: int,
        validation: dict[str, float],
        health: entries.Health | None = None,
        made_by: int | None = None,
    ) -> None:
        """The checkpoint exists from the moment that this entry is stored.

        `made_by` is an earlier attempt that left the save on the local disks.
        """

        def propose(state: RunState) -> entries.Commit:
            if uuid not in state.intents:
                raise errors.CheckpointCorrupt(
                    f"Checkpoint {uuid} is not committed: this process gave no sign of life, so "
                    "`det-lite gc` removed its files. Earlier checkpoints are kept."
                )
            entry: entries.Commit = {
                "type": "commit",
                "uuid": uuid,
                "kind": kind,
                "position": position,
                "step": step,
                "steps_completed": steps_completed,
                "size": size,
                "validation": validation,
                "attempt": made_by or self.number,
            }
            entry.update(cast(entries.Commit, health or {}))
            if made_by:
                entry["by"] = self.number
            return entry

        self._append(propose)

    def score(self, uuid: str, metrics: dict[str, float]) -> None:
        """Add validation metrics that were reported after the commit. An evaluator's values stay."""

        def propose(state: RunState) -> entries.Score | None:
            if uuid not in state.checkpoints:
                return None
            before = state.checkpoints[uuid].validation
            taken = {name for it in state.evaluations if it.uuid == uuid for name in it.metrics}
            after = {**before, **{name: value for name, value in metrics.items() if name not in taken}}
            # Compare the values as text, because NaN does not equal itself.
            return (
                None if repr(after) == repr(before) else {"type": "score", "uuid": uuid, "validation": after}
            )

        self._append(propose)

    def rewind(
        self, uuid: str | None, reason: str | None = None, divergence: entries.Divergence | None = None
    ) -> None:
        """Make the next attempt continue from this checkpoint. What this one commits later is set aside."""
        self._append(lambda state: _rewind_entry(state, uuid, reason, divergence))

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        entry = entries.Metadata(type="metadata", metadata=metadata)
        self._append(lambda state: None if state.metadata == metadata else entry)

    def update_about(self, change: AboutChange) -> None:
        self._append(_about_proposal(change))

    def record_end(self, describe: Callable[[], dict[str, Any]]) -> None:
        self._append(lambda _: entries.End(type="end", attempt=self.number, end=describe()))

    def check_live(self) -> None:
        """Read the log, and raise `Superseded` unless this is still the run's live attempt."""
        with self.log.lock:
            self.log.refresh()
            self._check_fence(self.log.state)

    def fenced(self, propose: Proposal) -> Callable[[RunState], dict[str, Any] | None]:
        def propose_if_live(state: RunState) -> dict[str, Any] | None:
            self._check_fence(state)
            entry = propose(state)
            return None if entry is None else {"attempt": self.number, **entry}

        return propose_if_live

    def _append(self, propose: Proposal) -> bool:
        return self.log.append(self.fenced(propose))

    def _check_fence(self, state: RunState) -> None:
        kept = "All that it committed before is kept"
        if state.removals != self._removals:
            cause = "it has been removed"
        elif (last := state.attempts[-1]).number > self.number:
            cause = f"attempt {last.number}, {Holder.stored(last.holder)}, has taken it over. {kept}"
        elif last.end:
            cause = f"it is recorded as {last.outcome}. {kept}"
        else:
            return
        error = errors.Superseded(
            f"Attempt {self.number} may no longer write to run {self.log.name!r}: {cause}."
        )
        self._on_superseded(error)
        raise error


def _rewind_entry(
    state: RunState, uuid: str | None, reason: str | None, divergence: entries.Divergence | None = None
) -> entries.Rewind:
    if uuid is not None and uuid not in state.checkpoints:
        raise errors.CheckpointNotFound(f"Checkpoint {uuid} has just been deleted.")
    return {"type": "rewind", "uuid": uuid, "reason": reason, "divergence": divergence}


def _about_proposal(change: AboutChange) -> Proposal:
    def propose(state: RunState) -> entries.About | None:
        about = {key: value for key, value in change(state.about).items() if value != state.about.get(key)}
        return {"type": "about", "about": about} if about else None

    return propose
