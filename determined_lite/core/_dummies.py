"""Determined's `Dummy*` constructors: the ordinary sub-contexts, wired to no run."""

import logging
import os
import pathlib
import tempfile
from typing import Any

from determined_lite._internal.backends.base import Backend
from determined_lite._internal.backends.single_trial import SingleTrial
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.checkpoint.registry import CheckpointRegistry
from determined_lite._internal.checkpoint.resume_point import ResumePoints
from determined_lite._internal.ranks.group import Solo
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.stopping.interruptions import Ending, Interruptions
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.cluster_info import ClusterInfo
from determined_lite.core._checkpoint import CheckpointContext
from determined_lite.core._distributed import DistributedContext
from determined_lite.core._experimental import ExperimentalCoreContext
from determined_lite.core._preempt import PreemptContext, PreemptMode
from determined_lite.core._profiler import ProfilerContext
from determined_lite.core._searcher import SearcherContext, SearcherOperation
from determined_lite.core._train import TrainContext

logger = logging.getLogger(__name__)


class _LoggedReports:
    def __init__(self) -> None:
        self._metadata: dict[str, Any] = {}

    def report(self, row: MetricRow) -> None:
        logger.info("%s metrics at step %d: %s", row.group, row.steps_completed, row.metrics)

    def report_media(self, row: MetricRow) -> None:
        logger.info("Media at step %d: %s", row.steps_completed, row.metrics)

    def report_system(self, group: str, metrics: dict[str, Any]) -> None:
        logger.info("%s: %s", group, metrics)

    def set_progress(self, progress: float) -> None:
        logger.info("Progress: %s", progress)

    def set_status(self, status: str) -> None:
        logger.info("Status: %s", status)

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata

    def get_metadata(self) -> dict[str, Any]:
        return self._metadata

    def report_early_exit(self, reason: str) -> None:
        logger.info("Early exit: %s", reason)

    def best_validation(self) -> float | None:
        return None

    def alert(self, title: str | None, description: str | None, level: str) -> None:
        logger.info("Alert: %s: %s", title, description)

    def note_source(self, uuid: str, model_version: tuple[int, int] | None) -> None:
        logger.info("Using checkpoint %s", uuid)


def _nothing(*_: object) -> None:
    """Do nothing, because there is no run."""


class _NoRun(Backend):
    def __init__(self, storage: Any = None) -> None:
        super().__init__(open_store(storage or tempfile.gettempdir()), {})
        self.info = ClusterInfo(
            cluster_id="",
            task_id="",
            allocation_id="",
            run_name="",
            attempt=1,
            _find_latest_checkpoint=_nothing,
        )
        self.registry = CheckpointRegistry(ResumePoints(CheckpointReader(Catalog(self.store))))
        self.reports = _LoggedReports()
        self.searcher = SingleTrial(None, self.reports)
        self.events = EventSession(self.store, "tensorboard", attempt=1, rank=0, automatic=False)

    def flush(self) -> None:
        """Do nothing, because reports are logged at once."""

    def _close(self, ending: Ending) -> None:
        """Do nothing, because there is no outcome to record."""


class DummyCheckpointContext(CheckpointContext):
    """Stores and restores verified checkpoints that belong to no run. After `save()`, call `wait()`."""

    def __init__(self, dist: DistributedContext, storage_manager: Any) -> None:
        super().__init__(
            _NoRun(open_store(storage_manager)), dist._groups, Interruptions(), _nothing, _nothing
        )


class DummyTrainContext(TrainContext):
    """Checks reports and logs them."""

    def __init__(self, tensorboard_path: str | os.PathLike[str] | None = None) -> None:
        backend = _NoRun()
        super().__init__(backend.reports, backend.events, 0, _nothing)
        self._tensorboard_path = tensorboard_path

    def get_tensorboard_path(self) -> pathlib.Path:
        """The folder that was given, else a temporary one."""
        return pathlib.Path(self._tensorboard_path or super().get_tensorboard_path())


class DummyPreemptContext(PreemptContext):
    """Hears signals and deadlines once it is started."""

    def __init__(
        self, dist: DistributedContext, preempt_mode: PreemptMode = PreemptMode.WorkersAskChief
    ) -> None:
        super().__init__(dist._groups, PreemptMode(preempt_mode), Interruptions(), _nothing)


class DummySearcherContext(SearcherContext):
    """Yields one operation of `length` epochs."""

    def __init__(self, dist: DistributedContext, length: int = 1) -> None:
        super().__init__(SingleTrial(("epochs", length), _LoggedReports()), dist._groups.world, lambda: False)


class DummySearcherOperation(SearcherOperation):
    """An operation whose reports are logged."""

    def __init__(self, length: int, is_chief: bool) -> None:
        super().__init__(SingleTrial(("epochs", length), _LoggedReports()), length, 0 if is_chief else 1)


class DummyProfilerContext(ProfilerContext):
    """Checks its arguments and samples nothing, as on a rank that is not its machine's first."""

    def __init__(self) -> None:
        super().__init__(_NoRun(), 1, _nothing)


class DummyExperimentalCoreContext(ExperimentalCoreContext):
    """Logs the checkpoints that it is given."""

    def __init__(self) -> None:
        super().__init__(_LoggedReports())


class SearcherContextMissing(SearcherContext):
    """The searcher of a run with no configured length: one operation of one epoch, with a warning."""

    def __init__(self) -> None:
        super().__init__(SingleTrial(None, _LoggedReports()), Solo(), lambda: False)
