"""Registers checkpoints with the master. Their manifests are still kept in storage."""

import contextlib
import functools
import logging
import posixpath
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.master.errors import (
    APIException,
    BadRequestException,
    MasterNotFoundException,
    NotFoundException,
)
from determined_lite._internal.backends.master.outbox import Outbox
from determined_lite._internal.backends.master.reports import LARGEST_STEP, MasterReports, timestamp
from determined_lite._internal.backends.master.resume_point import MasterResumePoints
from determined_lite._internal.backends.master.session import Session, is_duplicate
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.registry import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record.manifest import Manifest
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore, check_name
from determined_lite._internal.storage.transfer import FileEntry
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo

logger = logging.getLogger(__name__)


def report_survivors(session: Session, survivors: Mapping[str, Mapping[str, int]]) -> None:
    """Tell the master which files of each checkpoint remain. Ids that it does not know are ignored."""
    patches = [{"uuid": uuid, "resources": {"resources": dict(left)}} for uuid, left in survivors.items()]
    try:
        session.call("PATCH", "/checkpoints", {"checkpoints": patches})
    except NotFoundException:
        if len(survivors) > 1:  # The master rejects the whole batch if it does not know one id.
            for uuid, left in survivors.items():
                report_survivors(session, {uuid: left})


class MasterCatalog(Catalog):
    """Asks the master about missing files, because its garbage collection leaves our manifests behind."""

    def __init__(self, store: ObjectStore, session: Session) -> None:
        super().__init__(store)
        self._session = session

    def manifest(self, uuid: str) -> Manifest:
        manifest = super().manifest(uuid)
        stored = {entry.path for entry in transfer.list_files(self.store, uuid)}
        if all(entry.path in stored or entry.path.endswith("/") for entry in manifest.files):
            return manifest
        known = self.look_up(uuid)
        if known.get("state") == "STATE_DELETED":
            raise errors.CheckpointNotFound(f"Checkpoint {uuid} was deleted by the master.")
        if known.get("state") == "STATE_PARTIALLY_DELETED":
            left = [entry for entry in manifest.files if entry.path in known["resources"]]
            return manifest._replace(files=left, partial=True)
        return manifest

    def metadata(self, uuid: str) -> dict[str, Any]:
        known = self.look_up(uuid)
        metadata = dict(known.get("metadata") or {})
        return (
            metadata if known and metadata.get("steps_completed") != LARGEST_STEP else super().metadata(uuid)
        )

    def look_up(self, uuid: str) -> dict[str, Any]:
        try:
            return self._session.call("GET", _path_of(uuid)).get("checkpoint") or {}
        except APIException as error:
            if error.status_code not in (400, 404):  # The master answers 400 if the id is not a UUID.
                raise
            return {}


class MasterRegistry(CheckpointRegistry):
    resume_points: MasterResumePoints

    def __init__(
        self,
        info: ClusterInfo,
        store: ObjectStore,
        groups: ProcessGroups,
        session: Session,
        outbox: Outbox,
        reports: MasterReports,
        events: EventSession,
    ) -> None:
        self._catalog = MasterCatalog(store, session)
        reader = CheckpointReader(self._catalog, machine=groups.machine)
        super().__init__(MasterResumePoints(reader, info, session, self._roll_back))
        self.storage_id: int | None = None  # the master's number for the store
        self._info = info
        self._session = session
        self._outbox = outbox
        self._reports = reports
        self._events = events

    def register(self, pending: PendingCheckpoint, manifest: Manifest) -> None:
        step = pending.metadata.get("steps_completed")
        report = {
            "uuid": pending.uuid,
            "taskId": self._info.task_id,
            "allocationId": self._info.allocation_id,
            "storageId": self.storage_id,
            "state": "STATE_COMPLETED",
            "training": {},
            # The master needs a step, and one that fits. The manifest has the script's own.
            "metadata": {
                **pending.metadata,
                "steps_completed": self._reports.last_step if step is None else min(step, LARGEST_STEP),
            },
            "resources": dict(_resources(manifest.files)),
        }
        try:
            if self._reports.media:  # A resume from this checkpoint will not report them again.
                self._reports.media.flush()
        except errors.StorageError as error:
            logger.warning("Media could not be stored ahead of a checkpoint: %s", error)
        try:
            self._outbox.wait(pending.position)
            send = self._session.call
        except MasterNotFoundException as error:
            logger.warning("%s. Missing metrics are no reason to give up checkpoint %s.", error, pending.uuid)
            send = functools.partial(self._session.call, persist=lambda _: False)
        try:
            body = {**report, "reportTime": timestamp()}
            send("POST", "/checkpoints", body, arrived=lambda error: self._has_arrived(pending.uuid, error))
        except BadRequestException:
            logger.error(
                "Checkpoint %s is whole in %s, but the master has not listed it.",
                pending.uuid,
                self.store.url,
            )
            raise
        self.resume_points.committed.append(pending.uuid)
        try:
            self._events.sync()
        except errors.StorageError as error:
            logger.warning("TensorBoard files could not be stored with a checkpoint: %s", error)

    def delete(self, uuid: str) -> None:
        try:
            super().delete(uuid)
        except errors.CheckpointNotFound:
            if not self._catalog.look_up(uuid):
                raise
        self.resume_points.deleted.add(uuid)
        report_survivors(self._session, {uuid: {}})

    def _position(self) -> int:
        return self._outbox.position

    def _roll_back(self, step: int) -> None:
        self._reports.last_step = step
        self._events.resume_after(step)
        if self._reports.media:
            self._reports.media.resume_after(step)

    def _has_arrived(self, uuid: str, error: BadRequestException) -> bool:
        if isinstance(error, APIException):
            with contextlib.suppress(BadRequestException):
                return bool(self._session.call_once("GET", _path_of(uuid)).get("checkpoint"))
        return is_duplicate(error)


def _path_of(uuid: str) -> str:
    return f"/checkpoints/{urllib.parse.quote(check_name(uuid, 'checkpoint id'), safe='')}"


def _resources(files: Sequence[FileEntry]) -> Iterator[tuple[str, str]]:
    """Yield each file and each of its parent folders, with the size as a string."""
    for entry in files:
        yield entry.path, str(entry.size)
        folder = entry.path.rstrip("/")
        while folder := posixpath.dirname(folder):
            yield f"{folder}/", "0"
