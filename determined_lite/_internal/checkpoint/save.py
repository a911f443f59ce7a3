"""`checkpoint.save()`: copy the state while the loop waits, then store and commit the copy on a thread."""

import functools
import operator
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint.async_save import AsyncSave, SaveHandle
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.health.monitor import with_weights
from determined_lite._internal.health.weights import WeightCheck
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.state import capture, file_format, file_plan
from determined_lite._internal.state.capture import Snapshot
from determined_lite._internal.state.loop import Loop
from determined_lite._internal.state.staging import Staging
from determined_lite._internal.state.writer import Previous, Writer
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.util.collector import collector_paused

_CALL = "checkpoint.save()"


class Saver:
    """Runs one rank's saves, one at a time. Only the training thread may call its methods."""

    def __init__(
        self,
        registry: CheckpointRegistry,
        groups: ProcessGroups,
        interruptions: Interruptions,
        on_committed: Callable[[float], None],
    ) -> None:
        """`on_committed` receives the total seconds that each save took."""
        self.previous: Previous | None = None  # the checkpoint whose unchanged files the next save may copy
        self.is_partly_loaded = False  # resume() failed while it changed the state
        self.loop = Loop()
        self.weights = WeightCheck()
        self._registry = registry
        self._store = registry.store
        self._groups = groups
        self._interruptions = interruptions
        self._on_committed = on_committed
        self._pid = os.getpid()
        self._staging = Staging()
        self._running: AsyncSave | None = None
        interruptions.checks.append(self._raise_failure)

    def save(
        self, state: Mapping[str, Any], steps_completed: int, metadata: Mapping[str, Any] | None
    ) -> SaveHandle:
        began = time.monotonic()
        pending, snapshot = self._snapshot(state, steps_completed, metadata)

        def store() -> None:
            self._store_snapshot(self._with_health(pending, snapshot), snapshot)
            self._on_committed(time.monotonic() - began)

        self._running = AsyncSave(store)
        self._running.start()
        return SaveHandle(pending.uuid, functools.partial(self._wait_for, self._running))

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error if nothing has raised it yet."""
        if self._running is not None and os.getpid() == self._pid:
            self._running.finish()
            self._raise_failure()

    def check_ready(self) -> None:
        """Wait for the last save and check for `Superseded`.

        Call this inside a collective step, so that all ranks raise when the chief does.
        """
        self.wait()
        self._interruptions.raise_if_superseded()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._running is not None:
            self._running.finish()
        self._staging.release()
        self.loop.close()
        self.previous = None
        self._raise_failure()

    def _snapshot(
        self, state: Mapping[str, Any], steps_completed: int, metadata: Mapping[str, Any] | None
    ) -> tuple[PendingCheckpoint, Snapshot]:
        """Copy the state while the training loop waits. All ranks use the chief's checkpoint id."""
        taken: list[tuple[PendingCheckpoint, Snapshot]] = []

        def take() -> tuple[str, int]:
            self.check_ready()
            if self.is_partly_loaded:
                raise errors.StateMismatch(
                    "resume() failed after it had begun to change the state, so the state mixes old and new "
                    "values and is not saved. Correct the cause and start again."
                )
            pending = self._registry.new("state", _with_step(metadata, steps_completed))
            find_frozen = self.previous is None and self._store.server_side_copy
            with collector_paused():
                snapshot = capture.capture(state, self._staging, self.loop, find_frozen=find_frozen)
            self.weights.follow(state)
            taken.append((pending, snapshot))
            return pending.uuid, pending.metadata["steps_completed"]

        uuids, steps = zip(*run_and_allgather(self._groups.world, _CALL, take), strict=True)
        if len(set(steps)) > 1:
            raise errors.CollectiveMismatch(
                f"The ranks called checkpoint.save() with different steps_completed: {list(steps)}. "
                "Save at the same step on every rank; checkpoint.is_due() gives all the same answer."
            )
        pending, snapshot = taken[0]
        return pending._replace(uuid=uuids[0]), snapshot

    def _with_health(self, pending: PendingCheckpoint, snapshot: Snapshot) -> PendingCheckpoint:
        group = self._groups.background
        problem = run_on_all(group, _CALL, lambda: self.weights.problem(snapshot))
        findings = group.gather(_CALL, with_weights(pending.finding, problem))
        return self._registry.with_findings(pending, findings)

    def _store_snapshot(self, pending: PendingCheckpoint, snapshot: Snapshot) -> None:
        """Store the copy in the background. A tensor that several ranks have is stored only once."""
        group, copies = self._groups.background, self._store.server_side_copy
        writer = Writer(self._store, snapshot, group.rank, self.previous if copies else None)
        offer = run_on_all(group, _CALL, lambda: writer.offer(compare=copies or group.size > 1))
        offers = group.gather(_CALL, offer) or []
        plan = group.run_on_chief(
            _CALL, lambda: file_plan.plan(offers, fine=copies and self.previous is None)
        )

        with Transaction(self._registry, group, _CALL, pending) as transaction:
            transaction.write(lambda: writer.write(pending.uuid, plan))
            files = {entry.path: entry for entry in transaction.files}
            transaction.write(lambda: self._write_index(pending, files, offers) if group.rank == 0 else [])
            versions = group.allgather(_CALL, writer.versions) if copies else []
            transaction.commit()
        merged = {key: version for of_rank in versions for key, version in of_rank.items()}
        self.previous = Previous(pending.uuid, writer.records, files, merged) if copies else None

    def _write_index(
        self, pending: PendingCheckpoint, files: dict[str, FileEntry], offers: list[file_plan.Offer]
    ) -> list[FileEntry]:
        step, newest = pending.metadata["steps_completed"], max(offer.format for offer in offers)
        index = file_format.Index(step, self._groups.world.size, files, newest)
        return transfer.upload(
            self._store, pending.uuid, {file_format.INDEX_FILE: [file_format.dump_index(index)]}
        )

    def _raise_failure(self) -> None:
        save = self._running
        if save is not None and save.error is not None and not save.reported and os.getpid() == self._pid:
            save.reported = True
            raise save.error

    def _wait_for(self, save: AsyncSave) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A forked process cannot wait for a save. Do that where core.init() was called."
            )
        save.finish()
        if save.error is not None:
            save.reported = True
            raise save.error


def _with_step(metadata: Mapping[str, Any] | None, steps_completed: Any) -> dict[str, Any]:
    try:
        step = operator.index(steps_completed)
    except TypeError:
        step = None
    if step is None or isinstance(steps_completed, bool):
        raise TypeError(f"steps_completed must be an integer, not {steps_completed!r}")
    if step < 0:
        raise ValueError(f"steps_completed must not be negative, and is {step}")
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    if metadata.get("steps_completed", step) != step:
        raise ValueError(
            f"steps_completed is {step}, but metadata says {metadata['steps_completed']!r}. Remove that."
        )
    return {**metadata, "steps_completed": step}
