"""Determined's path to these names of `determined_lite.storage`."""

from determined_lite.storage import (
    Paths as Paths,
    Selector as Selector,
    StorageManager as StorageManager,
    from_string as from_string,
)
