"""Determined's path to `DirectoryTensorboardManager`."""

from determined_lite._internal.tensorboard.named_managers import (
    DirectoryTensorboardManager as DirectoryTensorboardManager,
)
