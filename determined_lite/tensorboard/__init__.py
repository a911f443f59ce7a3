"""TensorBoard files: writing metrics to them, and keeping them in checkpoint storage."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if TYPE_CHECKING:
    from determined_lite.tensorboard import util
    from determined_lite.tensorboard._build import build, get_metric_writer, prepare_tensorboard
    from determined_lite.tensorboard._manager import TensorboardManager
    from determined_lite.tensorboard._named_managers import (
        AzureTensorboardManager,
        DirectoryTensorboardManager,
        GCSTensorboardManager,
        S3TensorboardManager,
        SharedFSTensorboardManager,
    )
    from determined_lite.tensorboard._paths import get_base_path, get_experiment_sync_path, get_sync_path
    from determined_lite.tensorboard.metric_writers import BatchMetricWriter, MetricWriter
    from determined_lite.tensorboard.metric_writers.pytorch import TorchWriter
    from determined_lite.tensorboard.metric_writers.tensorflow import TFWriter
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "._build": ["build", "get_metric_writer", "prepare_tensorboard"],
            "._manager": ["TensorboardManager"],
            "._named_managers": [
                "AzureTensorboardManager",
                "DirectoryTensorboardManager",
                "GCSTensorboardManager",
                "S3TensorboardManager",
                "SharedFSTensorboardManager",
            ],
            "._paths": ["get_base_path", "get_experiment_sync_path", "get_sync_path"],
            ".metric_writers": ["BatchMetricWriter", "MetricWriter"],
            ".metric_writers.pytorch": ["TorchWriter"],
            ".metric_writers.tensorflow": ["TFWriter"],
        },
        submodules=["azure", "base", "directory", "gcs", "metric_writers", "s3", "shared", "util"],
    )

__all__ = [
    "AzureTensorboardManager",
    "BatchMetricWriter",
    "DirectoryTensorboardManager",
    "GCSTensorboardManager",
    "MetricWriter",
    "S3TensorboardManager",
    "SharedFSTensorboardManager",
    "TFWriter",
    "TensorboardManager",
    "TorchWriter",
    "build",
    "get_base_path",
    "get_experiment_sync_path",
    "get_metric_writer",
    "get_sync_path",
    "prepare_tensorboard",
    "util",
]
