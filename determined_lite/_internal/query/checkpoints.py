"""A checkpoint as other processes see it, with its scores and its pins."""

import functools
import logging
import os
import pathlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query import annotations, models
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage import transfer
from determined_lite._internal.tensorboard.evaluations import draw
from determined_lite._internal.util import secrets, values

logger = logging.getLogger(__name__)


def script_name() -> str:
    """The default name of an evaluator, which stays the same when it is restarted."""
    main = sys.modules.get("__main__")
    path = pathlib.PurePath(getattr(main, "__file__", None) or "interactive")
    return path.parent.name if path.name == "__main__.py" else path.name


class Checkpoint:
    """A committed checkpoint. Its attributes are as they were when it was listed, or last changed here.

    Attributes:
        uuid: Its id.
        steps_completed: The step that it was stored with, if any.
        size: Its size in bytes.
        metrics: Its scores: the numbers among the validation metrics of its step, and those from evaluators.
        pinned: Whether it is protected from retention.
        pins: The reasons for which it is pinned.
        model_versions: The versions that it is registered as, such as `"lm:3"`. Each is also a pin.
        set_aside: Whether a rewind has left it out of the run's history.
        url: A name for it that includes its storage.
        healthy: False if its weights, or the losses reported before it, had diverged.
    """

    def __init__(self, log: RunLog, commit: Commit, evaluator: str | None = None) -> None:
        self._log = log
        self._catalog = Catalog(log.store, {log.name: log})
        self._evaluator = evaluator or script_name()
        self.uuid = commit.uuid
        self.steps_completed = commit.steps_completed
        self.url = names.url(log.store, commit.uuid)
        self.healthy = not commit.unhealthy
        self._update(commit)

    def _update(self, commit: Commit | None) -> None:
        if commit is not None:
            self.size = commit.size
            self.metrics = dict(commit.validation)
            self.pins = list(commit.pins)
            self.pinned = bool(commit.pins)
            self.model_versions = commit.model_versions
            self.set_aside = commit.set_aside

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The metadata that it was stored with."""
        return self._catalog.manifest(self.uuid).metadata

    def download(
        self, dir: str | os.PathLike[str], selector: str | Iterable[str] | Callable[[str], bool] | None = None
    ) -> pathlib.Path:
        """Copy its files into `dir`, verified, and return that folder.

        Args:
            dir: The folder, which is made if it is missing.
            selector: Which files to copy: patterns such as `"*.json"`, or a function that is given each
                path. The default is all of them.

        Raises:
            ValueError: A pattern matches no file.
            CheckpointNotFound: It has been deleted, perhaps during this call.
        """
        folder, files = pathlib.Path(dir), self._catalog.manifest(self.uuid).files
        try:
            transfer.download(self._catalog.store, self.uuid, transfer.select(files, selector), folder)
        except (errors.CheckpointCorrupt, errors.ObjectNotFound):
            self._catalog.manifest(self.uuid)  # Files that were deleted on purpose are not damage.
            raise
        return folder

    def report_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Store scores for this checkpoint. Any process may, whether or not the run is live.

        They become validation metrics of its step, and count for `Keep` and `RUN@best`. A name that is
        reported again gets the new value.

        Args:
            metrics: Numbers by name. They may be tensors, and may lie in nested dicts.

        Raises:
            TypeError: A value is not a number.
            CheckpointNotFound: It has been deleted.
            StorageError: The storage cannot be written.

        Example:
            ```python
            from determined_lite import open_run

            open_run(ctx.info.run_name, "runs").checkpoint("latest").report_metrics({"bleu": 31.2})
            ```
        """
        numbers = values.flattened(values.plain_dict(metrics, "metrics"))
        if not numbers:
            raise ValueError("metrics is empty. Give at least one score, as in {'accuracy': 0.9}.")
        for name, value in numbers.items():
            if not values.is_number(value):
                raise TypeError(
                    f"The score {name!r} is {value!r:.60}, not a number. Reduce it, or leave it out."
                )
            if isinstance(value, int) and abs(value) > sys.float_info.max:  # The trainer could not rank it.
                raise ValueError(f"The score {name!r} is too large for a float. Report its logarithm.")
        secrets.remember_process()
        numbers = secrets.mask_report(numbers)
        annotations.writable(self._log).score_from_outside(self.uuid, self._evaluator, numbers)
        self._update(self._log.state.checkpoints.get(self.uuid))
        try:
            draw(self._log)
        except errors.StorageError as error:
            logger.warning("The scores are stored, but reach TensorBoard only with the next: %s", error)

    def pin(self, reason: str | None = None) -> None:
        """Protect it from retention and `det-lite gc`.

        Raises:
            CheckpointNotFound: It has been deleted.
        """
        annotations.pin(self._log, self.uuid, reason)
        self._update(self._log.state.checkpoints.get(self.uuid))

    def unpin(self) -> None:
        """Remove the pins that `pin()` and `det-lite checkpoints pin` made. All others stay."""
        annotations.unpin(self._log, self.uuid)
        self._update(self._log.state.checkpoints.get(self.uuid))

    def register(self, model: str, notes: str = "") -> str:
        """Make it the next version of a model, and return that version's name, such as `"lm:3"`.

        The model is created if it is new. Nothing deletes the checkpoint until the version is removed.

        Raises:
            CheckpointNotFound: It has been deleted.

        Example:
            ```python
            from determined_lite import open_run

            version = open_run(ctx.info.run_name, "runs").checkpoint("latest").register("translator")
            ```
        """
        number = models.register(self._log.store, model, self.uuid, notes)
        self._log.refresh()
        self._update(self._log.state.checkpoints.get(self.uuid))
        return f"{model}:{number}"

    def __repr__(self) -> str:
        return f"Checkpoint(uuid={self.uuid!r}, steps_completed={self.steps_completed})"
