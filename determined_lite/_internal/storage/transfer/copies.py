"""Copying a checkpoint's unchanged files on the server, instead of uploading them again."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.storage.parallel import Task, run_all
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer.content import FileEntry
from determined_lite._internal.storage.transfer.downloads import versions_if_known

logger = logging.getLogger(__name__)

_THREADS = 16


class Original(NamedTuple):
    """A stored checkpoint whose files a later one may copy."""

    uuid: str
    files: Mapping[str, FileEntry]
    versions: Mapping[str, str]  # the version of each object, by key, when it was written or verified


def copy_unchanged(
    store: ObjectStore, original: Original | None, uuid: str, wanted: Iterable[FileEntry]
) -> list[FileEntry]:
    """Copy what can be copied, and list it. The original may be gone or overwritten."""
    if original is None or not (same := [it for it in wanted if original.files.get(it.path) == it]):
        return []
    done = []

    def copy(entry: FileEntry) -> None:
        try:
            store.copy(f"{original.uuid}/{entry.path}", f"{uuid}/{entry.path}")
            done.append(entry)
        except errors.StorageError as error:
            logger.debug("Uploading %s, which cannot be copied: %s", entry.path, error)

    run_all([Task(functools.partial(copy, entry)) for entry in same], _THREADS)
    # If a source still has its known version after the copy, the copy is good. This check also works on
    # servers that ignore conditional requests.
    intact = dict(versions_if_known(store, original.uuid).items() & original.versions.items())
    sizes = dict(store.list(uuid))
    return [
        entry
        for entry in done
        if f"{original.uuid}/{entry.path}" in intact and sizes.get(f"{uuid}/{entry.path}") == entry.size
    ]


def versions_of(store: ObjectStore, uuid: str, entries: Iterable[FileEntry]) -> dict[str, str]:
    """The versions of files that this process has just stored."""
    versions = versions_if_known(store, uuid)
    return {key: versions[key] for entry in entries if (key := f"{uuid}/{entry.path}") in versions}
