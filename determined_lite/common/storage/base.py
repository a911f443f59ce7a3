"""Determined's path to these names of `determined_lite.storage`."""

from determined_lite.storage import Paths, Selector, StorageManager, from_string

__all__ = ["Paths", "Selector", "StorageManager", "from_string"]
