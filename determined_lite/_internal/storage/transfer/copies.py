"""Taking a save's unchanged files from an earlier one: a bucket copies them, and a folder links them."""

import functools
import logging
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from determined_lite._internal.storage.parallel import Task, run_all
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import links
from determined_lite._internal.storage.transfer.content import FileEntry
from determined_lite._internal.storage.transfer.downloads import versions_if_known

logger = logging.getLogger(__name__)

_THREADS = 16


class Original(NamedTuple):
    """A stored checkpoint whose files a later one may copy."""

    uuid: str
    files: Mapping[str, FileEntry]
    versions: Mapping[str, str]  # the version of each object, by key, when it was written or verified
    apart_from: str | None = None  # in a folder, the save with which the later one must share no file


def copy_unchanged(
    store: ObjectStore, original: Original | None, uuid: str, wanted: Iterable[FileEntry]
) -> list[FileEntry]:
    """Copy what can be copied, and list it. The original may be gone or overwritten."""
    if original is None:
        return []
    if store.local_root is not None:
        return _link(store.local_root, original, uuid, [*wanted])
    return _copy_on_server(store, original, uuid, [it for it in wanted if original.files.get(it.path) == it])


def _link(root: pathlib.Path, original: Original, uuid: str, entries: Sequence[FileEntry]) -> list[FileEntry]:
    if original.apart_from is None or sum(entry.size for entry in entries) < links.WORTHWHILE:
        return []
    source, target, apart = root / original.uuid, root / uuid, root / original.apart_from
    return _try_each(lambda it: links.link(source / it.path, target / it.path, it, apart / it.path), entries)


def _copy_on_server(
    store: ObjectStore, original: Original, uuid: str, entries: Sequence[FileEntry]
) -> list[FileEntry]:
    def copy(entry: FileEntry) -> bool:
        store.copy(f"{original.uuid}/{entry.path}", f"{uuid}/{entry.path}")
        return True

    if not (done := _try_each(copy, entries)):
        return []
    # If a source still has its known version after the copy, the copy is good. This check also works on
    # servers that ignore conditional requests.
    intact = dict(versions_if_known(store, original.uuid).items() & original.versions.items())
    sizes = dict(store.list(uuid))
    return [
        entry
        for entry in done
        if f"{original.uuid}/{entry.path}" in intact and sizes.get(f"{uuid}/{entry.path}") == entry.size
    ]


def _try_each(copy: Callable[[FileEntry], bool], entries: Sequence[FileEntry]) -> list[FileEntry]:
    done = []

    def try_one(entry: FileEntry) -> None:
        try:
            if copy(entry):
                done.append(entry)
        except OSError as error:
            logger.debug("Writing %s, which cannot be copied: %s", entry.path, error)

    run_all([Task(functools.partial(try_one, entry)) for entry in entries], _THREADS)
    return done


def versions_of(store: ObjectStore, uuid: str, entries: Iterable[FileEntry]) -> dict[str, str]:
    """The versions of files that this process has just stored."""
    versions = versions_if_known(store, uuid)
    return {key: versions[key] for entry in entries if (key := f"{uuid}/{entry.path}") in versions}
