"""Adapts a run's options, info and reports when the run is a trial of a search."""

import dataclasses
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.base import Options
from determined_lite._internal.backends.reads import WatchedTrialInfo
from determined_lite._internal.backends.standalone.reports import FollowerReports, RunReports
from determined_lite._internal.backends.standalone.search_checks import TrialChecks
from determined_lite._internal.backends.standalone.search_client import TrialSearchClient
from determined_lite._internal.checkpoint import retention
from determined_lite._internal.record import layout
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.attempt import Attempt
from determined_lite._internal.record.runs.hparams import ABSENT, describe, differences, merge
from determined_lite._internal.search import names
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.trial import TrialLog, TrialSpec
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo


class SearchTrial:
    def __init__(self, described: dict[str, Any]) -> None:
        self.spec = spec = TrialSpec(**described)
        self.tensorboard = layout.tensorboard(names.folder_name(spec.experiment), str(spec.number))
        self.objective = (spec.config["searcher"]["metric"], spec.config["searcher"]["smaller_is_better"])
        self.allows_changed_hparams = False  # as the script itself asks
        self.keep = retention.Keep(spec.keep_latest, spec.keep_best, *self.objective)

    def about(self, keep: retention.Keep | None) -> dict[str, Any]:
        """What the run's record says of the trial. The experiment's retention spares what `keep` wants."""
        spec = self.spec
        return {
            "experiment": spec.experiment,
            "trial": spec.number,
            "seed": spec.seed,
            # The launcher would store the entrypoint's shell text with secrets unmasked. The experiment
            # records the entrypoint instead.
            "launch": None,
            "keep": keep and retention.stored(keep),
        }

    def overridden(self, options: Options) -> Options:
        spec, self.allows_changed_hparams = self.spec, options.allow_changed_hparams
        return options._replace(
            hparams=merge(options.hparams, spec.hparams),
            # `refuse_edited_defaults` takes the place of the usual check.
            allow_changed_hparams=True,
            # A second claim means that the search already found the previous worker dead.
            resume="take_over" if spec.claims > 1 else "auto",
            warm_start=spec.warm_start or options.warm_start,
            max_length=spec.max_length or options.max_length,
        )

    def refuse_edited_defaults(self, log: RunLog, hparams: dict[str, Any]) -> None:
        """Refuse to train one model with two values of an hparam that the script sets itself.

        The commands of one entrypoint share the run, and may each have hparams of their own.
        """
        if log.state.completed or not log.state.checkpoints:
            return
        changes = differences(log.state.about["hparams"], hparams)
        if edited := {key: pair for key, pair in changes.items() if ABSENT not in pair}:
            raise errors.HparamsChanged(
                f"Run {log.name!r} was started with other hparams ({describe(edited)}). Restore them in the "
                "script, give the experiment another name, or pass allow_changed_hparams=True."
            )

    def described(self, info: ClusterInfo, hparams: dict[str, Any], experiment_id: int) -> ClusterInfo:
        spec, run, ranks = self.spec, info.trial, len(info.slot_ids)
        slots = spec.config["resources"]["slots_per_trial"]
        slots = max(slots, ranks) if ranks > 1 else slots  # The script may start more ranks by itself.
        return dataclasses.replace(
            info,
            user_data=spec.config["data"],
            gpu_uuids=spec.gpu_uuids,
            slot_ids=list(range(slots)),
            container_slot_counts=[slots, *info.container_slot_counts[1:]],
            _trial=WatchedTrialInfo(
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
        spool: Spool,
        trial: SearchTrial,
        log: TrialLog,
        interruptions: Interruptions,
        max_length: tuple[str | None, int] | None,
    ) -> None:
        super().__init__(attempt, events, trial.objective, spool)
        checks = TrialChecks(trial.spec, log.plan, attempt.summary)
        self.search_client = TrialSearchClient(log, self, interruptions, max_length, checks)

    def resume_search(self, step: int | None) -> None:
        # The last attempt may have been killed between a save and its next report to the search.
        try:
            best = None if step is None else super().best_validation()
        except errors.RecordCorrupt:
            best = None
        self.search_client.start(step, best)

    def report(self, row: MetricRow) -> None:
        super().report(row)
        self.search_client.note_report(row)

    def best_validation(self) -> float | None:
        return self.search_client.best_validation()


class TrialFollowerReports(FollowerReports):
    def __init__(self, store: ObjectStore, run: str, trial: SearchTrial) -> None:
        super().__init__(store, run, trial.objective)
        self._experiment = trial.spec.experiment

    def best_validation(self) -> float | None:
        return ExperimentLog(self._store, self._experiment).state.best
