"""The unit of metric history."""

from typing import Any, NamedTuple


class MetricRow(NamedTuple):
    """One report. Its values are plain Python data that nobody changes afterwards."""

    group: str
    steps_completed: int
    time: float
    metrics: dict[str, Any]
    batch_metrics: list[dict[str, Any]] | None
