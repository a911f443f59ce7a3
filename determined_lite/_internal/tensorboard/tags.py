"""Under which tags and at which steps reported metrics appear."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from determined_lite import constants


def tag(group: str, name: str) -> str:
    if group == constants.TRAINING:
        return f"Determined/{name}"
    if group == constants.VALIDATION:
        return f"Determined/{name}" if str(name).startswith("val") else f"Determined/val_{name}"
    return f"Determined/{group}/{name}"


def by_step(
    steps_completed: int, metrics: Mapping[str, Any], batch_metrics: Sequence[Mapping[str, Any]] | None
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Each batch at the step that it began from, then the metrics that no batch has."""
    if batch_metrics:
        yield from enumerate(batch_metrics, steps_completed - len(batch_metrics))
        in_batches = set[str]().union(*batch_metrics)
        metrics = {name: value for name, value in metrics.items() if name not in in_batches}
    yield steps_completed, metrics
