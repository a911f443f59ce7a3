"""Where checkpoints live: folders and buckets."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if TYPE_CHECKING:
    from determined_lite.storage._build import build, from_string, validate_config, validate_manager
    from determined_lite.storage._managers import (
        AzureStorageManager,
        CloudStorageManager,
        DirectoryStorageManager,
        GCSStorageManager,
        Paths,
        S3StorageManager,
        SharedFSStorageManager,
        StorageManager,
    )
    from determined_lite.storage._paths import normalize_prefix
    from determined_lite.storage._scan import Selector
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "._build": ["build", "from_string", "validate_config", "validate_manager"],
            "._managers": [
                "AzureStorageManager",
                "CloudStorageManager",
                "DirectoryStorageManager",
                "GCSStorageManager",
                "Paths",
                "S3StorageManager",
                "SharedFSStorageManager",
                "StorageManager",
            ],
            "._paths": ["normalize_prefix"],
            "._scan": ["Selector"],
        },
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
    "build",
    "from_string",
    "normalize_prefix",
    "validate_config",
    "validate_manager",
]
