"""Determined's path to `determined_lite.storage`."""

from determined_lite.common.storage import (
    azure as azure,
    base as base,
    cloud as cloud,
    directory as directory,
    gcs as gcs,
    s3 as s3,
    shared as shared,
)
from determined_lite.storage import (
    AzureStorageManager as AzureStorageManager,
    CloudStorageManager as CloudStorageManager,
    DirectoryStorageManager as DirectoryStorageManager,
    GCSStorageManager as GCSStorageManager,
    Paths as Paths,
    S3StorageManager as S3StorageManager,
    Selector as Selector,
    SharedFSStorageManager as SharedFSStorageManager,
    StorageManager as StorageManager,
    build as build,
    from_string as from_string,
    normalize_prefix as normalize_prefix,
    validate_config as validate_config,
    validate_manager as validate_manager,
)
