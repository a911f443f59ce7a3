"""Determined's path to `DirectoryTensorboardManager`."""

from determined_lite.tensorboard._named_managers import DirectoryTensorboardManager

__all__ = ["DirectoryTensorboardManager"]
