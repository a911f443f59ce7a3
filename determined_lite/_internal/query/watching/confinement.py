"""Keeps reads inside a storage. Whoever can write to a shared folder can put a symbolic link there."""

import os

from determined_lite import errors
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores.filesystem import FilesystemStore


class _ConfinedFolder(FilesystemStore):
    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        path = root = self.url
        for part in key.split("/"):  # This costs far less than resolving every path.
            path = f"{path}/{part}"
            if os.path.islink(path) and not os.path.realpath(path).startswith(f"{os.path.realpath(root)}/"):
                raise errors.StorageError(
                    f"{path} is a link that leads out of the storage, so it is not read. "
                    "Give --storage the folder that really holds the runs."
                )
        return super().get(key, start, end)


def confined(store: ObjectStore) -> ObjectStore:
    return store if store.local_root is None else _ConfinedFolder(store.local_root)
