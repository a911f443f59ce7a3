"""Determined's path to `S3TensorboardManager`."""

from determined_lite.tensorboard._named_managers import S3TensorboardManager

__all__ = ["S3TensorboardManager"]
