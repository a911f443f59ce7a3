"""The list of checkpoints, kept by the master. Their manifests lie beside them in storage."""

import contextlib
import functools
import itertools
import logging
import posixpath
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.base import PendingCheckpoint, ResumePoints
from determined_lite._internal.backends.master.errors import (
    APIException,
    BadRequestException,
    MasterNotFoundException,
    NotFoundException,
)
from determined_lite._internal.backends.master.outbox import Outbox
from determined_lite._internal.backends.master.reports import MasterReports, timestamp
from determined_lite._internal.backends.master.session import Session, is_duplicate, is_unknown_call
from determined_lite._internal.checkpoint import warm_start as checkpoint_warm_start
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.read import VerifiedReader
from determined_lite._internal.checkpoint.registry import StoreRegistry, newest_whole
from determined_lite._internal.record.manifest import Kind, Manifest, read_manifest
from determined_lite._internal.state import file_format
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore, check_name
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)

# Telling a checkpoint's kind costs a request to storage, so resume() looks no further back than this.
_MOST_FALLBACKS = 20


def report_survivors(session: Session, survivors: Mapping[str, Mapping[str, int]]) -> None:
    """Tell the master what is left of each checkpoint. One that it never knew is no error."""
    patches = [{"uuid": uuid, "resources": {"resources": dict(left)}} for uuid, left in survivors.items()]
    try:
        session.call("PATCH", "/checkpoints", {"checkpoints": patches})
    except NotFoundException:
        if len(survivors) > 1:  # it refused them all for the sake of one
            for uuid, left in survivors.items():
                report_survivors(session, {uuid: left})


class MasterRegistry(StoreRegistry):
    def __init__(
        self,
        info: ClusterInfo,
        store: ObjectStore,
        session: Session,
        outbox: Outbox,
        reports: MasterReports,
        events: EventSession,
        *,
        lag: float,
    ) -> None:
        super().__init__(Catalog(store), None, None, lag=lag)
        self.storage_id: int | None = None  # the master's number for the store
        self._info = info
        self._latest = info.latest_checkpoint
        self._session = session
        self._outbox = outbox
        self._reports = reports
        self._events = events
        self._committed: list[str] = []
        self._deleted: set[str] = set()

    def choose_warm_start(self, argument: str | None) -> str | None:
        """The experiment's source checkpoint or else ours, while the trial has none of its own."""
        if self._latest is None:
            return argument and checkpoint_warm_start.pin(self._catalog, argument, self._info.run_name)
        searcher = self._info.trial._config.get("searcher") or {}
        if searcher.get("source_checkpoint_uuid") == self._latest:
            return self._latest
        if searcher.get("source_trial_id") and (listed := self._listed()) is not None:
            return None if any(each["uuid"] == self._latest for each in listed) else self._latest
        return None

    def use_warm_start(self, warm_start: str | None) -> None:
        self._warm_start = warm_start
        if warm_start is not None:
            self._latest = None

    def latest_whole(self, reader: VerifiedReader) -> str | None:
        """The master's choice, unless that is damaged and an older checkpoint is not."""
        if self._latest is None:
            return self._warm_start
        if not self._was_deleted_earlier(self._latest):
            with contextlib.suppress(errors.CheckpointCorrupt):
                return newest_whole(self, reader, [self._latest])
        older = [uuid for uuid in self._history() if uuid != self._latest and uuid not in self._committed]
        older = [uuid for uuid in older if not self._was_deleted_earlier(uuid)]
        with contextlib.suppress(errors.CheckpointCorrupt):
            return newest_whole(self, reader, older) or self._latest
        return self._latest  # restoring it will fail, where None would start the trial over

    def _was_deleted_earlier(self, uuid: str) -> bool:
        """A deletion may not have lived to tell the master."""
        with contextlib.suppress(errors.RecordCorrupt):
            manifest = read_manifest(self._store, uuid)
            return uuid not in self._deleted and manifest is not None and manifest.stage == "deleted"
        return False

    def resume_points(self, kind: Kind) -> ResumePoints:
        of_kind = (uuid for uuid in self._history() if self.kind_of(uuid) in (kind, None))
        own = list(itertools.islice(of_kind, _MOST_FALLBACKS))
        return ResumePoints(own, None if own else self._warm_start)

    def kind_of(self, uuid: str) -> Kind | None:
        """None if it is too damaged to tell."""
        try:
            manifest = self._catalog.manifest(uuid)
        except (errors.CheckpointCorrupt, errors.CheckpointNotFound):
            return None
        # A checkpoint that was copied here has left its manifest behind.
        unlisted = {entry.path for entry in manifest.files if entry.digest is None}
        return "state" if {file_format.INDEX_FILE, file_format.rank_file(0)} <= unlisted else manifest.kind

    def _history(self) -> list[str]:
        """The trial's checkpoints, the best to resume from first."""
        whole = [each for each in self._listed() or [] if each.get("state") == "STATE_COMPLETED"]
        # The master chose before the container started, and a process may have restarted inside it since.
        since = [each["uuid"] for each in whole if each.get("allocationId") == self._info.allocation_id]
        uuids = [*reversed(self._committed), *since, self._latest, *(each["uuid"] for each in whole)]
        return [uuid for uuid in dict.fromkeys(uuids) if uuid and uuid not in self._deleted]

    def _listed(self) -> list[dict[str, Any]] | None:
        path = f"/trials/{self._info.trial.trial_id}/checkpoints"
        try:
            reply = self._session.call("GET", f"{path}?sortByAttr=SORT_BY_END_TIME&orderBy=ORDER_BY_DESC")
        except APIException as error:
            if not is_unknown_call(error):
                raise
            return [] if error.status_code == 404 else None
        return reply.get("checkpoints")

    def note_restored(self, uuid: str, *, resumed: bool = False) -> None:
        if resumed and uuid != self._latest:
            self._reports.last_step = step = self.manifest(uuid).metadata.get("steps_completed") or 0
            self._events.resume_after(step)

    def draft(self, kind: Kind, metadata: object) -> PendingCheckpoint:
        return super().draft(kind, metadata)._replace(position=self._outbox.position)

    def commit(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> None:
        manifest = self._seal(draft, files)
        step = draft.metadata.get("steps_completed")
        report = {
            "uuid": draft.uuid,
            "taskId": self._info.task_id,
            "allocationId": self._info.allocation_id,
            "storageId": self.storage_id,
            "state": "STATE_COMPLETED",
            "training": {},
            # The master cannot keep a checkpoint that has no step.
            "metadata": {
                **draft.metadata,
                "steps_completed": self._reports.last_step if step is None else step,
            },
            "resources": dict(_resources(manifest.files)),
        }
        try:
            self._outbox.wait(draft.position)
            send = self._session.call
        except MasterNotFoundException as error:
            logger.warning("%s. A hole in a curve is no reason to give up checkpoint %s.", error, draft.uuid)
            send = functools.partial(self._session.call, persist=lambda _: False)
        try:
            body = {**report, "reportTime": timestamp()}
            send("POST", "/checkpoints", body, arrived=lambda error: self._has_arrived(draft.uuid, error))
        except BadRequestException:
            logger.error(
                "Checkpoint %s is whole in %s, but the master has not listed it.", draft.uuid, self._store.url
            )
            raise
        self._committed.append(draft.uuid)
        try:
            self._events.sync()
        except errors.StorageError as error:
            logger.warning("TensorBoard files could not be stored with a checkpoint: %s", error)

    def _has_arrived(self, uuid: str, error: BadRequestException) -> bool:
        if isinstance(error, APIException):
            with contextlib.suppress(BadRequestException):
                return bool(self._session.call_once("GET", _path_of(uuid)).get("checkpoint"))
        return is_duplicate(error)

    def manifest(self, uuid: str) -> Manifest:
        """The cluster's own garbage collection removes files without a word to our manifests."""
        manifest = super().manifest(uuid)
        stored = {entry.path for entry in transfer.list_files(self._store, uuid)}
        if all(entry.path in stored or entry.path.endswith("/") for entry in manifest.files):
            return manifest
        known = self._look_up(uuid)
        if known.get("state") == "STATE_DELETED":
            raise errors.CheckpointNotFound(f"Checkpoint {uuid} was deleted by the master.")
        if known.get("state") == "STATE_PARTIALLY_DELETED":
            left = [entry for entry in manifest.files if entry.path in known["resources"]]
            return manifest._replace(files=left, partial=True)
        return manifest

    def metadata(self, storage_id: str) -> dict[str, Any]:
        known = {} if "/" in str(storage_id) else self._look_up(storage_id)
        return dict(known.get("metadata") or {}) if known else super().metadata(storage_id)

    def delete(self, uuid: str) -> None:
        try:
            super().delete(uuid)
        except errors.CheckpointNotFound:
            if not self._look_up(uuid):
                raise
        self._deleted.add(uuid)
        report_survivors(self._session, {uuid: {}})

    def _look_up(self, uuid: str) -> dict[str, Any]:
        try:
            return self._session.call("GET", _path_of(uuid)).get("checkpoint") or {}
        except APIException as error:
            if error.status_code not in (400, 404):  # 400 is for an id that is no UUID
                raise
            return {}


def _path_of(uuid: str) -> str:
    return f"/checkpoints/{urllib.parse.quote(check_name(uuid, 'checkpoint id'), safe='')}"


def _resources(files: Sequence[FileEntry]) -> Iterator[tuple[str, str]]:
    """Each file and each folder above it, with its size as text."""
    for entry in files:
        yield entry.path, str(entry.size)
        folder = entry.path.rstrip("/")
        while folder := posixpath.dirname(folder):
            yield f"{folder}/", "0"
