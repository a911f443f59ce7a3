"""Determined's path to `AzureTensorboardManager`."""

from determined_lite._internal.tensorboard.named_managers import (
    AzureTensorboardManager as AzureTensorboardManager,
)
