"""What the sub-contexts need from a backend, so that each is written once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from determined_lite._internal.checkpoint.catalog import Located
from determined_lite._internal.checkpoint.read import VerifiedReader
from determined_lite._internal.checkpoint.retention import Keep
from determined_lite._internal.record.log.run_state import RunLog
from determined_lite._internal.record.manifest import Kind, Manifest
from determined_lite._internal.record.rows import MetricRow
from determined_lite._internal.record.runs.hparams import Changes
from determined_lite._internal.stopping.interruptions import Ending
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo


class Options(NamedTuple):
    """The arguments of `core.init()` that a backend acts on, checked."""

    storage: Any
    run: str | None
    hparams: dict[str, Any]
    allow_changed_hparams: bool
    resume: str
    warm_start: str | None
    keep: Keep | None
    max_length: tuple[str | None, int] | None  # unit and length
    automatic_tensorboard: bool
    hooks: tuple[Any, ...]


class PendingCheckpoint(NamedTuple):
    """A checkpoint that has been asked for and is not committed yet."""

    uuid: str
    kind: Kind
    metadata: dict[str, Any]
    position: int  # how many metric rows this attempt had reported by then


class ResumePoints(NamedTuple):
    own: Sequence[str]  # this run's checkpoints, newest first
    warm_start: str | None  # an id or a local path; set only while the run has no checkpoint


class CheckpointRegistry(Protocol):
    """Who keeps the list of checkpoints. Only the chief calls `begin`, `commit`, `abandon` and `delete`."""

    def draft(self, kind: Kind, metadata: object) -> PendingCheckpoint:
        """Check and copy the metadata, choose an id and note the metric position. No I/O."""

    def begin(self, draft: PendingCheckpoint) -> None:
        """Note the intent. No file may be written before this returns."""

    def commit(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> None:
        """Commit durable files. It adds `metadata.json` and the manifest, and applies retention.

        After a failure the commit may have landed, so the caller must not remove anything.
        """

    def abandon(self, draft: PendingCheckpoint) -> None:
        """Remove the files of a draft that `commit` was never called for. It does not raise."""

    def resume_points(self, kind: Kind) -> ResumePoints: ...

    def note_restored(self, uuid: str, *, resumed: bool = False) -> None:
        """The script has read this checkpoint; with `resumed`, it certainly continues from it."""

    def note_damaged(self, uuid: str, error: Exception) -> None:
        """Automatic resume passes over this checkpoint. Warns loudly."""

    def note_blocked(self, seconds: float) -> None:
        """The training loop has waited this long for a save."""

    def holding(self, uuid: str) -> AbstractContextManager[None]:
        """Keep retention away from a checkpoint while it is read. Any rank may call it."""

    def manifest(self, uuid: str) -> Manifest:
        """Raises `CheckpointNotFound` or `CheckpointCorrupt`.

        For a checkpoint that we did not write, it is made from a listing and has no digests.
        """

    def locate(self, storage_id: str) -> Located:
        """Like `manifest`, but it also takes the path that is this run's warm start."""

    def metadata(self, storage_id: str) -> dict[str, Any]: ...

    def delete(self, uuid: str) -> None: ...


class Reports(Protocol):
    """Where reports go."""

    def report(self, row: MetricRow) -> None:
        """Never waits."""

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        """The profiler's figures for this machine, from its own thread. Never waits."""

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        """This run's metrics are about that checkpoint, and maybe a registered model's id and version."""

    def set_progress(self, progress: float) -> None: ...

    def set_status(self, status: str) -> None: ...

    def set_metadata(self, metadata: dict[str, Any]) -> None: ...

    def get_metadata(self) -> dict[str, Any]: ...

    def report_early_exit(self, reason: str) -> None: ...

    def best_validation(self) -> float | None: ...

    def alert(self, title: str | None, description: str | None, level: str) -> None: ...


class SearcherBackend(Protocol):
    """Where search decisions come from. Only the chief asks for and reports on operations."""

    def unit(self) -> str | None:
        """One of "epochs", "records" and "batches", if a length is configured."""

    def operations(self) -> Iterator[int]:
        """The cumulative length of each operation, asked for once the one before is complete."""

    def report_operation_progress(self, done: float, length: int) -> None: ...

    def complete_operation(self, length: int, metric: float) -> None: ...


class Backend(NamedTuple):
    """One rank's connection to whoever keeps the run."""

    store: ObjectStore
    info: ClusterInfo
    hparams: dict[str, Any]
    changed_hparams: Changes
    registry: CheckpointRegistry
    reader: VerifiedReader
    reports: Reports
    searcher: SearcherBackend
    events: EventSession
    acknowledge_stop: Callable[[], None]
    flush: Callable[[], None]  # waits until every report is stored
    end: Callable[[Ending], None]  # records the outcome and ends the backend's threads
    log: RunLog | None = None  # the chief's open log, where the record keeps the run
    note_hparams_read: Callable[[], None] = lambda: None  # a search warns if the script never does
