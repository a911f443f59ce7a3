"""Determined's path to `determined_lite.storage`."""

from determined_lite.common.storage import azure, base, cloud, directory, gcs, s3, shared
from determined_lite.storage import (
    AzureStorageManager,
    CloudStorageManager,
    DirectoryStorageManager,
    GCSStorageManager,
    Paths,
    S3StorageManager,
    Selector,
    SharedFSStorageManager,
    StorageManager,
    build,
    from_string,
    normalize_prefix,
    validate_config,
    validate_manager,
)

__all__ = [
    "AzureStorageManager",
    "CloudStorageManager",
    "DirectoryStorageManager",
    "GCSStorageManager",
    "Paths",
    "S3StorageManager",
    "Selector",
    "SharedFSStorageManager",
    "StorageManager",
    "azure",
    "base",
    "build",
    "cloud",
    "directory",
    "from_string",
    "gcs",
    "normalize_prefix",
    "s3",
    "shared",
    "validate_config",
    "validate_manager",
]
