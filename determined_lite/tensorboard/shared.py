"""Determined's path to `SharedFSTensorboardManager`."""

from determined_lite.tensorboard._named_managers import SharedFSTensorboardManager

__all__ = ["SharedFSTensorboardManager"]
