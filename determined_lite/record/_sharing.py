"""Letting several users keep runs in one folder."""

import contextlib
import pathlib
import posixpath
import stat
from collections.abc import Iterable

from determined_lite.record import _layout, _trackers
from determined_lite.storage import _filesystem
from determined_lite.storage._store import ObjectStore

# Every run adds to these, whoever owns it.
_COMMON_FOLDERS = (
    _layout.RUNS,
    _layout.EXPERIMENTS,
    _layout.MANIFESTS,
    _layout.UNSENT,
    _layout.TENSORBOARDS,
    _trackers.UNSYNCED,
    *(posixpath.dirname(_trackers.place(tracker, "0" * 32)) for tracker in _trackers.TITLES),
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
            _filesystem.sync_folder(folder.parent)
            folder.chmod(mode)
