"""Determined's path to `SharedFSTensorboardManager`."""

from determined_lite._internal.tensorboard.named_managers import (
    SharedFSTensorboardManager as SharedFSTensorboardManager,
)
