"""Trying a store out before a run or a search is entrusted to it."""

from determined_lite._internal.record import layout, sharing
from determined_lite._internal.record.log import codec
from determined_lite._internal.storage.store import ObjectStore


def probe_exclusive_writes(store: ObjectStore) -> bool:
    """Check that `store` can be written and read, and tell whether it honours create-only puts."""
    sharing.share_folders(store)
    probe = codec.encode({"purpose": "shows that this storage can be written and read"})
    store.put(layout.PROBE, probe)
    store.get(layout.PROBE)
    return not store.create(layout.PROBE, probe)
