"""The read-only view of runs."""

import copy
import dataclasses
import datetime
import functools
import logging
import os
import pathlib
from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query.lineage import ForkPoint, Rewind, fork_point
from determined_lite._internal.record import layout
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.hangs import Hang, read_hangs
from determined_lite._internal.record.history import read_history
from determined_lite._internal.record.log.run_state import AttemptEntry, Commit
from determined_lite._internal.record.redone import ResumeCheck, check_resume
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, lookup
from determined_lite._internal.search import management
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite.constants import TRAINING, VALIDATION

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One start of a run. `state` takes the same values as the run's.

    Attributes:
        number: Its number, from 1.
        state: How it ended, or "running".
        started: When it began.
        ended: When it ended, if it has recorded that.
        host: The machine of rank 0.
        resumed_from: The id of the checkpoint from which it continued, if any.
        reason: Why it stopped, or its error.
    """

    number: int
    state: str
    started: datetime.datetime
    ended: datetime.datetime | None
    host: str
    resumed_from: str | None  # a checkpoint's id
    reason: str | None  # why it stopped, or its error
    _check_resume: dataclasses.InitVar[Callable[[], ResumeCheck]]
    _read_hangs: dataclasses.InitVar[Callable[[], list[Hang]]]

    def __post_init__(self, check_resume: Callable[[], ResumeCheck], read: Callable[[], list[Hang]]) -> None:
        vars(self)["_compare"] = check_resume  # Reading metrics is slow, so it waits until it is asked for.
        vars(self)["_read"] = read

    @functools.cached_property
    def resume_check(self) -> ResumeCheck:
        """Whether the steps that it redid after a crash gave the same metrics as before."""
        check: ResumeCheck = vars(self)["_compare"]()
        return check

    @functools.cached_property
    def hangs(self) -> list[Hang]:
        """The times when the supervisor found no progress, oldest first, each with every rank's stacks."""
        hangs: list[Hang] = vars(self)["_read"]()
        return hangs


class Checkpoint:
    """A committed checkpoint.

    Attributes:
        uuid: Its id.
        steps_completed: The step that it was stored with, if any.
        size: Its size in bytes.
        pinned: Whether it is protected from retention.
        set_aside: Whether a rewind has left it out of the run's history.
        url: A name for it that includes its storage.
        healthy: False if its weights, or the losses reported before it, had diverged.
    """

    def __init__(self, catalog: Catalog, commit: Commit) -> None:
        self._catalog = catalog
        self.uuid = commit.uuid
        self.steps_completed = commit.steps_completed
        self.size = commit.size
        self.pinned = bool(commit.pins)
        self.set_aside = commit.set_aside
        self.url = names.url(catalog.store, commit.uuid)
        self.healthy = not commit.unhealthy

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The metadata that it was stored with."""
        return self._catalog.manifest(self.uuid).metadata

    def download(self, dir: str | os.PathLike[str]) -> pathlib.Path:
        """Copy its files into `dir`, verified, and return that folder."""
        folder = pathlib.Path(dir)
        transfer.download(self._catalog.store, self.uuid, self._catalog.manifest(self.uuid).files, folder)
        return folder

    def __repr__(self) -> str:
        return f"Checkpoint(uuid={self.uuid!r}, steps_completed={self.steps_completed})"


class Run:
    """A run, as its storage describes it at the time of each call.

    Attributes:
        name: The run's name.
        url: A name for it that includes its storage.
    """

    def __init__(self, name: str, log: RunLog) -> None:
        self.name = name
        self.url = names.url(log.store, name)
        self._log = log

    @property
    def state(self) -> str:
        """One of running, completed, preempted, cancelled, failed, lost and rewound."""
        state = heartbeat.attempt_state(self._log, self._attempt_entries()[-1])
        return "rewound" if self._log.state.is_rewound and state != "running" else state

    @property
    def rewinds(self) -> list[Rewind]:
        """The run's rewinds, oldest first."""
        self._attempt_entries()
        return [
            Rewind(_moment(it.time), it.after_attempt, it.uuid, it.step, it.reason)
            for it in self._log.state.rewinds
        ]

    @property
    def forked_from(self) -> ForkPoint | None:
        """Where the run left its parent, if it is a fork."""
        self._attempt_entries()
        return fork_point(self._log.state)

    def forks(self) -> list["Run"]:
        """The runs in this storage that were forked from this one, oldest first. This opens every run."""
        began = _moment(self._attempt_entries()[0].started)  # An earlier run may have had the same name.
        runs = ((run, fork_point(run._log.state)) for run in list_runs(self._log.store))
        return [run for run, at in runs if at and at.url == self.url and run.attempts[0].started >= began]

    @property
    def hparams(self) -> dict[str, Any]:
        """The hparams of the latest attempt, with secrets masked."""
        self._attempt_entries()
        return dict(copy.deepcopy(self._log.state.about["hparams"]))

    @property
    def metadata(self) -> dict[str, Any]:
        """What `ctx.train.set_metadata()` was last given."""
        self._log.refresh()
        return copy.deepcopy(self._log.state.metadata)

    @property
    def status(self) -> str | None:
        """What `ctx.train.set_status()` was last given."""
        return self._summary().get("status")

    @property
    def progress(self) -> float | None:
        """The last progress reported, from 0 to 1."""
        return self._summary().get("progress")

    @property
    def attempts(self) -> list[Attempt]:
        """The run's attempts, oldest first."""
        entries = self._attempt_entries()
        return [
            Attempt(
                number=entry.number,
                state=heartbeat.attempt_state(self._log, entry),
                started=_moment(entry.started),
                ended=None if entry.ended is None else _moment(entry.ended),
                host=entry.holder["host"],
                resumed_from=entry.base.uuid if entry.base else None,
                reason=entry.end["reason"] if entry.end else None,
                _check_resume=functools.partial(
                    check_resume, self._log.store, self.name, entries, entry.number
                ),
                _read_hangs=functools.partial(read_hangs, self._log.store, self.name, entry.number),
            )
            for entry in entries
        ]

    def metrics(self, group: str = TRAINING, *, all_attempts: bool = False) -> list[dict[str, Any]]:
        """One dict for each step, in order, with `steps_completed` and any `batch_metrics`.

        If the steps start again within an attempt, the new rows follow the earlier ones.
        With `all_attempts`, one for each report ever made, with `attempt` and `abandoned` too.
        """
        entries, commits = self._attempt_entries(), list(self._log.state.checkpoints.values())
        history = read_history(self._log.store, self.name, entries, commits, abandoned=all_attempts)
        reports, attempts, groups = [], [], {TRAINING, VALIDATION}
        for attempt, abandoned, row in history:
            groups.add(row.group)
            if row.group == group:
                report = {**row.metrics, "steps_completed": row.steps_completed}
                if row.batch_metrics is not None:
                    report["batch_metrics"] = row.batch_metrics
                attempts.append(attempt)
                reports.append(
                    {**report, "attempt": attempt, "abandoned": abandoned} if all_attempts else report
                )
        # A group that resembles no other may just not have been reported yet.
        if group not in groups and ((hint := did_you_mean(group, groups)) or self._log.state.completed):
            hint = hint or f"It has {', '.join(map(repr, sorted(groups)))}."
            raise ValueError(f"Run {self.name!r} has no metric group {group!r}. {hint}")
        if all_attempts:
            return reports
        return _merged_by_step(reports, attempts)

    def checkpoints(self, *, set_aside: bool = False) -> list[Checkpoint]:
        """Oldest first, without deleted ones. `set_aside` includes those that a rewind has set aside."""
        self._log.refresh()
        catalog = Catalog(self._log.store, {self.name: self._log})
        commits = self._log.state.checkpoints.values()
        return [Checkpoint(catalog, commit) for commit in commits if set_aside or not commit.set_aside]

    def _attempt_entries(self) -> list[AttemptEntry]:
        self._log.refresh()
        if not self._log.state.attempts:
            raise errors.RunNotFound(f"Run {self.name!r} has been removed from {self._log.store.url}.")
        return list(self._log.state.attempts)

    def _summary(self) -> dict[str, Any]:
        last = self._attempt_entries()[-1]
        return last.end or heartbeat.read_heartbeat(self._log.store, self.name, last.number)

    def __repr__(self) -> str:
        return f"Run({self.name!r})"


def _merged_by_step(reports: list[dict[str, Any]], attempts: list[int]) -> list[dict[str, Any]]:
    """If an attempt's steps begin again, as with a count for each epoch, the new rows follow the old."""
    passes: list[dict[int, dict[str, Any]]] = [{}]
    previous = (0, 0)
    for report, attempt in zip(reports, attempts, strict=True):
        step = report["steps_completed"]
        went_back = previous[0] == attempt and step < previous[1]
        if went_back and (report.keys() & passes[-1].get(step, {}).keys()) - {"steps_completed"}:
            passes.append({})
        passes[-1].setdefault(step, report).update(report)
        previous = attempt, step
    return [by_step[step] for by_step in passes for step in sorted(by_step)]


def _moment(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)


def open_run(name: str, checkpoint_storage: Any = None) -> Run:
    """The run with this name or URL. This writes nothing.

    Raises:
        RunNotFound: The storage has no such run.
        RecordCorrupt: Nothing of the run's record can be read. Lesser damage gives a warning.

    Example:
        ```python
        from determined_lite import open_run

        print(open_run(ctx.info.run_name, "runs").metrics("training"))
        ```
    """
    return Run(*names.find_run(open_store(checkpoint_storage), name, whole=True))


def list_runs(checkpoint_storage: Any = None, experiment: str | None = None) -> list[Run]:
    """Every run, or the trials of one experiment, oldest first. One that cannot be read gets a warning.

    Raises:
        RunNotFound: The storage has no such experiment.

    Example:
        ```python
        from determined_lite import list_runs

        unfinished = [run.name for run in list_runs("runs") if run.state != "completed"]
        ```
    """
    store = open_store(checkpoint_storage)

    def open_log(name: str) -> RunLog | None:
        try:
            return read_log(store, name)
        except (*lookup.UNREADABLE, ValueError) as error:
            logger.warning("Leaving out run %r: %s", name, error)
            return None

    # File browsers leave hidden files here.
    listed = [name for name in store.list_names(layout.RUNS) if not name.startswith(".")]
    runs = [
        Run(log.name, log)
        for log in lookup.for_each(store, open_log, listed)
        if log and log.state.attempts and experiment in (None, log.state.about.get("experiment"))
    ]
    if experiment is not None and not runs:
        management.check_known(store, experiment)
    return sorted(runs, key=lambda run: run._log.state.attempts[0].started)
