"""Sends the script's reports to the master."""

import datetime
from typing import Any

from determined_lite._internal.backends.master import errors
from determined_lite._internal.backends.master.asha import EXTREME_SCORE, AshaValidations
from determined_lite._internal.backends.master.outbox import Outbox, PendingRequest
from determined_lite._internal.backends.master.session import Session
from determined_lite._internal.media.trial import TrialMedia
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.util import secrets
from determined_lite._internal.util.cluster_info import ClusterInfo
from determined_lite.constants import TRAINING, VALIDATION

LARGEST_STEP = 2**31 - 1  # The master keeps steps as int32.
_ALERT_LEVELS = {"debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def timestamp() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat()


class MasterReports:
    """Sends one rank's reports. Calls that scripts make on every rank are sent only by the chief."""

    def __init__(self, info: ClusterInfo, session: Session, outbox: Outbox, *, is_chief: bool) -> None:
        self.last_step = info.trial._steps_completed
        self.media: TrialMedia | None = None  # on the chief
        self._agent = info.agent_id
        self._trial = info.trial
        self._path = f"/trials/{info.trial.trial_id}"
        self._metadata_path = f"/runs/{info.trial.trial_id}/metadata"
        self._session = session
        self._outbox = outbox
        self._is_chief = is_chief
        searcher = info.trial._config.get("searcher") or {}
        self.asha = AshaValidations(searcher) if searcher.get("time_metric") else None

    def report(self, row: MetricRow) -> None:
        if row.steps_completed > LARGEST_STEP:
            raise ValueError(
                f"A Determined master takes steps_completed up to {LARGEST_STEP:,}, not "
                f"{row.steps_completed:,}. Count batches, and report larger counts as metrics."
            )
        if row.group == TRAINING:
            self.last_step = row.steps_completed
        if self._is_chief or row.group not in (TRAINING, VALIDATION):
            if self.asha and row.group == VALIDATION:
                row = self.asha.fit(row)
            values = {"avgMetrics": row.metrics, "batchMetrics": row.batch_metrics}
            self._outbox.post(self._metrics(row.group, values, row.steps_completed, None))

    def report_media(self, row: MetricRow) -> None:
        if self.media:
            self.media.report(row)

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        values = {"avgMetrics": {self._agent: metrics}, "batchMetrics": None}
        self._outbox.post(self._metrics(group, values, None, timestamp())._replace(optional=True))

    def _metrics(
        self, group: str, values: dict[str, Any], step: int | None, time: str | None
    ) -> PendingRequest:
        report = {
            "trialId": self._trial.trial_id,
            "trialRunId": self._trial._trial_run_id,
            "stepsCompleted": step,
            "reportTime": time,
            "metrics": values,
        }
        return PendingRequest(f"{self._path}/metrics", {"group": group, "metrics": report})

    def set_progress(self, progress: float) -> None:
        self.post_progress({"progress": progress, "is_raw": True})

    def post_progress(self, body: dict[str, Any]) -> None:
        if self._is_chief:
            self._outbox.post(PendingRequest(f"{self._path}/progress", body, optional=True, replaceable=True))

    def set_status(self, status: str) -> None:
        if self._is_chief:
            body = {"state": status}
            self._outbox.post(PendingRequest(f"{self._path}/runner/metadata", body, optional=True))

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        if self._is_chief:
            self._session.call(
                "POST", self._metadata_path, {"runId": self._trial.trial_id, "metadata": metadata}
            )

    def get_metadata(self) -> dict[str, Any]:
        return self._session.call("GET", self._metadata_path).get("metadata") or {}

    def report_early_exit(self, reason: str) -> None:
        # Masters refuse a second report, and do not know USER_REQUESTED_STOP.
        body = {"reason": f"EXITED_REASON_{reason}"}
        self._outbox.post(PendingRequest(f"{self._path}/early_exit", body, optional=True))

    def best_validation(self) -> float | None:
        self._outbox.wait()
        path = f"/experiments/{self._trial.experiment_id}/searcher/best_searcher_validation_metric"
        try:
            best = self._session.call("GET", path).get("metric")
        except errors.NotFoundException:
            return None
        # Under ASHA, a trial whose score was NaN has reported an extreme one.
        return None if best is None or (self.asha and abs(float(best)) > EXTREME_SCORE / 2) else float(best)

    def alert(self, title: str | None, description: str | None, level: str) -> None:
        data = {
            "title": secrets.mask_text(str(title or "")),
            "description": secrets.mask_text(str(description or "")),
            "level": f"LOG_LEVEL_{_ALERT_LEVELS[level]}",
        }
        body = {"experimentId": self._trial.experiment_id, "trialId": self._trial.trial_id, "data": data}
        self._outbox.post(PendingRequest("/webhooks/custom", body, optional=True))

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        source: dict[str, Any] = {
            "checkpointUuid": uuid,
            "trialId": self._trial.trial_id,
            "trialSourceInfoType": "TRIAL_SOURCE_INFO_TYPE_INFERENCE",
        }
        if model_version is not None:
            source["modelId"], source["modelVersion"] = model_version
        self._outbox.post(PendingRequest("/trial-source-info", {"trialSourceInfo": source}))
