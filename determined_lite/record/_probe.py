"""Trying a store out before a run or a search is entrusted to it."""

from determined_lite.record import _codec, _layout, _sharing
from determined_lite.storage._store import ObjectStore


def probe_exclusive_writes(store: ObjectStore) -> bool:
    """Check that `store` can be written and read, and tell whether it honours create-only puts."""
    _sharing.share_folders(store)
    probe = _codec.encode({"purpose": "shows that this storage can be written and read"})
    store.put(_layout.PROBE, probe)
    store.get(_layout.PROBE)
    return not store.create(_layout.PROBE, probe)
