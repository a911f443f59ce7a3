"""Values that several layers share."""

VERSION = "0.2.0"

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

# Where a Determined cluster mounts a shared_fs `host_path` inside its containers.
SHARED_FS_CONTAINER_PATH = "/determined_shared_fs"

# The folder under a storage root that holds logs, manifests and metric history.
RECORD_ROOT = ".det-lite"

METADATA_FILE = "metadata.json"

TRAINING = "training"
VALIDATION = "validation"
