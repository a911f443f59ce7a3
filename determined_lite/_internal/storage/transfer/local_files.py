"""Finding the files of a local folder, and replacing its links with copies."""

import os
import pathlib
import shutil
import stat
from collections.abc import Callable

from determined_lite import errors
from determined_lite._internal.storage.access import allowed_access
from determined_lite._internal.storage.store import TEMPORARY_PREFIX
from determined_lite._internal.storage.stores.filesystem import (
    explained,
    remove_tree,
    swapping,
    temporary_beside,
)

Selector = Callable[[str], bool]


def scan(folder: pathlib.Path, selector: Selector | None = None) -> dict[str, pathlib.Path]:
    """Every selected file and folder under `folder`, by relative path, following links.

    Whatever is selected and cannot be stored is an error. Folders end in `/` and precede their files.
    Our own unfinished writes are left out.
    """
    with explained("read the folder", folder):
        top = folder.stat()
    if not stat.S_ISDIR(top.st_mode):
        raise errors.StorageError(f"{folder} is not a folder. Put the file in one, and give that.")
    found: dict[str, pathlib.Path] = {}
    pending = [(folder, "", frozenset([(top.st_dev, top.st_ino)]))]
    while pending:
        parent, base, ancestors = pending.pop()
        try:
            with explained("read the folder", parent):
                names = sorted(name for name in os.listdir(parent) if not name.startswith(TEMPORARY_PREFIX))
        except errors.StorageError:
            if base and base not in found:
                continue
            raise
        for name in names:
            path = parent / name
            status, problem = _examine(path, ancestors)
            is_folder = status is not None and stat.S_ISDIR(status.st_mode)
            relative = base + name + ("/" if is_folder else "")
            if selector is None or selector(relative):
                if problem:
                    raise errors.StorageError(f"Cannot store {path}: {problem}. Fix it, or leave it out.")
                found[relative] = path
            if status and is_folder and not problem:
                pending.append((path, relative, ancestors | {(status.st_dev, status.st_ino)}))
    return found


def _examine(path: pathlib.Path, ancestors: frozenset[tuple[int, int]]) -> tuple[os.stat_result | None, str]:
    """The status of what `path` leads to, and why it cannot be stored, if so."""
    try:
        status = path.stat()
    except OSError as error:
        if os.path.islink(path):
            return None, f"it is a link to {os.readlink(path)}, which cannot be followed ({error.strerror})"
        return None, str(error.strerror)
    if stat.S_ISDIR(status.st_mode):
        # Some FUSE filesystems give every folder inode 0.
        cycle = status.st_ino and (status.st_dev, status.st_ino) in ancestors
        return status, "it links to a folder that contains it, which makes a cycle" if cycle else ""
    return status, "" if stat.S_ISREG(status.st_mode) else "it is a pipe, socket or device, not a file"


def replace_links(folder: pathlib.Path) -> None:
    """Make `folder` self-contained: links, hard ones too, become copies of what they point to."""
    # Folders come first, so nothing is ever rewritten through a link.
    for relative, path in scan(folder).items():
        with explained("copy the link", path):
            status = path.lstat()
            if relative.endswith("/"):
                if stat.S_ISLNK(status.st_mode):
                    _replace_folder_link(path)
            elif stat.S_ISLNK(status.st_mode) or status.st_nlink > 1:
                copy_file(path, path)


def copy_file(path: pathlib.Path, target: pathlib.Path, *, sync: bool = False) -> None:
    with path.open("rb") as source, swapping(target, sync=sync, copy_of=path) as copy:
        shutil.copyfileobj(source, copy, 1 << 20)


def _replace_folder_link(link: pathlib.Path) -> None:
    contents = scan(link)
    copy = temporary_beside(link)
    try:
        copy.mkdir(allowed_access(link, copy))
        for relative, path in contents.items():
            if relative.endswith("/"):
                (copy / relative).mkdir(allowed_access(path, copy / relative))
            else:
                copy_file(path, copy / relative)
        link.unlink()
        copy.rename(link)
    finally:
        remove_tree(copy)
