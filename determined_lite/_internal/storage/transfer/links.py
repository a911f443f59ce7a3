"""Sharing the unchanged files of a folder's checkpoints, by hard links.

A link shares damage too. So a run's two newest saves never share a file, a file is read again before each new
link, and its links are few.
"""

import collections
import contextlib
import os
import pathlib
import stat
from collections.abc import Iterable, Iterator, Sequence

from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.stores.parts import UncachedContent
from determined_lite._internal.storage.transfer.content import FileEntry, entry_for
from determined_lite._internal.storage.transfer.local_files import copy_file

WORTHWHILE = 1 << 20  # A smaller checkpoint shares nothing.
MOST_LINKS = 10

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def link(source: pathlib.Path, target: pathlib.Path, entry: FileEntry, apart_from: pathlib.Path) -> bool:
    """Link `target` to `source`, if that has the entry's content and is not the same file as `apart_from`.

    After False or an `OSError`, the caller must replace `target`.
    """
    status = source.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size != entry.size or status.st_nlink >= MOST_LINKS:
        return False
    if apart_from.exists() and os.path.samestat(status, apart_from.stat()):
        return False
    filesystem.make_folder(target.parent)
    os.link(source, target)
    if not _is_intact(target, entry):
        return False
    target.chmod(stat.S_IMODE(status.st_mode) & ~_WRITABLE)  # An edit in place would reach every link.
    return True


def has_links(folder: pathlib.Path) -> bool:
    return any(_linked(folder))


def separate(store: ObjectStore, uuid: str, other: str) -> None:
    """Give a checkpoint its own copies of the files that it shares with `other`."""
    for path in _in_common(store, uuid, other):
        with filesystem.explained("copy", path):
            copy_file(path, path, sync=True)


def mend(
    store: ObjectStore, uuid: str, other: str, files: Iterable[FileEntry], spares: Sequence[str]
) -> None:
    """Replace the damaged `files` that a checkpoint shares with `other` by intact ones of the `spares`."""
    shared = {path.name: path for path in _in_common(store, uuid, other)}
    for entry in files:
        if (path := shared.get(entry.path)) and not _is_intact(path, entry):
            candidates = (path.parent.with_name(spare) / entry.path for spare in spares)
            if source := next((it for it in candidates if _is_intact(it, entry)), None):
                with filesystem.explained("copy", source):
                    copy_file(source, path, sync=True)
                    filesystem.sync_folder(path.parent)


def bytes_in_common(store: ObjectStore, uuid: str, other: str) -> int:
    return sum(status.st_size for status in _in_common(store, uuid, other).values())


def bytes_repeated(store: ObjectStore, uuids: Iterable[str]) -> int:
    """By how much the sizes of these checkpoints add up to more than the space that they take."""
    files = [status for uuid in uuids for _, status in _linked(store.local_path(uuid))]
    return sum(status.st_size for status in files) - sum({it.st_ino: it.st_size for it in files}.values())


def bytes_left(store: ObjectStore, uuids: Sequence[str]) -> dict[str, int]:
    """For checkpoints that are deleted in this order, the bytes of each that another link still holds."""
    removed: collections.Counter[int] = collections.Counter()
    left = dict.fromkeys(uuids, 0)
    for uuid in uuids:
        for _, status in _linked(store.local_path(uuid)):
            removed[status.st_ino] += 1
            if removed[status.st_ino] < status.st_nlink:
                left[uuid] += status.st_size
    return left


def _is_intact(path: pathlib.Path, entry: FileEntry) -> bool:
    try:
        # The page cache could hide damage on the disk.
        return entry_for(entry.path, UncachedContent(path).chunks()) == entry
    except OSError:
        return False


def _in_common(store: ObjectStore, uuid: str, other: str) -> dict[pathlib.Path, os.stat_result]:
    others = {status.st_ino for _, status in _linked(store.local_path(other))}
    return {path: status for path, status in _linked(store.local_path(uuid)) if status.st_ino in others}


def _linked(folder: pathlib.Path | None) -> Iterator[tuple[pathlib.Path, os.stat_result]]:
    """The files of a save that have several links. The save may be deleted meanwhile."""
    if folder is None:
        return
    with filesystem.explained("list", folder), contextlib.suppress(*filesystem.MISSING):
        for path in [*folder.iterdir()]:
            if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_nlink > 1:
                yield path, status
