"""TensorBoard files: writing metrics to them, and keeping them in checkpoint storage."""

import importlib
from typing import TYPE_CHECKING, Any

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

_MODULES = (
    "_paths",
    "_manager",
    "_named_managers",
    "_build",
    "metric_writers",
    "metric_writers.pytorch",
    "metric_writers.tensorflow",
)


def __getattr__(name: str) -> Any:
    # `core` imports this package for its sessions, and should not pay for the managers and writers.
    if name in ("util", "metric_writers", "azure", "base", "directory", "gcs", "s3", "shared"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
