"""Determined's path to these names of `determined_lite.storage`."""

from determined_lite.storage import S3StorageManager, normalize_prefix

__all__ = ["S3StorageManager", "normalize_prefix"]
