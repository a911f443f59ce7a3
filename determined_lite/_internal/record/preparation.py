"""Prepares a store for runs. It tests writing, and lets several users share one folder."""

import posixpath

from determined_lite._internal.record import layout, trackers
from determined_lite._internal.record.log import codec
from determined_lite._internal.storage.store import ObjectStore

# All users' runs write into these folders.
_COMMON_FOLDERS = (
    layout.RUNS,
    layout.EXPERIMENTS,
    layout.MODELS,
    layout.MANIFESTS,
    layout.INDEX,
    layout.SUBMITTED,
    layout.UNSENT,
    layout.TENSORBOARDS,
    trackers.UNSYNCED,
    *(posixpath.dirname(trackers.place(tracker, "0" * 32)) for tracker in trackers.TITLES),
)


def share_folders(store: ObjectStore) -> None:
    """Let every user who can write in the root add runs."""
    store.share_folders(_COMMON_FOLDERS)


def probe_exclusive_writes(store: ObjectStore) -> bool:
    """Check that `store` can be written and read, and tell whether it honours create-only puts."""
    share_folders(store)
    probe = codec.encode({"purpose": "shows that this storage can be written and read"})
    # Never replaced: all starts share the key, and R2 and GCS take only one write a second to it.
    existed = not store.create(layout.PROBE, probe)
    store.get(layout.PROBE)
    return existed or not store.create(layout.PROBE, probe)
