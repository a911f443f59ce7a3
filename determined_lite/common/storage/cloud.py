"""Determined's path to these names of `determined_lite.storage`."""

from determined_lite.storage import CloudStorageManager as CloudStorageManager
