"""Determined's storage managers: checkpoints as plain folders of files, with no record."""

import contextlib
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, TypeVar

from determined_lite import errors
from determined_lite._internal.storage import locate, staging, transfer
from determined_lite._internal.storage.paths import EVERYTHING, check_globs, parents_of, survivors
from determined_lite._internal.storage.store import ObjectStore, check_key, check_name
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.transfer.local_files import Selector

Paths = Set[str]
Manager = TypeVar("Manager", bound="StorageManager")


def _checked_id(storage_id: str) -> str:
    return check_name(storage_id, "checkpoint id")


def delete_matching(store: ObjectStore, storage_id: str, globs: Sequence[str]) -> dict[str, int]:
    """Delete what `globs` match in a checkpoint, and return the paths and sizes that are left."""
    prefix = _checked_id(storage_id)
    if EVERYTHING in check_globs(globs):
        store.delete_tree(prefix)
        return {}
    files = {item.key[len(prefix) + 1 :]: item.size for item in store.list(prefix)}
    left = survivors(files, globs)
    if files and not left:
        store.delete_tree(prefix)
        return left
    to_delete = files.keys() - left.keys()
    folder = store.local_path(prefix)
    if folder is None:
        # A bucket's folder vanishes with its last file, unless it has a marker.
        for emptied in left.keys() - files.keys() - parents_of(left):
            store.put(f"{prefix}/{emptied}", b"")
    else:
        if to_delete and folder.is_symlink():
            raise errors.StorageError(f"Cannot delete files in {folder}: it is a link. Delete it whole.")
        to_delete |= parents_of(files) - left.keys()
    store.delete_many([f"{prefix}/{path}" for path in to_delete])
    return left


class StorageManager:
    """Stores, restores and deletes checkpoints by id.

    A manager reads no manifests, so it checks downloads by size alone.
    """

    _store: ObjectStore

    def __init__(self, base_path: str | os.PathLike[str]) -> None:
        if not isinstance(base_path, str | os.PathLike):
            raise ValueError(f"base_path must be a string, not {type(base_path).__name__}")
        if not os.fspath(base_path).strip():
            raise ValueError("base_path must not be empty")
        self._base_path = os.fspath(base_path)

    @classmethod
    def from_config(cls: type[Manager], config: Mapping[str, Any], container_path: str | None) -> Manager:
        """Build from a config that has no `type`."""
        return cls(**config)

    def store_path_is_direct_access(self) -> bool:
        """Whether `store_path` yields the checkpoint's final place, and not a staging folder."""
        return False

    def pre_store_path(self, dst: str) -> pathlib.Path:
        """Make the local folder in which to write checkpoint `dst`."""
        path = pathlib.Path(self._base_path, _checked_id(dst))
        with filesystem.explained("write", path):
            filesystem.make_folder(path)
        return path

    def post_store_path(self, src: str | os.PathLike[str], dst: str, paths: Paths | None = None) -> None:
        """Store the folder from `pre_store_path`, and remove it. After a failure it is kept."""
        with staging.keeping_on_failure(pathlib.Path(src)):
            self.upload(src, dst, paths)
        staging.discard(pathlib.Path(src))

    @contextlib.contextmanager
    def store_path(self, dst: str) -> Iterator[pathlib.Path]:
        """Yield a folder to write in, and store it as `dst`. An exception stores nothing."""
        path = self.pre_store_path(dst)
        fresh = not any(path.iterdir())
        try:
            yield path
        except BaseException:
            if fresh:
                staging.discard(path)
            raise
        self.post_store_path(path, dst)

    @contextlib.contextmanager
    def restore_path(self, src: str, selector: Selector | None = None) -> Iterator[pathlib.Path]:
        """Yield a local folder that holds checkpoint `src`, until the block ends."""
        path = staging.make_folder(self._base_path)
        try:
            self.download(src, path, selector)
            yield path
        finally:
            staging.discard(path)

    def upload(self, src: str | os.PathLike[str], dst: str, paths: Paths | None = None) -> None:
        """Store the folder `src`, or only the relative `paths` in it, as checkpoint `dst`."""
        prefix, folder = _checked_id(dst), pathlib.Path(src)
        sources = transfer.scan(folder, None if paths is None else {*map(check_key, paths)}.__contains__)
        if missing := sorted({*(paths or ())} - sources.keys()):
            raise errors.StorageError(f"{missing[0]} is not in {folder}. Paths of folders end in '/'.")
        transfer.upload(locate.open_store(self), prefix, sources)

    def download(self, src: str, dst: str | os.PathLike[str], selector: Selector | None = None) -> None:
        """Copy checkpoint `src` into `dst`. `selector` gets relative paths; those of folders end in `/`."""
        store = locate.open_store(self)
        entries = transfer.list_files(store, _checked_id(src))
        if not entries:
            self._stored_folder(src)
        folders = parents_of(entry.path for entry in entries) - {entry.path for entry in entries}
        entries += [transfer.FileEntry(path, 0, None) for path in sorted(folders)]
        selected = [entry for entry in entries if selector is None or selector(entry.path)]
        transfer.download(store, src, selected, pathlib.Path(dst))

    def delete(self, tgt: str, globs: Sequence[str] = (EVERYTHING,)) -> dict[str, int]:
        """Delete what `globs` match in checkpoint `tgt`, and return the paths and sizes that are left.

        Without `globs` it all goes, and with an empty list nothing does. A missing one is no error.
        """
        return delete_matching(locate.open_store(self), tgt, globs)

    def _stored_folder(self, storage_id: str) -> pathlib.Path:
        store = locate.open_store(self)
        folder = store.local_path(_checked_id(storage_id))
        with filesystem.explained("read", pathlib.Path(store.url, storage_id)):
            if folder is not None and folder.is_dir():
                return folder
        raise errors.CheckpointNotFound(f"There is no checkpoint {storage_id} in {store.url}")


class SharedFSStorageManager(StorageManager):
    """Checkpoints in a local or shared folder, written and read in place."""

    def __init__(self, base_path: str | os.PathLike[str]) -> None:
        super().__init__(base_path)
        self._store = filesystem.FilesystemStore(base_path)
        self._base_path = self._store.url

    @classmethod
    def from_config(cls: type[Manager], config: Mapping[str, Any], container_path: str | None) -> Manager:
        return cls(locate.open_config({**config, "type": "shared_fs"}, container_path).url)

    def store_path_is_direct_access(self) -> bool:
        return True

    def post_store_path(self, src: str | os.PathLike[str], dst: str, paths: Paths | None = None) -> None:
        """Turn the folder's links into copies, and make it durable."""
        folder = pathlib.Path(src)
        transfer.replace_links(folder)
        transfer.sync_and_describe(folder, transfer.scan(folder))

    @contextlib.contextmanager
    def restore_path(self, src: str, selector: Selector | None = None) -> Iterator[pathlib.Path]:
        """Yield the stored folder itself, whatever `selector` says."""
        yield self._stored_folder(src)


class DirectoryStorageManager(SharedFSStorageManager):
    """Checkpoints in the folder that a config's `container_path` names."""

    @classmethod
    def from_config(
        cls: type[Manager], config: Mapping[str, Any], container_path: str | None = None
    ) -> Manager:
        return cls(locate.open_config({**config, "type": "directory"}, None).url)


class CloudStorageManager(StorageManager):
    """Checkpoints in a bucket. They pass through a fresh staging folder under `base_path`."""

    def pre_store_path(self, dst: str) -> pathlib.Path:
        _checked_id(dst)
        return staging.make_folder(self._base_path)

    def _open(self, kind: str, **settings: Any) -> None:
        self._store = locate.open_config({"type": kind, **settings}, None)
        # Empty leaves the choice to DET_LITE_STAGING.
        self._base_path = self._store.temp_dir or ""


class S3StorageManager(CloudStorageManager):
    """Checkpoints on S3, or with `endpoint_url` on a compatible server.

    Attributes:
        bucket_name: The bucket's name.
        prefix: The folder in the bucket under which checkpoints are stored.
    """

    def __init__(
        self,
        bucket: str,
        access_key: str | None = None,
        secret_key: str | None = None,
        endpoint_url: str | None = None,
        prefix: str | None = None,
        temp_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        keys = {"access_key": access_key, "secret_key": secret_key}
        self._open("s3", bucket=bucket, prefix=prefix, endpoint_url=endpoint_url, temp_dir=temp_dir, **keys)
        self.bucket_name = bucket
        self.prefix = self._store.config["prefix"]


class GCSStorageManager(CloudStorageManager):
    """Checkpoints on Google Cloud Storage, reached with application default credentials.

    Attributes:
        bucket_name: The bucket's name.
        prefix: The folder in the bucket under which checkpoints are stored.
    """

    def __init__(
        self, bucket: str, prefix: str | None = None, temp_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._open("gcs", bucket=bucket, prefix=prefix, temp_dir=temp_dir)
        self.bucket_name = bucket
        self.prefix = self._store.config["prefix"]


class AzureStorageManager(CloudStorageManager):
    """Checkpoints on Azure Blob Storage. `container` may go on with a prefix: `name/some/folder`.

    Attributes:
        container: The container's name.
    """

    def __init__(
        self,
        container: str,
        connection_string: str | None = None,
        account_url: str | None = None,
        credential: str | None = None,
        temp_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        account = {
            "connection_string": connection_string,
            "account_url": account_url,
            "credential": credential,
        }
        self._open("azure", container=container, temp_dir=temp_dir, **account)
        self.container = container.rstrip("/")
