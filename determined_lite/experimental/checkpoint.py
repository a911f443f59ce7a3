"""A checkpoint as Determined's client gives it, and the choice of the best ones."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import delete, direction
from determined_lite._internal.checkpoint.catalog import Catalog, Deleted
from determined_lite._internal.query.runs import list_runs
from determined_lite._internal.record import ids
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.manifest import Manifest
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage import paths, transfer
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite.constants import METADATA_FILE
from determined_lite.experimental import _support, metrics
from determined_lite.experimental._enums import CheckpointSortBy, CheckpointState, DownloadMode, OrderBy
from determined_lite.experimental._support import NeedsMaster

__all__ = ["Checkpoint", "CheckpointSortBy", "CheckpointState", "CheckpointTrainingMetadata", "DownloadMode"]

_FIXED_METADATA = "stored metadata never changes, so pass it when saving, or put it on a model"


@dataclasses.dataclass
class CheckpointTrainingMetadata:
    """Where a checkpoint comes from.

    Attributes:
        experiment_config: The experiment's config, with secrets masked.
        experiment_id: The experiment's id.
        trial_id: The trial's id.
        hparams: The trial's hparams, with secrets masked.
        validation_metrics: The checkpoint's scores, under the key "avgMetrics".
    """

    experiment_config: dict[str, Any]
    experiment_id: int
    trial_id: int
    hparams: dict[str, Any]
    validation_metrics: dict[str, Any]


class Checkpoint:
    """A stored checkpoint.

    Attributes:
        uuid: Its id.
        state: A `CheckpointState`, as of the last `reload()`.
        report_time: When it was committed, in ISO format.
        task_id: The name of its run.
        allocation_id: The run's name and the attempt's number.
    """

    def __init__(self, catalog: Catalog, uuid: str, log: RunLog | None) -> None:
        """`log` is that of its run. A checkpoint that Determined wrote has none."""
        self.uuid = uuid
        self._catalog, self._log = catalog, log
        self._describe()

    def _describe(self) -> None:
        log = self._log
        self._commit = commit = log.state.checkpoints.get(self.uuid) if log else None
        self.state = _state_of(commit) if log else CheckpointState.COMPLETED
        self.report_time = _support.moment(commit.time).isoformat() if commit else None
        self.task_id = log.name if log else None
        self.allocation_id = f"{log.name}.{commit.attempt}" if log and commit else None

    def reload(self) -> None:
        """Read it again."""
        for name in ("_manifest", "training"):
            vars(self).pop(name, None)
        if self._log:
            self._log.refresh()
        self._describe()

    @functools.cached_property
    def _manifest(self) -> Manifest:
        with _support.finding():
            return self._catalog.manifest(self.uuid)

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that it was stored with."""
        return self._manifest.metadata

    @property
    def resources(self) -> dict[str, str]:
        """The size of each file, as text."""
        return {file.path: str(file.size) for file in self._manifest.files}

    @functools.cached_property
    def training(self) -> CheckpointTrainingMetadata | None:
        """Its trial, hparams and scores. None if it belongs to no run, or that run has been removed."""
        if not (self._log and self._commit and self._log.state.attempts):
            return None
        log = self._log
        return CheckpointTrainingMetadata(
            experiment_config=_support.config_of(log),
            experiment_id=ids.id_of(ids.experiment_of(log.name, log.state.about)),
            trial_id=ids.id_of(log.name),
            hparams=_support.hparams_of(log),
            validation_metrics={"avgMetrics": dict(self._commit.validation)},
        )

    def download(
        self, path: str | os.PathLike[str] | None = None, mode: DownloadMode = DownloadMode.AUTO
    ) -> str:
        """Copy all its files and `metadata.json` into a folder, verified, and return that folder.

        The default is `checkpoints/UUID`. Nothing is copied if the folder already has the same files.

        Raises:
            CheckpointCorrupt: A stored file differs from what was saved.
        """
        DownloadMode(mode)
        folder = pathlib.Path("checkpoints", self.uuid) if path is None else pathlib.Path(path)
        with _support.finding():
            files = self._catalog.manifest(self.uuid).files
            try:
                if not _has_files(folder.resolve(), files):
                    transfer.download(self._catalog.store, self.uuid, files, folder)
            except (errors.CheckpointCorrupt, errors.ObjectNotFound):
                self._catalog.manifest(self.uuid)  # Files that were deleted on purpose are not damage.
                raise
        if not any(file.path == METADATA_FILE for file in files):
            self.write_metadata_file(folder / METADATA_FILE)
        return str(folder)

    def write_metadata_file(self, path: str | os.PathLike[str]) -> None:
        """Write `metadata` as JSON."""
        pathlib.Path(path).write_text(json.dumps(self.metadata, indent=2))

    def delete(self) -> None:
        """Delete it, even if it is pinned. A model's version is refused."""
        with contextlib.suppress(Deleted):
            delete.delete_by_id(self._catalog, self.uuid)
        self.reload()
        self.state = CheckpointState.DELETED

    def remove_files(self, globs: list[str]) -> None:
        """Delete the files that match. No run resumes from it afterwards. A model's version is refused."""
        if patterns := paths.check_globs(globs):
            delete.trim(self._catalog, self.uuid, patterns)
        self.reload()

    def get_metrics(self, group: str | None = None) -> Iterable[metrics.TrialMetrics]:
        """The metrics of the runs that gave it to `report_task_using_checkpoint()`. It opens every run."""
        for run in list_runs(self._catalog.store):
            if self.uuid in run._log.state.about.get("sources", ()):
                yield from metrics.of_run(run._log, group)

    add_metadata = NeedsMaster(_FIXED_METADATA)
    remove_metadata = NeedsMaster(_FIXED_METADATA)
    get_pachyderm_commit = NeedsMaster(_support.NO_PACHYDERM)

    def __repr__(self) -> str:
        return f"Checkpoint(uuid={self.uuid!r}, run={self.task_id!r})"


def _state_of(commit: Commit | None) -> CheckpointState:
    if commit is None:
        return CheckpointState.DELETED
    if commit.damaged:
        return CheckpointState.ERROR
    return CheckpointState.PARTIALLY_DELETED if commit.partial else CheckpointState.COMPLETED


def _has_files(folder: pathlib.Path, files: Sequence[transfer.FileEntry]) -> bool:
    if not (folder.name and folder.is_dir() and all(it.digest or it.path.endswith("/") for it in files)):
        return False
    try:
        transfer.verify(FilesystemStore(folder.parent), folder.name, files)
    except (errors.CheckpointCorrupt, ValueError):
        return False
    return True


_Listed = tuple[RunLog, Commit]
_KEYS: dict[CheckpointSortBy, Callable[[_Listed], Any]] = {
    CheckpointSortBy.UUID: lambda it: it[1].uuid,
    CheckpointSortBy.TRIAL_ID: lambda it: ids.id_of(it[0].name),
    CheckpointSortBy.BATCH_NUMBER: lambda it: it[1].step,
    CheckpointSortBy.END_TIME: lambda it: it[1].time,
    CheckpointSortBy.STATE: lambda it: _state_of(it[1]).value,
}


def of_runs(
    logs: Sequence[RunLog], sort_by: str | CheckpointSortBy | None, order_by: OrderBy | None
) -> list[Checkpoint]:
    """The default order is best first, and then newest first. Those that a rewind set aside are left out."""
    if (sort_by is None) != (order_by is None):
        raise ValueError("Give both sort_by and order_by, or neither.")
    listed = [(log, commit) for log in logs for commit in reversed(log.state.current_checkpoints)]
    if sort_by in (None, CheckpointSortBy.SEARCHER_METRIC) and (ranking := _support.objective(logs)):
        order_by = order_by or (OrderBy.ASC if ranking[1] else OrderBy.DESC)
        listed = _support.ordered(listed, lambda it: it[1].validation.get(ranking[0]), order_by)
    elif isinstance(sort_by, str):
        known = {name for _, commit in listed for name in commit.validation}
        if listed and sort_by not in known:
            hint = did_you_mean(sort_by, sorted(known)) or f"They have {sorted(known)}."
            raise ValueError(f"No checkpoint has the validation metric {sort_by!r}. {hint}")
        listed = _support.ordered(listed, lambda it: it[1].validation.get(sort_by), order_by)
    elif sort_by not in (None, CheckpointSortBy.SEARCHER_METRIC):
        listed = _support.ordered(listed, _KEYS[CheckpointSortBy(sort_by)], order_by)
    elif scores := sorted({name for _, commit in listed for name in commit.validation}):
        raise ValueError(f"Nothing says which of {scores} ranks the checkpoints. Give sort_by and its order.")
    catalogs = {log.name: Catalog(log.store, {log.name: log}) for log in logs}
    return [Checkpoint(catalogs[log.name], commit.uuid, log) for log, commit in listed]


def best_of_each(
    logs: Sequence[RunLog], sort_by: str | None, smaller_is_better: bool | None
) -> list[Checkpoint]:
    """Each run's best whole checkpoint, best first."""
    ranking, order_by = _support.objective(logs), None
    if sort_by is not None:
        if smaller_is_better is None:
            is_own = ranking and ranking[0] == sort_by
            smaller_is_better = ranking[1] if ranking and is_own else direction.plain_direction(sort_by)
        if smaller_is_better is None:
            raise ValueError(f"The name {sort_by!r} does not say which is best. Give smaller_is_better.")
        order_by = OrderBy.ASC if smaller_is_better else OrderBy.DESC
    best: dict[str | None, Checkpoint] = {}
    for checkpoint in of_runs(logs, sort_by, order_by):
        if checkpoint.state is CheckpointState.COMPLETED:
            best.setdefault(checkpoint.task_id, checkpoint)
    if not best:
        raise errors.CheckpointNotFound("There is no checkpoint to choose from.")
    return list(best.values())
