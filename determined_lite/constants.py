"""Values that several layers share."""

VERSION = "0.2.0"

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

# Where a Determined cluster mounts a shared_fs `host_path` inside its containers.
SHARED_FS_CONTAINER_PATH = "/determined_shared_fs"

# The folder under a storage root that holds logs, manifests and metric history.
RECORD_ROOT = ".det-lite"

METADATA_FILE = "metadata.json"
# In a checkpoint of a guarded run: the recent history of its metric.
GUARD_FILE = "det-lite-guard.json"

TRAINING = "training"
VALIDATION = "validation"
