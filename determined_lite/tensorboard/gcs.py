"""Determined's path to `GCSTensorboardManager`."""

from determined_lite.tensorboard._named_managers import GCSTensorboardManager

__all__ = ["GCSTensorboardManager"]
