"""A run as other processes see it."""

import copy
import dataclasses
import datetime
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.query import annotations, comparing, overview
from determined_lite._internal.query.checkpoints import Checkpoint, script_name
from determined_lite._internal.query.following import Follower
from determined_lite._internal.query.lineage import ForkPoint, Rewind, fork_point, is_fork_of
from determined_lite._internal.query.media import Media, of_run
from determined_lite._internal.record import layout
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.hangs import Hang, read_hangs
from determined_lite._internal.record.log.run_state import AttemptEntry
from determined_lite._internal.record.redone import ResumeCheck, check_resume
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, lookup
from determined_lite._internal.search import management
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.util import secrets
from determined_lite.constants import TRAINING

if TYPE_CHECKING:
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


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
        self._log.refresh()
        return overview.state_of(self._log)

    @property
    def stopped_early(self) -> bool:
        """Whether it is a trial that its search cut before the top rung. Its state is then completed."""
        self._attempt_entries()
        return overview.was_stopped_early(self._log.state)

    @property
    def tags(self) -> list[str]:
        """Its tags, in the order in which they were added."""
        return list(self._about("tags") or ())

    @property
    def note(self) -> str | None:
        """Its note, if it has one."""
        return self._about("note") or None

    @property
    def display_name(self) -> str | None:
        """A name for people to read, if it has one. Commands and calls still take `name`."""
        return self._about("display_name") or None

    def annotate(
        self,
        *,
        add_tags: Iterable[str] | str = (),
        remove_tags: Iterable[str] | str = (),
        note: str | None = None,
        display_name: str | None = None,
    ) -> None:
        """Change the run's tags, note or display name, and nothing else. The run may be live.

        None leaves the note or the display name as it is, and "" removes it.

        Raises:
            ValueError: A tag is empty or has a comma, or a text is too long.

        Example:
            ```python
            from determined_lite import open_run

            open_run(ctx.info.run_name, "runs").annotate(add_tags=["baseline"], note="Before the data fix.")
            ```
        """
        annotations.Change.of(add_tags, remove_tags, note, display_name).apply(self._log)

    def summary(self) -> dict[str, Any]:
        """One flat dict, to be a row of a leaderboard. A list becomes its JSON text.

        Beside the run's name, state, step, times and annotations, it has these keys:

        - `hparams.NAME` for each hparam.
        - `trainer.NAME` for each setting that a `DetCallback` has recorded.
        - `training.NAME` and `validation.NAME` for the latest metrics.
        - `best.NAME` for each validation metric. If its direction is unknown, `min.NAME` and `max.NAME`.

        Example:
            ```python
            from determined_lite import list_runs

            leaderboard = [run.summary() for run in list_runs("runs")]
            ```
        """
        self._log.refresh()
        return comparing.summary(overview.overview(self.name, self._log))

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
        self._attempt_entries()
        return [run for run in list_runs(self._log.store) if is_fork_of(run._log.state, self._log)]

    @property
    def hparams(self) -> dict[str, Any]:
        """The hparams of the latest attempt, with secrets masked."""
        self._attempt_entries()
        return dict(secrets.mask(copy.deepcopy(self._log.state.about["hparams"])))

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
        from determined_lite._internal.query.metrics.rows import read_metrics

        self._attempt_entries()
        return read_metrics(self._log, group, all_attempts=all_attempts)

    def metric_columns(
        self, group: str = TRAINING, names: Iterable[str] | str | None = None, *, all_attempts: bool = False
    ) -> dict[str, "NDArray[Any]"]:
        """The rows of `metrics()` as NumPy arrays, which take far less time and memory.

        The columns are `steps_completed`, `time`, and one of 64-bit floats for each metric. `time` is that of
        the step's last report, in seconds since 1970. A value that is missing or is no number becomes NaN,
        and True and False become 1 and 0. A metric with the name of another column becomes `metrics.NAME`.

        Args:
            group: The group of metrics.
            names: Only these metrics, and only the rows that have one of them. The default is all.
            all_attempts: One row for each report ever made, with the columns `attempt` and `abandoned` too.

        Raises:
            ValueError: The group or a name is misspelt.

        Example:
            ```python
            from determined_lite import open_run

            columns = open_run(ctx.info.run_name, "runs").metric_columns("training", ["loss"])
            print(columns["steps_completed"][-5:], columns["loss"][-5:])
            ```
        """
        from determined_lite._internal.query.metrics.columns import read_columns

        self._attempt_entries()
        return read_columns(self._log, group, names, all_attempts=all_attempts)

    def media(self, name: str | None = None) -> list[Media]:
        """What `report_media()` was given, or only what has this name, in the order of steps and names.

        Raises:
            ValueError: `name` is misspelt.
        """
        self._attempt_entries()
        return of_run(self._log, name)

    def checkpoints(self, *, set_aside: bool = False) -> list[Checkpoint]:
        """Oldest first, without deleted ones. `set_aside` includes those that a rewind has set aside."""
        self._log.refresh()
        commits = self._log.state.checkpoints.values()
        return [Checkpoint(self._log, commit) for commit in commits if set_aside or not commit.set_aside]

    def checkpoint(self, which: int | str = "latest") -> Checkpoint:
        """One checkpoint, named by what follows the @ in its name: a step, "latest", "best" or "best:METRIC".

        Raises:
            CheckpointNotFound: The run has no such checkpoint.
        """
        self._attempt_entries()
        return Checkpoint(self._log, names.in_run(self.name, self._log.state, str(which), None))

    def follow_checkpoints(
        self, name: str | None = None, restart_timeout: float = 60
    ) -> Iterator[Checkpoint]:
        """Yield the run's checkpoints in the order of their commits, and wait for more until the run ends.

        Retention leaves each one until the loop asks for the next. That needs the right to write.

        Args:
            name: The evaluator's name. Checkpoints that it has scored before are skipped. The default is
                the script's file name.
            restart_timeout: How many seconds to wait for the next attempt after the run has failed, or was
                preempted or lost. `math.inf` waits until the run is completed or cancelled.

        Raises:
            RunNotFound: The run has been removed.
        """
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a string that is not empty, not {name!r}")
        if not restart_timeout >= 0:
            raise ValueError(f"restart_timeout must be 0 or more seconds, not {restart_timeout!r}")
        self._attempt_entries()
        return Follower(self._log, name or script_name(), restart_timeout).checkpoints()

    def _about(self, field: str) -> Any:
        self._attempt_entries()
        return self._log.state.about.get(field)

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


def _moment(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)


def open_run(name: str, checkpoint_storage: Any = None, *, wait: float = 0) -> Run:
    """The run with this name or URL. This writes nothing.

    `wait` is how many seconds to wait for a run that has not begun yet.

    Raises:
        RunNotFound: The storage has no such run.
        RecordCorrupt: Nothing of the run's record can be read. Lesser damage gives a warning.

    Example:
        ```python
        from determined_lite import open_run

        print(open_run(ctx.info.run_name, "runs").metrics("training"))
        ```
    """
    store, deadline = open_store(checkpoint_storage), time.monotonic() + wait
    while True:
        try:
            return Run(*names.find_run(store, name, whole=True))
        except errors.RunNotFound:
            if not time.monotonic() < deadline:
                raise
        time.sleep(_POLL_SECONDS)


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
    if experiment is not None:
        store, experiment = names.split_url(store, experiment)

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
