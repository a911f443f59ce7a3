"""Adapts a run's options, info and reports when the run is a trial of a search."""

import dataclasses
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.base import Options
from determined_lite._internal.backends.standalone.reports import FollowerReports, RunReports
from determined_lite._internal.backends.standalone.search_client import TrialSearchClient
from determined_lite._internal.record import layout
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.record.runs.hparams import merge
from determined_lite._internal.search import names
from determined_lite._internal.search.trial import TrialLog, TrialSpec
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo, TrialInfo
from determined_lite.constants import VALIDATION

_UNREAD_HPARAMS = (
    "THE SEARCH HAS NO EFFECT: the script reports metrics without having read its hparams, so every trial "
    "trains alike. Take the values from ctx.hparams or info.trial.hparams."
)


class _Hparams:
    """Tracks reads for the whole process, because a script can read its hparams before `core.init()`."""

    were_read = False


def note_hparams_read() -> None:
    _Hparams.were_read = True


class _WatchedTrialInfo(TrialInfo):
    """Notices reads of `hparams`. The hparams stay a plain dict, so that any library can save them."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("hparams", "__dict__"):
            note_hparams_read()
        return super().__getattribute__(name)


class SearchTrial:
    def __init__(self, described: dict[str, Any]) -> None:
        self.spec = spec = TrialSpec(**described)
        # "launch" is None because the launcher would store the entrypoint's shell text with secrets unmasked.
        # The experiment records the entrypoint instead.
        self.about = {"experiment": spec.experiment, "trial": spec.number, "seed": spec.seed, "launch": None}
        self.tensorboard = layout.tensorboard(names.folder_name(spec.experiment), str(spec.number))
        self.objective = (spec.config["searcher"]["metric"], spec.config["searcher"]["smaller_is_better"])

    def overridden(self, options: Options) -> Options:
        spec = self.spec
        return options._replace(
            hparams=merge(options.hparams, spec.hparams),
            # An interrupted trial must resume even if the script's defaults were edited.
            allow_changed_hparams=True,
            # A second claim means that the search already found the previous worker dead.
            resume="take_over" if spec.claims > 1 else "auto",
            warm_start=spec.warm_start or options.warm_start,
            max_length=spec.max_length or options.max_length,
        )

    def described(self, info: ClusterInfo, hparams: dict[str, Any], experiment_id: int) -> ClusterInfo:
        spec, run = self.spec, info.trial
        return dataclasses.replace(
            info,
            user_data=spec.config["data"],
            gpu_uuids=spec.gpu_uuids,
            slot_ids=list(range(max(len(spec.gpu_uuids), len(info.slot_ids)))),
            _trial=_WatchedTrialInfo(
                spec.number,
                experiment_id,
                spec.seed,
                hparams,
                spec.config,
                run._steps_completed,
                info.attempt,
            ),
        )


class TrialReports(RunReports):
    """Stores the chief's reports, and passes validation metrics on to the search."""

    def __init__(
        self,
        attempt: Attempt,
        events: EventSession,
        trial: SearchTrial,
        log: TrialLog,
        interruptions: Interruptions,
        max_length: tuple[str | None, int] | None,
    ) -> None:
        super().__init__(attempt, events, trial.objective)
        self._should_read_hparams = bool(trial.spec.hparams)
        self.search_client = TrialSearchClient(log, self, interruptions, max_length, self._check_hparams)

    def resume_search(self, step: int | None) -> None:
        # The last attempt may have been killed between a save and its next report to the search.
        try:
            best = None if step is None else super().best_validation()
        except errors.RecordCorrupt:
            best = None
        self.search_client.start(step, best)

    def report(self, row: MetricRow) -> None:
        super().report(row)
        self._check_hparams()
        if row.group == VALIDATION:
            self.search_client.note_validation(row)

    def best_validation(self) -> float | None:
        return self.search_client.best_validation()

    def _check_hparams(self) -> None:
        if self._should_read_hparams and not _Hparams.were_read:
            self.search_client.warn("hparams", _UNREAD_HPARAMS)


class TrialFollowerReports(FollowerReports):
    def __init__(self, store: ObjectStore, run: str, trial: SearchTrial) -> None:
        super().__init__(store, run, trial.objective)
        self._experiment = trial.spec.experiment

    def best_validation(self) -> float | None:
        return names.open_log(self._store, self._experiment).state.best
