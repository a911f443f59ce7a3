"""Determined's path to `AzureTensorboardManager`."""

from determined_lite.tensorboard._named_managers import AzureTensorboardManager

__all__ = ["AzureTensorboardManager"]
