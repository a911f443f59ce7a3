"""The base class of a trial's callbacks."""

from collections.abc import Iterable
from typing import Any


class PyTorchCallback:
    """Override the methods that you need, and return an instance from the trial's `build_callbacks()`.

    Every rank calls each method, unless it says otherwise. They are listed in the order of their calls.
    """

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """`fit()` has begun, and will load this checkpoint, if any."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """Read or edit the checkpoint that training continues from."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict()` returned."""

    def on_training_start(self) -> None:
        """Any checkpoint is loaded, and training is about to start or continue."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """An epoch's first batch is about to be trained."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        """An epoch's last batch has been trained."""

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        """These training metrics have just been reported."""

    def on_validation_start(self) -> None:
        """A validation begins."""

    def on_validation_epoch_start(self) -> None:
        """The calls of `evaluate_batch()` begin."""

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        """`outputs` has what `evaluate_batch()` returned on this rank, for each batch."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """These validation metrics are about to be reported."""

    def state_dict(self) -> dict[str, Any]:
        """What this callback needs after a restart. It may hold any value that `checkpoint.save()` takes."""
        return {}

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """On the chief: read or edit the checkpoint that is about to be saved."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """The older name of `on_checkpoint_write_end()`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """On the chief: files that you write into this folder become part of the checkpoint."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """The checkpoint is committed. If you override this, the loop waits for each commit."""

    def on_trial_shutdown(self) -> None:
        """`fit()` ends, perhaps with an error."""


def overrides(instance: object, base: type, method: str) -> bool:
    found = getattr(instance, method)
    return callable(found) and getattr(found, "__func__", None) is not getattr(base, method)


def any_overrides(callbacks: Iterable[PyTorchCallback], *methods: str) -> bool:
    return any(overrides(callback, PyTorchCallback, method) for callback in callbacks for method in methods)
