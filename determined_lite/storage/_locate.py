"""From what users write for `checkpoint_storage` to a store."""

import os
from typing import Any

import appdirs

from determined_lite.storage._filesystem import FilesystemStore
from determined_lite.storage._store import ObjectStore


def default_folder() -> str:
    return appdirs.user_data_dir("determined")


def open_store(location: Any = None) -> ObjectStore:
    """The store for a path, URL, config dict or StorageManager. It makes no request.

    None means `DET_LITE_STORAGE`, else the user data folder.
    """
    if isinstance(location, ObjectStore):
        return location
    if location is None:
        location = os.environ.get("DET_LITE_STORAGE") or default_folder()
    return FilesystemStore(location)
