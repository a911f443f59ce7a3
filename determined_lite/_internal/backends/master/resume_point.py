"""Chooses the resume point among the checkpoints that the master lists for a trial."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.master.errors import (
    APIException,
)
from determined_lite._internal.backends.master.session import Session, is_unknown_call
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.resume_point import ResumePoints
from determined_lite._internal.checkpoint.warm_start import pin
from determined_lite._internal.record.log.entries import Kind
from determined_lite._internal.record.manifest import read_manifest
from determined_lite._internal.state import file_format
from determined_lite._internal.util.cluster_info import ClusterInfo

# resume() considers at most this many checkpoints, because reading each one's kind costs a request.
_MOST_FALLBACKS = 20


class MasterResumePoints(ResumePoints):
    def __init__(
        self, reader: CheckpointReader, info: ClusterInfo, session: Session, on_change: Callable[[int], None]
    ) -> None:
        """`on_change(step)` is called if `resume()` loads a checkpoint other than the master's choice."""
        super().__init__(reader)
        # This attempt tracks its own commits (oldest first) and deletions, because the master's list may lag.
        self.committed: list[str] = []
        self.deleted: set[str] = set()
        self._info = info
        self._latest = info.latest_checkpoint
        self._session = session
        self._on_change = on_change

    def choose_warm_start(self, argument: str | None) -> str | None:
        """Return the experiment's source checkpoint, or else `argument`, if the trial has no checkpoint."""
        if self._latest is None:
            return argument and pin(self.reader.catalog, argument, self._info.run_name)
        searcher = self._info.trial._config.get("searcher") or {}
        if searcher.get("source_checkpoint_uuid") == self._latest:
            return self._latest
        if searcher.get("source_trial_id") and (listed := self._listed()) is not None:
            return None if any(each["uuid"] == self._latest for each in listed) else self._latest
        return None

    def use_warm_start(self, warm_start: str | None) -> None:
        self.reader.warm_start = warm_start
        if warm_start is not None:
            self._latest = None

    def own(self, kind: Kind | None = None) -> list[str]:
        of_kind = (uuid for uuid in self._history() if kind is None or self.kind_of(uuid) in (kind, None))
        return list(itertools.islice(of_kind, _MOST_FALLBACKS))

    def latest(self) -> str | None:
        """Return the master's choice, or an older intact checkpoint if that one is damaged."""
        if self._latest is None:
            return self.reader.warm_start
        self._latest = self._newest_of_step(self._latest, self._whole())
        if not self._was_deleted_earlier(self._latest):
            with contextlib.suppress(errors.CheckpointCorrupt):
                return self.newest_whole([self._latest])
        older = [uuid for uuid in self._history() if uuid != self._latest and uuid not in self.committed]
        with contextlib.suppress(errors.CheckpointCorrupt):
            return (
                self.newest_whole([uuid for uuid in older if not self._was_deleted_earlier(uuid)])
                or self._latest
            )
        return self._latest  # Restoring this fails loudly, whereas None would silently restart the trial.

    def note_resumed(self, uuid: str | None) -> None:
        if uuid is not None and uuid != self._latest:
            self._on_change(self.reader.locate(uuid).manifest.metadata.get("steps_completed") or 0)

    def kind_of(self, uuid: str) -> Kind | None:
        """Return the checkpoint's kind, or None if it is missing or its manifest is damaged."""
        try:
            manifest = self.reader.catalog.manifest(uuid)
        except (errors.CheckpointCorrupt, errors.CheckpointNotFound):
            return None
        # A checkpoint copied from another store has no manifest, so its file names decide its kind.
        unlisted = {entry.path for entry in manifest.files if entry.digest is None}
        return "state" if {file_format.INDEX_FILE, file_format.rank_file(0)} <= unlisted else manifest.kind

    def _history(self) -> list[str]:
        """Return the trial's checkpoints in the order in which a resume should try them."""
        whole = self._whole()
        if self._latest is not None:
            self._latest = self._newest_of_step(self._latest, whole)
        # The master chose before the container started, and a process may have restarted inside it since.
        since = [each["uuid"] for each in whole if each.get("allocationId") == self._info.allocation_id]
        uuids = [*reversed(self.committed), *since, self._latest, *(each["uuid"] for each in whole)]
        return [uuid for uuid in dict.fromkeys(uuids) if uuid and uuid not in self.deleted]

    def _newest_of_step(self, uuid: str, whole: list[dict[str, Any]]) -> str:
        """The master chooses by step alone, and may name any of several checkpoints of that step."""
        steps = {
            each["uuid"]: (each.get("metadata") or {}).get("steps_completed")
            for each in whole
            if each.get("allocationId") != self._info.allocation_id
        }
        return next((other for other in steps if uuid in steps and steps[other] == steps[uuid]), uuid)

    def _whole(self) -> list[dict[str, Any]]:
        """Newest first."""
        return [each for each in self._listed() or [] if each.get("state") == "STATE_COMPLETED"]

    def _listed(self) -> list[dict[str, Any]] | None:
        path = f"/trials/{self._info.trial.trial_id}/checkpoints"
        try:
            reply = self._session.call("GET", f"{path}?sortByAttr=SORT_BY_END_TIME&orderBy=ORDER_BY_DESC")
        except APIException as error:
            if not is_unknown_call(error):
                raise
            return [] if error.status_code == 404 else None
        return reply.get("checkpoints")

    def _was_deleted_earlier(self, uuid: str) -> bool:
        """Check storage, because the process that deleted it may have died before telling the master."""
        with contextlib.suppress(errors.RecordCorrupt):
            manifest = read_manifest(self.reader.catalog.store, uuid)
            return uuid not in self.deleted and manifest is not None and manifest.stage == "deleted"
        return False
