"""Determined's path to `TensorboardManager`."""

from determined_lite.tensorboard._build import get_metric_writer
from determined_lite.tensorboard._manager import TensorboardManager

__all__ = ["TensorboardManager", "get_metric_writer"]
