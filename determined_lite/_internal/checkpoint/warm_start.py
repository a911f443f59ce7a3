"""Warm starts, which users name by a checkpoint's name or by a local path."""

import contextlib
import logging
import os
import pathlib

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog, Located, stored_metadata
from determined_lite._internal.record.manifest import Manifest, is_uuid, read_manifest
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.stores.filesystem import FilesystemStore

logger = logging.getLogger(__name__)


def as_path(catalog: Catalog, source: str) -> pathlib.Path | None:
    """The absolute path that `source` names, or None if it is a checkpoint's name."""
    if names.is_url(source):
        return None
    path = pathlib.Path(os.path.abspath(os.path.expanduser(source)))
    if "/" not in source and not source.startswith((".", "~")):
        if not path.exists():
            return None
        with contextlib.suppress(errors.CheckpointNotFound):  # Only a whole id goes before a local path.
            catalog.manifest(source)
            return None
    if not path.exists():
        raise errors.CheckpointNotFound(
            f"warm_start is {source!r}, but {path} does not exist. Give a path, an id or RUN@STEP."
        )
    return path


def locate(catalog: Catalog, source: str) -> Located:
    path = as_path(catalog, source)
    return locate_path(path) if path else names.locate(catalog, source, prefer="state")


def locate_path(path: pathlib.Path) -> Located:
    """Describe a local folder or file as a checkpoint. A folder in one of our stores keeps its checksums."""
    path = pathlib.Path(os.path.realpath(path))
    folder = path if path.is_dir() else path.parent
    store = FilesystemStore(folder.parent)
    if path.is_dir() and is_uuid(path.name) and read_manifest(store, path.name):
        return Located(store, Catalog(store).manifest(path.name))
    found = transfer.scan(folder) if path.is_dir() else {path.name: path}
    files = [
        transfer.FileEntry(name, 0 if name.endswith("/") else file.stat().st_size, None)
        for name, file in found.items()
    ]
    metadata = stored_metadata(store, folder.name) if path.is_dir() else {}
    return Located(store, Manifest(folder.name, None, "files", metadata, files))


def pin(catalog: Catalog, source: str, run: str) -> str:
    """Pin the checkpoint that `source` names, and return its id, its URL or its absolute path."""
    reason = f"warm start of run {run}"
    path, (store, manifest) = as_path(catalog, source), locate(catalog, source)
    if store is catalog.store:
        catalog.pin(manifest.uuid, reason)
        return manifest.uuid
    if manifest.run is not None:
        try:
            Catalog(store).pin(manifest.uuid, reason)
        except errors.StorageError as error:
            logger.warning("The warm start cannot be pinned, so its own run may yet delete it: %s", error)
    return str(path) if path else names.url(store, manifest.uuid)
