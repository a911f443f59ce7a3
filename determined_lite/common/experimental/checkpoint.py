"""An older path of these names."""

from determined_lite.experimental.client import (
    Checkpoint as Checkpoint,
    CheckpointSortBy as CheckpointSortBy,
    CheckpointState as CheckpointState,
    DownloadMode as DownloadMode,
)
