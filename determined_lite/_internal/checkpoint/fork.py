"""Begins a run with a copy of another run's checkpoint and metrics.

A fork owns its copy, so it outlives its parent. The copy counts only once the record lists it, and an attempt
that finds an unfinished one makes it again.
"""

import contextlib
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from uuid import uuid4

from determined_lite import errors
from determined_lite._internal.checkpoint import delete, names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint.resume_point import ResumePoints
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.media.files import with_items
from determined_lite._internal.ranks.group import Solo
from determined_lite._internal.record import evaluations, history, ids
from determined_lite._internal.record.forks import Fork
from determined_lite._internal.record.log.entries import Health
from determined_lite._internal.record.log.run_state import Commit, RunState, ancestry
from determined_lite._internal.record.manifest import Manifest
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.run_log import AttemptLog, RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage import staging, transfer
from determined_lite._internal.storage.store import ObjectStore

# The pin by which a framework's callback keeps the weights that its trainer loads at the end.
BEST_MODEL_PIN = "best model of its trainer"
# In a checkpoint's metadata, the step of the best model at that time. The pin may have moved on since.
BEST_MODEL_STEP = "best_model_step"

# The order of the data depends on the seed, and on the batches that the guard has skipped.
_INHERITED = ("seed", "skips", "objective")


class Parent(NamedTuple):
    name: str  # as the user gave it
    log: RunLog
    commit: Commit

    @classmethod
    def find(cls, store: ObjectStore, name: str) -> "Parent":
        """Raise unless `name` is a checkpoint that a run can continue from. This writes nothing."""
        return cls(name, *names.find_resume_point(store, name))

    def checkpoints(self) -> list[Commit]:
        """The checkpoint, the script's other files of its step, and its trainer's best model."""
        state, target = self.log.state, self.commit
        others = {commit.uuid for commit in state.set_aside_by_rewind(target.uuid)}
        best_step = Catalog(self.log.store).manifest(target.uuid).metadata.get(BEST_MODEL_STEP, -1)
        return [
            commit
            for commit in state.checkpoints.values()
            if commit is target or (commit.usable and commit.uuid not in others)
            if commit is target
            or BEST_MODEL_PIN in commit.pins
            or commit.step == best_step
            or (commit.step == target.step and "files" in (commit.kind, target.kind))
        ]

    def rows(self) -> Iterator[history.MetricRow]:
        log = self.log
        line = ancestry(log.state.attempts, self.commit.point)
        yield from with_items(log.store, log.name, history.rows_of(log.store, log.name, line))
        yield from evaluations.rows(log.state, line)

    def hparams(self) -> dict[str, Any]:
        """A later attempt of the parent may have changed them."""
        provenance = None
        with contextlib.suppress(errors.RecordCorrupt):
            provenance = read_provenance(self.log.store, self.log.name, self.commit.attempt)
        return dict((provenance or {}).get("hparams", self.log.state.about["hparams"]))


def parent_to_copy(store: ObjectStore, name: str | None, run: str, state: RunState) -> Parent | None:
    """Return what `run` has yet to copy, given that it should be a fork of `name`. This writes nothing."""
    known = Fork.of(state)
    # A repair may have lost the entry that completes the copy, and a second copy would delete the training.
    if known and known.copies is None and not _has_trained(state, known):
        return Parent.find(store, name or known.name)
    if name is None or (known and _is_same_checkpoint(store, name, known)):
        return None
    parent = Parent.find(store, name)
    if known or state.checkpoints or state.completed:
        kind = f"is a fork of {known.run}@{known.step}" if known else "exists already"
        raise errors.RunExists(
            f"Run {run!r} {kind}, so it cannot become a fork of {name}. Give the fork a new name, with run= "
            "or `det-lite run --run`."
        )
    return parent


def _has_trained(state: RunState, fork: Fork) -> bool:
    return any((commit.step or 0) > (fork.step or 0) for commit in state.checkpoints.values())


def _is_same_checkpoint(store: ObjectStore, name: str, known: Fork) -> bool:
    """The parent may have been removed, and `RUN@latest` may have moved on."""
    if name in (known.name, f"{known.run}@{known.step}") or known.uuid.startswith(name):
        return True
    return names.find_checkpoint(store, name, prefer="state")[1] == known.uuid


def copy_parent(
    parent: Parent, attempt: AttemptLog, store_rows: Callable[[Iterable[history.MetricRow]], int]
) -> None:
    """Copy the parent into this attempt. `store_rows` makes metrics durable, and returns their number."""
    source, target, log = parent.log, parent.commit, attempt.log
    fork = Fork(
        parent.name, source.store.url, source.name, target.uuid, target.step, parent.hparams(), attempt.number
    )
    taken = {key: source.state.about[key] for key in _INHERITED if key in source.state.about}
    taken["trial_id"] = ids.trial_id_in_script(source.name, source.state.about)
    if log.state.about.get("objective"):
        taken.pop("objective", None)
    attempt.update_about(lambda _: {**taken, "fork": fork._asdict()})
    delete.log_deletion(log, lambda state: state.checkpoints, is_pinned=lambda _: False, by=attempt)
    copies = {}
    with _pinned(parent, f"being copied to the fork {log.name}"):
        rows = store_rows(parent.rows())
        for commit in parent.checkpoints():
            position = rows if commit.step == target.step else 0
            copies[commit.uuid] = _copy_checkpoint(source.store, commit, attempt, position)
    attempt.set_metadata(source.state.metadata)
    attempt.update_about(lambda _: {"fork": fork._replace(copies=copies, rows=rows)._asdict()})


@contextlib.contextmanager
def _pinned(parent: Parent, pin: str) -> Iterator[None]:
    """Keep a live parent's retention away. Reading the parent must not need the right to write there."""

    def change(commits: Iterable[Commit], added: list[str]) -> None:
        with contextlib.suppress(errors.StorageError, errors.CheckpointNotFound):
            log = lookup.open_for_writing(parent.log.store, parent.log.name)
            for commit in commits:
                log.change_pins(commit.uuid, lambda pins: [it for it in pins if it != pin] + added)

    state = parent.log.state
    held = [] if state.attempts[-1].end else parent.checkpoints()
    left_by_crash = [commit for commit in state.checkpoints.values() if pin in commit.pins]
    if held:
        change(held, [pin])
    try:
        yield
    finally:
        if held or left_by_crash:
            change(held + left_by_crash, [])


class _CopyRegistry(CheckpointRegistry):
    """Registers a copy with the step and the scores of its original."""

    def __init__(self, attempt: AttemptLog, original: Commit) -> None:
        super().__init__(ResumePoints(CheckpointReader(Catalog(attempt.log.store))), attempt.log.name)
        self._attempt = attempt
        self._original = original

    def note_intent(self, pending: PendingCheckpoint) -> None:
        self._attempt.note_intent(pending.uuid)

    def register(self, pending: PendingCheckpoint, manifest: Manifest) -> None:
        original, health = self._original, Health()
        if original.unhealthy:
            health["unhealthy"] = original.unhealthy
        if original.suspect or original.good_step is not None:
            health.update({"suspect": original.suspect, "good_step": original.good_step})
        self._attempt.commit(
            pending.uuid,
            pending.kind,
            position=pending.position,
            step=original.step,
            steps_completed=original.steps_completed,
            size=sum(entry.size for entry in manifest.files),
            validation=original.validation,
            health=health,
        )
        if BEST_MODEL_PIN in original.pins:
            self._attempt.log.change_pins(pending.uuid, lambda _: [BEST_MODEL_PIN])

    def abandon(self, pending: PendingCheckpoint) -> None:
        with contextlib.suppress(errors.Error):
            delete.sweep(self._attempt.log, [pending.uuid])


def _copy_checkpoint(source: ObjectStore, commit: Commit, attempt: AttemptLog, position: int) -> str:
    manifest, registry = Catalog(source).manifest(commit.uuid), _CopyRegistry(attempt, commit)
    registry.warned_of_metadata_file = True
    pending = PendingCheckpoint(str(uuid4()), commit.kind, manifest.metadata, position)
    with Transaction(registry, Solo(), "fork", pending) as transaction:
        transaction.write(lambda: _copy_files(source, manifest, registry.store, pending.uuid))
        transaction.commit()
    return pending.uuid


def _copy_files(
    source: ObjectStore, manifest: Manifest, store: ObjectStore, uuid: str
) -> list[transfer.FileEntry]:
    """A bucket copies on its server. The resume that follows verifies those files as it reads them."""
    files = manifest.files
    if source is store and store.server_side_copy:

        def copy(entry: transfer.FileEntry) -> None:
            if entry.path.endswith("/"):
                store.put(f"{uuid}/{entry.path}", b"")
            else:
                store.copy(f"{manifest.uuid}/{entry.path}", f"{uuid}/{entry.path}")

        lookup.for_each(store, copy, files)
        return files
    with _local_folder(source, manifest) as folder:
        copied = transfer.upload(store, uuid, {entry.path: folder / entry.path for entry in files})
    if wrong := sorted(set(files) - set(copied)):
        raise errors.CheckpointCorrupt(
            f"{wrong[0].path} of checkpoint {manifest.uuid} is damaged. Fork another checkpoint."
        )
    return copied


@contextlib.contextmanager
def _local_folder(store: ObjectStore, manifest: Manifest) -> Iterator[pathlib.Path]:
    if (folder := store.local_path(manifest.uuid)) is not None:
        if missing := [entry.path for entry in manifest.files if not os.path.exists(folder / entry.path)]:
            raise errors.CheckpointCorrupt(f"{missing[0]} of checkpoint {manifest.uuid} is missing")
        yield folder
        return
    folder = staging.make_folder(store.temp_dir)
    try:
        transfer.download(store, manifest.uuid, manifest.files, folder)
        yield folder
    finally:
        staging.discard(folder)
