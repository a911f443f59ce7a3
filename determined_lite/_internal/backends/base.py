"""The interface that the sub-contexts use. The standalone and master backends both implement it."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from determined_lite._internal.checkpoint.registry import CheckpointRegistry, CommitListener
from determined_lite._internal.checkpoint.retention import Keep
from determined_lite._internal.health.guard import Guard
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.hparams import Changes
from determined_lite._internal.stopping.interruptions import Ending
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo


class Options(NamedTuple):
    """The arguments of `core.init()` that a backend uses, after validation."""

    storage: Any
    run: str | None
    hparams: dict[str, Any]
    allow_changed_hparams: bool
    resume: str
    warm_start: str | None
    keep: Keep | None
    max_length: tuple[str | None, int] | None  # unit and length
    automatic_tensorboard: bool
    hooks: tuple[Any, ...]
    run_argument: str | None = None  # the script's own `run=`, whatever a launcher or DET_LITE_RUN says
    fork: str | None = None
    guard: Guard | None = None


class Reports(Protocol):
    """Receives the script's metrics, progress, status and alerts."""

    def report(self, row: MetricRow) -> None:
        """Queue a row of metrics without waiting for storage."""

    def report_media(self, row: MetricRow) -> None:
        """Queue a row of media items without waiting for their encoding or for storage."""

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        """Queue the profiler's metrics for this machine. The profiler's thread calls this."""

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        """Link this run to the checkpoint that it evaluates, and to a registered model if there is one."""

    def set_progress(self, progress: float) -> None: ...

    def set_status(self, status: str) -> None: ...

    def set_metadata(self, metadata: dict[str, Any]) -> None: ...

    def get_metadata(self) -> dict[str, Any]: ...

    def report_early_exit(self, reason: str) -> None: ...

    def best_validation(self) -> float | None: ...

    def alert(self, title: str | None, description: str | None, level: str) -> None: ...


class SearcherBackend(Protocol):
    """Tells a trial how long to train. Only the chief asks for operations and reports on them."""

    def unit(self) -> str | None:
        """One of "epochs", "records" and "batches", if a length is configured."""

    def operations(self) -> Iterator[int]:
        """Yield each operation's cumulative length. The caller completes one before it takes the next."""

    def report_operation_progress(self, done: float, length: int) -> None: ...

    def complete_operation(self, length: int, metric: float) -> None: ...


# A listener receives the ending, and any error that prevented the backend from recording it.
EndListener = Callable[[Ending, BaseException | None], None]


class Backend(abc.ABC):
    """Connects one rank to the run's record in storage, or to a Determined master."""

    info: ClusterInfo
    registry: CheckpointRegistry
    reports: Reports
    searcher: SearcherBackend
    events: EventSession

    def __init__(self, store: ObjectStore, hparams: dict[str, Any]) -> None:
        self.store = store
        self.hparams = hparams
        self.changed_hparams: Changes = {}  # since the run's last attempt
        self._acknowledge_listeners: list[Callable[[], None]] = []
        self._end_listeners: list[EndListener] = []

    def on_commit(self, listener: CommitListener) -> None:
        """Call `listener(uuid, metadata)` after each commit, on the chief's committing thread."""
        self.registry.commit_listeners.append(listener)

    def on_acknowledge(self, listener: Callable[[], None]) -> None:
        self._acknowledge_listeners.append(listener)

    def on_end(self, listener: EndListener) -> None:
        self._end_listeners.append(listener)

    def acknowledge_stop(self) -> None:
        """Record that the script is exiting because it was asked to stop."""
        for listener in self._acknowledge_listeners:
            listener()

    def end(self, ending: Ending) -> None:
        """Record the outcome and stop the backend's threads. Every listener runs, even after an error."""
        with contextlib.ExitStack() as stack:
            for listener in reversed(self._end_listeners):
                stack.push(functools.partial(_call_end_listener, listener, ending))
            self._close(ending)

    def open_log(self) -> RunLog:
        """Open the run's log. Under a master it holds only what hooks need between attempts."""
        return RunLog(self.store, self.info.run_name)

    def note_save_wait(self, seconds: float) -> None:  # noqa: B027
        """Record that the training loop waited this long for a save."""

    def note_hparams_read(self) -> None:  # noqa: B027
        """Record that the script read its hparams. A search and `det-lite continue` rely on that."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Wait until every report is stored."""

    @abc.abstractmethod
    def _close(self, ending: Ending) -> None: ...


def _call_end_listener(
    listener: EndListener, ending: Ending, _kind: object, error: BaseException | None, _: object
) -> None:
    listener(ending, error)
