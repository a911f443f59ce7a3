"""Determined's path to `TensorboardManager`."""

from determined_lite._internal.tensorboard.build import get_metric_writer as get_metric_writer
from determined_lite._internal.tensorboard.manager import TensorboardManager as TensorboardManager
