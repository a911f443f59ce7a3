"""Building and trying out storage managers."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.storage import locate, managers, paths, staging
from determined_lite._internal.storage.managers import StorageManager

_MANAGERS: dict[str, type[StorageManager]] = {
    "shared_fs": managers.SharedFSStorageManager,
    "directory": managers.DirectoryStorageManager,
    "s3": managers.S3StorageManager,
    "gcs": managers.GCSStorageManager,
    "azure": managers.AzureStorageManager,
}


def build(config: Mapping[str, Any], container_path: str | None = None) -> StorageManager:
    """The manager for a `checkpoint_storage` config. It makes no request.

    `container_path` is where a `shared_fs` config's `host_path` is mounted, if not at `host_path` itself.
    """
    kind, settings = locate.check_config(config)
    return _MANAGERS[kind].from_config(settings, container_path)


def from_string(shortcut: str | os.PathLike[str]) -> StorageManager:
    """The manager for a path, or a `file://`, `s3://`, `gs://` or `az://` URL."""
    return build(locate.parse_location(os.fspath(shortcut)))


def validate_manager(manager: StorageManager) -> None:
    """Write, read and delete a small checkpoint, and raise if any of that fails."""
    probe = str(uuid.uuid4())
    path = None
    try:
        with manager.store_path(probe) as path:
            (path / "probe.txt").write_text(probe)
        with manager.restore_path(probe) as restored:
            if (restored / "probe.txt").read_text() != probe:
                raise errors.StorageError("The storage did not return what was written to it.")
    except Exception as error:
        with contextlib.suppress(Exception):
            manager.delete(probe, [paths.EVERYTHING])
        if path is not None and isinstance(error.__cause__, errors.StorageError):
            # A failed upload keeps its files and says where. The probe's files are not worth keeping.
            staging.discard(path)
            raise error.__cause__ from None
        raise
    manager.delete(probe, [paths.EVERYTHING])


def validate_config(config: Mapping[str, Any], container_path: str | None = None) -> None:
    """Build a config's manager and try it out, as `validate_manager` does."""
    validate_manager(build(config, container_path))
