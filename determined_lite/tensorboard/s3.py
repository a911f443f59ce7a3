"""Determined's path to `S3TensorboardManager`."""

from determined_lite._internal.tensorboard.named_managers import S3TensorboardManager as S3TensorboardManager
