"""Preparing a store for runs: trying it out, and letting several users share one folder."""

import contextlib
import pathlib
import posixpath
import stat
from collections.abc import Iterable

from determined_lite._internal.record import layout, trackers
from determined_lite._internal.record.log import codec
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores import filesystem

# Every run adds to these, whoever owns it.
_COMMON_FOLDERS = (
    layout.RUNS,
    layout.EXPERIMENTS,
    layout.MANIFESTS,
    layout.UNSENT,
    layout.TENSORBOARDS,
    trackers.UNSYNCED,
    *(posixpath.dirname(trackers.place(tracker, "0" * 32)) for tracker in trackers.TITLES),
)


def share_folders(store: ObjectStore, keys: Iterable[str] = _COMMON_FOLDERS) -> None:
    """Make folders as open as the root. Under the umask, the first user's would shut out all others."""
    if (root := store.local_root) is not None:
        with contextlib.suppress(OSError):  # with no root, the first write makes private ones
            mode = stat.S_IMODE(root.stat().st_mode)
            if mode & (stat.S_IWGRP | stat.S_IWOTH):
                for key in keys:
                    make_with_mode(root / key, mode)


def make_with_mode(folder: pathlib.Path, mode: int) -> None:
    """What exists stays as it is. If this fails, the first write there says why."""
    with contextlib.suppress(OSError):
        if not folder.is_dir():
            make_with_mode(folder.parent, mode)
            folder.mkdir()
            filesystem.sync_folder(folder.parent)
            folder.chmod(mode)


def probe_exclusive_writes(store: ObjectStore) -> bool:
    """Check that `store` can be written and read, and tell whether it honours create-only puts."""
    share_folders(store)
    probe = codec.encode({"purpose": "shows that this storage can be written and read"})
    store.put(layout.PROBE, probe)
    store.get(layout.PROBE)
    return not store.create(layout.PROBE, probe)
