"""Determined's path to `GCSTensorboardManager`."""

from determined_lite._internal.tensorboard.named_managers import (
    GCSTensorboardManager as GCSTensorboardManager,
)
