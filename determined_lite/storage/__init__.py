"""Where checkpoints live: folders and buckets."""

from determined_lite._internal.storage.build import (
    build as build,
    from_string as from_string,
    validate_config as validate_config,
    validate_manager as validate_manager,
)
from determined_lite._internal.storage.managers import (
    AzureStorageManager as AzureStorageManager,
    CloudStorageManager as CloudStorageManager,
    DirectoryStorageManager as DirectoryStorageManager,
    GCSStorageManager as GCSStorageManager,
    Paths as Paths,
    S3StorageManager as S3StorageManager,
    SharedFSStorageManager as SharedFSStorageManager,
    StorageManager as StorageManager,
)
from determined_lite._internal.storage.paths import normalize_prefix as normalize_prefix
from determined_lite._internal.storage.transfer.local_files import Selector as Selector
