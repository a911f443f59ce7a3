"""A run as Determined's client gives it."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query import annotations, overview
from determined_lite._internal.query.output import read_output
from determined_lite._internal.record import ids
from determined_lite._internal.record.run_log import RunLog
from determined_lite.constants import TRAINING, VALIDATION
from determined_lite.experimental import _support, checkpoint, metrics
from determined_lite.experimental._enums import CheckpointSortBy, OrderBy, TrialState
from determined_lite.experimental.checkpoint import Checkpoint
from determined_lite.experimental.metrics import TrialMetrics

_STATES = {
    "running": TrialState.RUNNING,
    "completed": TrialState.COMPLETED,
    "preempted": TrialState.PAUSED,
    "rewound": TrialState.PAUSED,
    "cancelled": TrialState.CANCELED,
    "failed": TrialState.ERROR,
    "lost": TrialState.ERROR,
}


def state_of(log: RunLog) -> TrialState:
    with _support.finding():
        return _STATES[overview.state_of(log)]


class Trial:
    """A run. Its attributes are as of the last `reload()`, and its methods read the storage again.

    Attributes:
        id: The `trial_id` that its script sees in `info.trial`, except that a fork sees its parent's.
        name: The run's name, for `open_run()` and the commands.
        experiment_id: The id of its experiment.
        hparams: Its hparams, with secrets masked.
        state: A `TrialState`.
    """

    def __init__(self, log: RunLog, open_experiment: Callable[[RunLog], Any]) -> None:
        self._log, self._open_experiment = log, open_experiment
        self.id, self.name = ids.id_of(log.name), log.name
        self._describe()

    def _describe(self) -> None:
        self.state = state_of(self._log)
        self.experiment_id = ids.id_of(ids.experiment_of(self.name, self._log.state.about))
        self.hparams = _support.hparams_of(self._log)

    def reload(self) -> None:
        """Read it again."""
        self._log.refresh()
        vars(self).pop("summary_metrics", None)
        self._describe()

    @functools.cached_property
    def summary_metrics(self) -> dict[str, Any]:
        """Each metric's `last`, `min`, `max`, `sum`, `mean` and `count`, by group.

        Training metrics are under "avg_metrics", and validation metrics under "validation_metrics".
        """
        return metrics.summarized(metrics.of_run(self._log, None))

    def get_experiment(self) -> Any:
        """Its `Experiment`."""
        return self._open_experiment(self._log)

    def iter_metrics(self, group: str) -> Iterable[TrialMetrics]:
        """The metrics of one group, in the order of their steps."""
        return iter(metrics.of_run(self._log, group))

    stream_metrics = iter_metrics

    def stream_training_metrics(self) -> Iterable[TrialMetrics]:
        return self.iter_metrics(TRAINING)

    def stream_validation_metrics(self) -> Iterable[TrialMetrics]:
        return self.iter_metrics(VALIDATION)

    def iter_logs(
        self,
        follow: bool = False,
        *,
        head: int | None = None,
        tail: int | None = None,
        container_ids: Any = None,
        rank_ids: Any = None,
        stdtypes: Any = None,
        min_level: Any = None,
        timestamp_before: Any = None,
        timestamp_after: Any = None,
        sources: Any = None,
        search_text: str | None = None,
    ) -> Iterable[str]:
        """The lines that `det-lite run` stored of its output, each with its newline.

        Stored lines have no rank, level or time, so the filters that are not listed here are refused.

        Args:
            follow: Wait for more until the run ends.
            head: Only this many of the first lines.
            tail: Only this many of the last lines so far.
            search_text: Only the lines that contain this.
        """
        filters = (container_ids, rank_ids, stdtypes, min_level, timestamp_before, timestamp_after, sources)
        if any(value is not None for value in filters):
            raise _support.master_error("This filter", "stored output is plain text, so use search_text")
        if head is not None and tail is not None:
            raise ValueError("Give only one of head and tail.")
        if min(head or 0, tail or 0) < 0:
            raise ValueError("head and tail must be 0 or more.")
        self._log.refresh()

        def lines(follow: bool) -> Iterable[str]:
            pieces = read_output(self._log, None, None, follow=follow)
            return (f"{line}\n" for piece in pieces for line in piece.lines if (search_text or "") in line)

        if tail is None:
            return itertools.islice(lines(follow), head)
        if not follow:
            return iter(collections.deque(lines(False), tail))
        return itertools.islice(lines(True), max(sum(1 for _ in lines(False)) - tail, 0), None)

    logs = iter_logs

    def list_checkpoints(
        self,
        sort_by: str | CheckpointSortBy | None = None,
        order_by: OrderBy | None = None,
        max_results: int | None = None,
    ) -> list[Checkpoint]:
        """Its checkpoints, by default best first. `sort_by` may be a validation metric's name."""
        self._log.refresh()
        return checkpoint.of_runs([self._log], sort_by, order_by)[: max_results or None]

    def get_checkpoints(
        self, sort_by: str | CheckpointSortBy | None = None, order_by: OrderBy | None = None
    ) -> list[Checkpoint]:
        return self.list_checkpoints(sort_by, order_by)

    def top_checkpoint(self, sort_by: str | None = None, smaller_is_better: bool | None = None) -> Checkpoint:
        """Its best checkpoint. If none has a score, that is the newest."""
        self._log.refresh()
        return checkpoint.best_of_each([self._log], sort_by, smaller_is_better)[0]

    def select_checkpoint(
        self,
        latest: bool = False,
        best: bool = False,
        uuid: str | None = None,
        sort_by: str | None = None,
        smaller_is_better: bool | None = None,
    ) -> Checkpoint:
        """Its latest or its best checkpoint, or the one with this id."""
        if latest + best + (uuid is not None) != 1 or (sort_by is not None and not best):
            raise ValueError("Give exactly one of latest, best and uuid. sort_by goes with best.")
        if best:
            return self.top_checkpoint(sort_by, smaller_is_better)
        log = self._log
        log.refresh()
        uuid = uuid or names.in_run(log.name, log.state, "latest", "state").uuid
        if uuid not in log.state.checkpoints:
            raise errors.CheckpointNotFound(f"Run {log.name!r} has no checkpoint {uuid}.")
        return Checkpoint(Catalog(log.store, {log.name: log}), uuid, log)

    def kill(self) -> None:
        """Ask it to save and end as cancelled, as `det-lite stop` does."""
        annotations.writable(self._log).request_stop()

    def __repr__(self) -> str:
        return f"Trial(id={self.id}, name={self.name!r})"
