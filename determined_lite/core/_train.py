"""`ctx.train`: metrics, progress and status."""

import enum
import math
import pathlib
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from determined_lite._internal.backends.base import Reports
from determined_lite._internal.backends.media_reports import MediaReports
from determined_lite._internal.backends.rank_reports import Collector, Offers
from determined_lite._internal.health.monitor import Monitor
from determined_lite._internal.hooks.dispatch import Dispatch
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record.history import MEDIA, MetricRow
from determined_lite._internal.stopping.progress import note_progress
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite._internal.util.secrets import mask_report, mask_text
from determined_lite._internal.util.values import is_number, plain, plain_dict, step_count
from determined_lite.constants import TRAINING, VALIDATION


class EarlyExitReason(enum.Enum):
    """Why a script ends before its training is done.

    Attributes:
        INVALID_HP: It rejects its hyperparameters.
        USER_REQUESTED_STOP: It has decided to stop.
    """

    INVALID_HP = "EXITED_REASON_INVALID_HP"
    USER_REQUESTED_STOP = "EXITED_REASON_USER_REQUESTED_STOP"


class TrainContext:
    """Reports how training goes. No call here is a collective.

    With several ranks, each metric is kept from the lowest rank that reports it.

    A metric may be a Python or NumPy number, a tensor, a string, or a list or dict of those. It is
    copied during the call, and stored in the background. The values in a dict become metrics of their own,
    with names such as "accuracy.top1". An image among the metrics is passed on to `report_media()`.
    """

    def __init__(
        self,
        reports: Reports,
        events: EventSession,
        rank: int,
        check: Callable[[], None],
        hooks: Dispatch | None = None,
        groups: ProcessGroups | None = None,
        has_master: bool = False,
        monitor: Monitor | None = None,
    ) -> None:
        self._reports = reports
        self._events = events
        self._is_chief = rank == 0
        self._check = check
        self._hooks = hooks
        self._has_master = has_master
        self._monitor = monitor or Monitor()
        self._offers = Offers(groups) if groups and rank else None
        self._media = MediaReports(reports, events, hooks, self._offers)
        self._collector: Collector | None = None
        if groups and groups.world.size > 1 and self._is_chief:
            self._collector = Collector(groups, self._store, reports.best_validation, reports.get_metadata)

    def report_training_metrics(
        self,
        steps_completed: int,
        metrics: Mapping[str, Any],
        batch_metrics: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        """Report to the group "training". `batch_metrics` has a dict for each batch up to the step.

        Raises:
            TypeError: A value cannot be stored.
            ValueError: The step is negative, an array is too large, or a dict has the form `{"$float": ...}`.

        Example:
            ```python
            ctx.train.report_training_metrics(step, {"loss": loss})
            ```
        """
        batches = None
        if batch_metrics is not None:
            given = list(batch_metrics)
            batches = [
                mask_report(self._values(TRAINING, max(step, 0), batch, "each of batch_metrics"))
                for step, batch in enumerate(given, step_count(steps_completed) - len(given) + 1)
            ]
        self._report(TRAINING, steps_completed, self._values(TRAINING, steps_completed, metrics), batches)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Report to the group "validation", which scores the checkpoint of that step. Bytes are left out.

        It raises the same errors as `report_training_metrics()`.

        Example:
            ```python
            ctx.train.report_validation_metrics(step, {"loss": validate()})
            ```
        """
        if isinstance(metrics, Mapping):
            metrics = {
                name: value for name, value in metrics.items() if not isinstance(value, bytes | bytearray)
            }
        values = self._values(VALIDATION, steps_completed, metrics)
        if missing := [name for name, value in values.items() if value is None]:
            raise RuntimeError(
                f"The validation metric {missing[0]!r} is None. Give it a value, or leave it out."
            )
        self._report(VALIDATION, steps_completed, values, None)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Report to any group. Its name may not be empty or contain a dot."""
        if not isinstance(group, str) or not group or "." in group:
            raise ValueError(f"A metric group needs a name without dots, such as 'inference', not {group!r}")
        if group == VALIDATION:
            self.report_validation_metrics(steps_completed, metrics)
        else:
            self._report(str(group), steps_completed, self._values(group, steps_completed, metrics), None)

    def report_media(self, steps_completed: int, media: Mapping[str, Any]) -> None:
        """Report images, figures, text, tables and histograms, by name. They roll back as metrics do.

        Each value is copied during the call, and encoded and stored in the background. Its type says
        what it is:

        - An image is a Pillow image, a Matplotlib figure, or an array of two or three dimensions.
          A batch or a list of images becomes a grid.
        - A text is a string.
        - A table is a list of dicts, a list of strings, or a pandas `DataFrame`.
        - An array of one dimension, or a list of numbers, becomes a histogram.

        Raises:
            TypeError: A value is none of those.
            ValueError: The step is negative, or an array has a shape that no image has.

        Example:
            ```python
            ctx.train.report_media(step, {"sample": image, "weights": model.weight.flatten()})
            ```
        """
        row = self._media.capture(step_count(steps_completed), media)
        self._check()
        note_progress()
        if self._collector:
            self._collector.note_own(row)
        if row.metrics:
            self._media.report(row)

    def _values(self, group: str, step: int, metrics: Any, where: str = "metrics") -> dict[str, Any]:
        rest, images = self._media.take_images(group, metrics)
        values = plain_dict(rest, where)
        if images:
            self.report_media(step, images)
        return values

    def _report(
        self, group: str, step: int, metrics: dict[str, Any], batches: list[dict[str, Any]] | None
    ) -> None:
        row = MetricRow(group, step_count(step), time.time(), mask_report(metrics), batches)
        if not self._has_master:  # A master gets what Determined's own client would send.
            row = row.flat()
        self._check()
        note_progress()
        if self._collector:
            self._collector.note_own(row)
        # A master takes the other groups from every rank.
        if self._offers and (group in (TRAINING, VALIDATION) or not self._has_master):
            self._offers.offer(row)
        self._store(row)
        self._monitor.note_own(row)

    def _store(self, row: MetricRow) -> None:
        if row.group == MEDIA:
            self._media.accept(row)
            return
        self._monitor.note_stored(row)
        if self._is_chief:
            self._events.report(row)
        self._reports.report(row)
        if self._hooks is not None:
            self._hooks.metrics(row)

    def report_progress(
        self, progress: float, *, epoch: float | None = None, tokens: int | None = None
    ) -> None:
        """Report the share of the work that is done, from 0 to 1.

        Args:
            progress: That share.
            epoch: For hooks: how many epochs are complete, in all attempts. It may have a fraction.
            tokens: For hooks: how many tokens have been trained on, in all attempts.

        Raises:
            ValueError: `progress` is not between 0 and 1.

        Example:
            ```python
            ctx.train.report_progress(step / total, epoch=step / steps_per_epoch)
            ```
        """
        value = plain(progress, "progress")
        if not is_number(value) or not 0 <= value <= 1:
            raise ValueError(f"progress must be a number from 0 to 1, not {progress!r}")
        epochs = plain(epoch, "epoch")
        if epochs is not None and not (is_number(epochs) and 0 <= epochs < math.inf):
            raise ValueError(f"epoch must be a number, 0 or more, not {epoch!r}")
        tokens = None if tokens is None else step_count(tokens, "tokens")
        self._check()
        note_progress()
        self._reports.set_progress(float(value))
        if self._hooks is not None:
            self._hooks.progress(float(value), epochs, tokens)

    def set_status(self, status: str) -> None:
        """Say in free text what the run is doing."""
        if not isinstance(status, str):
            raise TypeError(f"status must be a string, not {type(status).__name__}")
        self._check()
        self._reports.set_status(mask_text(status))

    def set_metadata(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Replace the run's metadata, which lasts across attempts, and return it.

        This waits for storage, but for no more than a second for a bucket.
        """
        self._check()
        stored: dict[str, Any] = mask_report(plain_dict(metadata, "metadata"))
        self._reports.set_metadata(stored)
        return plain_dict(stored, "metadata")

    def get_metadata(self) -> dict[str, Any]:
        """The run's metadata."""
        if self._offers and not self._has_master:
            return self._offers.metadata(self._reports.get_metadata)
        return self._reports.get_metadata()

    def report_early_exit(self, reason: EarlyExitReason) -> None:
        """Record why the script is about to end before its training is done."""
        self._reports.report_early_exit(EarlyExitReason(reason).name)

    def get_experiment_best_validation(self) -> float | None:
        """The best value so far of the metric that ranks the run, or None if there is none yet.

        That metric is the searcher's or `Keep.metric`; failing those, the only validation metric
        with "loss" in its name, else what `report_completed()` was given. Ranks that have
        made a collective call since the last report get the same answer.
        """
        if self._collector:
            return self._collector.best_validation()
        if self._offers and not self._has_master:
            return self._offers.best_validation(self._reports.best_validation)
        return self._reports.best_validation()

    def get_tensorboard_path(self) -> pathlib.Path:
        """A local folder for your own TensorBoard writers. Its files are synced to storage."""
        return self._events.path

    def upload_tensorboard_files(
        self,
        selector: Callable[[pathlib.Path], bool] | None = None,
        mangler: Callable[[pathlib.Path, int], pathlib.Path] | None = None,
    ) -> None:
        """In `TensorboardMode.MANUAL`, store the changed files of `get_tensorboard_path()` now.

        Args:
            selector: Given each file's path, says whether to store it.
            mangler: Given its relative path and this rank, says where to store it.
        """
        self._events.upload(selector, mangler)
