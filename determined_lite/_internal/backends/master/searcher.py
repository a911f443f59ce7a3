"""Provides searcher operations. Masters up to 0.37 hand them out; with later ones the config does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from determined_lite._internal.backends.master import errors
from determined_lite._internal.backends.master.outbox import Outbox
from determined_lite._internal.backends.master.reports import MasterReports
from determined_lite._internal.backends.master.session import Session, is_conflict, is_unknown_call
from determined_lite._internal.backends.single_trial import SingleTrial
from determined_lite._internal.util.cluster_info import TrialInfo

Length = tuple[str | None, int]


def configured_length(config: Mapping[str, Any]) -> Length | None:
    length = (config.get("searcher") or {}).get("max_length")
    lengths = length if isinstance(length, Mapping) else {None: length}
    return next(((unit, int(count)) for unit, count in lengths.items() if count), None)


class MasterSearcher:
    def __init__(
        self,
        trial: TrialInfo,
        max_length: Length | None,
        session: Session,
        outbox: Outbox,
        reports: MasterReports,
        acknowledge: Callable[[], None],
    ) -> None:
        self._path = f"/trials/{trial.trial_id}/searcher"
        self._custom_unit: str | None = (trial._config.get("searcher") or {}).get("unit")
        self._local = SingleTrial(configured_length(trial._config) or max_length, reports)
        self._session = session
        self._outbox = outbox
        self._reports = reports
        self._acknowledge = acknowledge
        self._master_decides = False

    def unit(self) -> str | None:
        return self._custom_unit or self._local.unit()

    def operations(self) -> Iterator[int]:
        try:
            reply = self._session.call("GET", f"{self._path}/operation")
        except errors.APIException as error:
            if not is_unknown_call(error):
                raise
            reply = {}
        self._master_decides = bool(reply.get("op") or reply.get("completed"))
        if not self._master_decides:
            yield from self._local.operations()
            return
        while reply.get("op") and not reply.get("completed"):
            yield int(reply["op"]["validateAfter"]["length"])
            reply = self._session.call("GET", f"{self._path}/operation")
        self._acknowledge()  # The searcher may give this trial more operations later.

    def report_operation_progress(self, done: float, length: int) -> None:
        if self._master_decides:
            self._reports.post_progress({"progress": done})
        else:
            self._local.report_operation_progress(done, length)

    def complete_operation(self, length: int, metric: float) -> None:
        if not self._master_decides:
            self._local.complete_operation(length, metric)
            return
        self._outbox.flush()
        body = {"op": {"length": length}, "searcherMetric": metric}
        self._session.call("POST", f"{self._path}/completed_operation", body, arrived=is_conflict)
