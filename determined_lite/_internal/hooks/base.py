"""The base class of hooks, and the events that they receive."""

from typing import Any, NamedTuple

from determined_lite._internal.hooks.run import HookedRun
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import RunLog


class Position(NamedTuple):
    """How far training had come. What was never reported is None.

    Attributes:
        time: When, in seconds since 1970.
        steps_completed: The latest step.
        progress: The share of the work that was done, from 0 to 1.
        epoch: The number of completed epochs.
        tokens: The number of tokens trained on.
    """

    time: float
    steps_completed: int | None = None
    progress: float | None = None
    epoch: float | None = None
    tokens: int | None = None


class Start(NamedTuple):
    """The start of an attempt.

    Attributes:
        at: The position from which it continues.
        checkpoint: The id of the checkpoint from which it continues, if any.
    """

    at: Position
    checkpoint: str | None

    @property
    def resumed(self) -> bool:
        """Whether the attempt continues from a checkpoint."""
        return self.checkpoint is not None


class Metrics(NamedTuple):
    """One report, as plain Python values.

    Attributes:
        at: How far training had come.
        group: The group, such as "training".
        steps_completed: The report's step.
        metrics: The values by name.
    """

    at: Position
    group: str
    steps_completed: int
    metrics: dict[str, Any]


class Checkpoint(NamedTuple):
    """A checkpoint that has been committed.

    Attributes:
        at: How far training had come.
        uuid: The checkpoint's id.
        steps_completed: The step that it was stored with, if any.
        metadata: Its metadata.
    """

    at: Position
    uuid: str
    steps_completed: int | None
    metadata: dict[str, Any]


class Alert(NamedTuple):
    """The arguments of `ctx.alert()`.

    Attributes:
        at: How far training had come.
        title: The alert's title.
        description: Its text.
        level: Its level, such as "info" or "error".
    """

    at: Position
    title: str | None
    description: str | None
    level: str


class End(NamedTuple):
    """The end of an attempt. Secrets are masked in `reason` and `traceback`, but not in `error`.

    Attributes:
        at: How far training had come.
        outcome: "completed", "preempted", "cancelled" or "failed".
        reason: Why it stopped, or its error's message.
        error: The exception that ended it, if any.
        traceback: That exception's traceback.
    """

    at: Position
    outcome: str
    reason: str | None = None  # for a failure, the exception's type and message
    error: BaseException | None = None
    traceback: str | None = None


class Hook:
    """Subclass this, and override what you need.

    Hooks run on the chief only. The `on_` methods are called in order, on a thread of the hook's own,
    and an exception from them is logged and goes no further.

    Attributes:
        run: The run's name, hparams and links. Set before `attach()`.
        exit_timeout: How many seconds the end of the run waits for this hook.
    """

    run: HookedRun
    exit_timeout: float = 5.0

    def check(self) -> None:
        """Raise if the configuration is wrong. `core.init()` calls this before it touches any run."""

    def attach(self) -> None:
        """Prepare for a new attempt, inside `core.init()`, which waits for this and passes on its errors."""

    def on_start(self, start: Start) -> None:
        """The attempt has begun, anew or from a checkpoint."""

    def on_metrics(self, report: Metrics) -> None:
        """Metrics were reported."""

    def on_progress(self, at: Position) -> None:
        """Progress was reported."""

    def on_epoch(self, at: Position) -> None:
        """The reported `epoch` has reached another whole number."""

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        """A checkpoint was committed."""

    def on_alert(self, alert: Alert) -> None:
        """The chief called `ctx.alert()`, or the supervisor found that the job hangs."""

    def on_tick(self) -> None:
        """Called about four times a second: the place to send what the other methods have gathered."""

    def on_end(self, end: End) -> None:
        """The attempt is over. No call follows."""

    def _on_media(self, row: MetricRow) -> None:
        """Media were reported. The row maps their names to items."""

    def _check_run(self, name: str, log: RunLog) -> None:
        """Raise if this hook cannot go with the run, before an attempt of it is recorded."""

    def _alert_at_once(self, alert: Alert) -> None:
        """Deliver a supervisor's alert, with no `attach()` before it and no other call after it."""

    def _for_supervisor(self) -> tuple[str, dict[str, Any]] | None:
        """A built-in hook's name and arguments, with which a supervisor can report this process's death."""
        return None
