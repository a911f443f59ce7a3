"""What the sub-contexts need from a backend, so that each is written once."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from determined_lite._internal.checkpoint.registry import CheckpointRegistry, CommitListener
from determined_lite._internal.checkpoint.retention import Keep
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.hparams import Changes
from determined_lite._internal.stopping.interruptions import Ending
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo


class Options(NamedTuple):
    """The arguments of `core.init()` that a backend acts on, checked."""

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


class Reports(Protocol):
    """Where reports go."""

    def report(self, row: MetricRow) -> None:
        """Never waits."""

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        """The profiler's figures for this machine, from its own thread. Never waits."""

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        """This run's metrics are about that checkpoint, and maybe a registered model's id and version."""

    def set_progress(self, progress: float) -> None: ...

    def set_status(self, status: str) -> None: ...

    def set_metadata(self, metadata: dict[str, Any]) -> None: ...

    def get_metadata(self) -> dict[str, Any]: ...

    def report_early_exit(self, reason: str) -> None: ...

    def best_validation(self) -> float | None: ...

    def alert(self, title: str | None, description: str | None, level: str) -> None: ...


class SearcherBackend(Protocol):
    """Where search decisions come from. Only the chief asks for and reports on operations."""

    def unit(self) -> str | None:
        """One of "epochs", "records" and "batches", if a length is configured."""

    def operations(self) -> Iterator[int]:
        """The cumulative length of each operation, asked for once the one before is complete."""

    def report_operation_progress(self, done: float, length: int) -> None: ...

    def complete_operation(self, length: int, metric: float) -> None: ...


# Given the ending, and the error that kept it from being recorded, if there was one.
EndListener = Callable[[Ending, BaseException | None], None]


class Backend(abc.ABC):
    """One rank's connection to whoever keeps the run: the record in storage, or a Determined master."""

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
        """On the chief: call `listener(uuid, metadata)` after each commit, from the thread that commits."""
        self.registry.commit_listeners.append(listener)

    def on_acknowledge(self, listener: Callable[[], None]) -> None:
        self._acknowledge_listeners.append(listener)

    def on_end(self, listener: EndListener) -> None:
        self._end_listeners.append(listener)

    def acknowledge_stop(self) -> None:
        """The script leaves because it was asked to."""
        for listener in self._acknowledge_listeners:
            listener()

    def end(self, ending: Ending) -> None:
        """Record the outcome and end the backend's threads. Each listener runs, whatever fails before it."""
        with contextlib.ExitStack() as stack:
            for listener in reversed(self._end_listeners):
                stack.push(functools.partial(_tell, listener, ending))
            self._close(ending)

    def open_log(self) -> RunLog:
        """Under a master, the run's log holds only what hooks must remember between attempts."""
        return RunLog(self.store, self.info.run_name)

    def note_save_wait(self, seconds: float) -> None:  # noqa: B027
        """The training loop has waited this long for a save."""

    def note_hparams_read(self) -> None:  # noqa: B027
        """A search warns if the script never reads its hparams."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Wait until every report is stored."""

    @abc.abstractmethod
    def _close(self, ending: Ending) -> None: ...


def _tell(
    listener: EndListener, ending: Ending, _kind: object, error: BaseException | None, _: object
) -> None:
    listener(ending, error)
