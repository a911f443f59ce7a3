"""Imports another tool's checkpoint as the first checkpoint of a run."""

from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.checkpoint.holds import Holds
from determined_lite._internal.checkpoint.registry import RunMetrics, RunRegistry
from determined_lite._internal.checkpoint.resume_point import expected_id
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.maintenance.foreign import Found
from determined_lite._internal.ranks.group import Solo
from determined_lite._internal.record import trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.record.runs.claim import Request, claim_run
from determined_lite._internal.state import file_format
from determined_lite._internal.stopping.interruptions import Ending, Interruptions
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import FileEntry


def check_import(store: ObjectStore, run: str, wandb_id: str | None) -> None:
    """Raise if the run already has checkpoints or another W&B id. This writes nothing."""
    log = RunLog(store, run)
    if log.state.checkpoints:
        raise errors.RunExists(
            f"Run {run!r} in {store.url} has checkpoints already, and an import would take their place. "
            "Choose another name."
        )
    if wandb_id is not None:
        trackers.check_adoption(log, run, "wandb", {"id": trackers.check_id("wandb", wandb_id)})


def import_checkpoint(store: ObjectStore, run: str, found: Found, wandb_id: str | None) -> str:
    """Commit a copy, in an attempt that leaves the run unfinished. Returns the checkpoint's id."""
    check_import(store, run, wandb_id)
    request = Request(
        name=run, identity=None, hparams={}, choose_base=expected_id, allow_changed_hparams=True
    )
    attempt = Attempt(claim_run(store, request), Interruptions())
    attempt.start()
    ending = Ending("preempted", f"imported from {found.path}")
    try:
        check_import(store, run, wandb_id)  # Check again, because the run may have saved before the claim.
        trackers.remember(attempt.log, "imported", {"attempt": attempt.number, "path": str(found.path)})
        if wandb_id is not None:
            trackers.adopt(attempt.log, run, "wandb", wandb_id)
        return _commit(RunRegistry(attempt, RunMetrics(), Holds(), None, must_resume=False), found)
    except BaseException as error:
        ending = Ending.failed(error)
        raise
    finally:
        attempt.end(ending)


def _commit(registry: RunRegistry, found: Found) -> str:
    expected = _files_of_saved_state(found)
    metadata = found.metadata if found.step is None else {**found.metadata, "steps_completed": found.step}
    pending = registry.new("files" if expected is None else "state", metadata)
    with Transaction(registry, Solo(), "det-lite import", pending) as transaction:
        transaction.write(lambda: transfer.upload(registry.store, pending.uuid, found.sources))
        if wrong := sorted(set(expected or ()) - set(transaction.files)):
            raise errors.CheckpointCorrupt(
                f"{found.path / wrong[0].path} is missing or damaged, so nothing was imported."
            )
        transaction.commit()
    return pending.uuid


def _files_of_saved_state(found: Found) -> Sequence[FileEntry] | None:
    """Return the files listed in the state's index, or None if `checkpoint.save()` did not write them."""
    if not {file_format.INDEX_FILE, file_format.rank_file(0)} <= found.sources.keys():
        return None
    index = file_format.parse_index(found.sources[file_format.INDEX_FILE].read_bytes(), str(found.path))
    return list(index.files.values())
