"""`ctx.experimental`: linking an inference run to the checkpoint that it uses."""

from typing import Any

from determined_lite._internal.backends.base import Reports


class ExperimentalCoreContext:
    """Records which checkpoint a trial's metrics are about, for the client's `Checkpoint.get_metrics()`."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports

    def report_task_using_checkpoint(self, checkpoint: Any) -> None:
        """Link this run to a checkpoint: its id, or an object with a `uuid`."""
        self._reports.note_source(_uuid_of(checkpoint), None)

    def report_task_using_model_version(self, model_version: Any) -> None:
        """Link this run to a `ModelVersion` of Determined's model registry."""
        version = (model_version.model_id, model_version.model_version)
        self._reports.note_source(_uuid_of(model_version.checkpoint), version)


def _uuid_of(checkpoint: object) -> str:
    uuid = getattr(checkpoint, "uuid", checkpoint)
    if not isinstance(uuid, str) or not uuid:
        raise TypeError(f"Give a checkpoint's id, or an object with a `uuid`, not {checkpoint!r}")
    return uuid
