"""Making another tool's checkpoint the first of a run."""

from collections.abc import Sequence

from determined_lite import errors
from determined_lite._internal.backends.base import Backend, Options
from determined_lite._internal.backends.standalone.backend import open_standalone
from determined_lite._internal.maintenance.foreign import Found
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record import trackers
from determined_lite._internal.record.log.run_state import open_log
from determined_lite._internal.state import file_format
from determined_lite._internal.stopping.interruptions import Ending, Interruptions
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import FileEntry


def check_import(store: ObjectStore, run: str, wandb_id: str | None) -> None:
    """Raise if importing would put aside work of the run's own. This writes nothing."""
    log = open_log(store, run)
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
    options = Options(
        storage=store,
        run=run,
        hparams={},
        allow_changed_hparams=True,
        resume="auto",
        warm_start=None,
        keep=None,
        max_length=None,
        automatic_tensorboard=False,
        hooks=(),
    )
    backend = open_standalone(options, ProcessGroups(), Interruptions())
    ending = Ending("preempted", f"imported from {found.path}")
    try:
        log = backend.log
        assert log is not None
        check_import(store, run, wandb_id)  # It may have been live until now.
        trackers.remember(log, "imported", {"attempt": backend.info.attempt, "path": str(found.path)})
        if wandb_id is not None:
            trackers.adopt(log, run, "wandb", wandb_id)
        return _commit(backend, found)
    except BaseException as error:
        ending = Ending.failed(error)
        raise
    finally:
        backend.events.close()
        backend.end(ending)


def _commit(backend: Backend, found: Found) -> str:
    expected = _files_of_saved_state(found)
    metadata = found.metadata if found.step is None else {**found.metadata, "steps_completed": found.step}
    draft = backend.registry.draft("files" if expected is None else "state", metadata)
    try:
        backend.registry.begin(draft)
        files = transfer.upload(backend.store, draft.uuid, found.sources)
        if wrong := sorted(set(expected or ()) - set(files)):
            raise errors.CheckpointCorrupt(
                f"{found.path / wrong[0].path} is missing or damaged, so nothing was imported."
            )
    except BaseException:
        backend.registry.abandon(draft)
        raise
    backend.registry.commit(draft, files)
    return draft.uuid


def _files_of_saved_state(found: Found) -> Sequence[FileEntry] | None:
    """None unless `checkpoint.save()` wrote the folder, in which case `resume()` should find it."""
    if not {file_format.INDEX_FILE, file_format.rank_file(0)} <= found.sources.keys():
        return None
    index = file_format.parse_index(found.sources[file_format.INDEX_FILE].read_bytes(), str(found.path))
    return list(index.files.values())
