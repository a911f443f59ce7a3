"""Writers of scalars to event files, for code that uses a `TensorboardManager` directly."""

from determined_lite._internal.tensorboard.metric_writers import (
    BatchMetricWriter as BatchMetricWriter,
    MetricWriter as MetricWriter,
)
