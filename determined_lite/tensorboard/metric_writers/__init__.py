"""Writers of scalars to event files, for code that uses a `TensorboardManager` directly."""

from determined_lite.tensorboard.metric_writers._base import BatchMetricWriter, MetricWriter

__all__ = ["BatchMetricWriter", "MetricWriter"]
