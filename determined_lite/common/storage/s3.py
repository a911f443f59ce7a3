"""Determined's path to these names of `determined_lite.storage`."""

from determined_lite.storage import S3StorageManager as S3StorageManager, normalize_prefix as normalize_prefix
