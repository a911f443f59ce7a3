"""Choosing some of a checkpoint's files by patterns."""

import fnmatch
from collections.abc import Iterable, Sequence

from determined_lite._internal.storage.transfer.content import FileEntry
from determined_lite._internal.storage.transfer.local_files import Selector

_SHOWN = 8


def select(entries: Sequence[FileEntry], wanted: str | Iterable[str] | Selector | None) -> list[FileEntry]:
    """The entries that a function accepts, or that match a pattern or lie in a folder that does."""
    if wanted is None:
        return list(entries)
    if callable(wanted):
        return [entry for entry in entries if wanted(entry.path)]
    chosen: set[FileEntry] = set()
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        if not (found := [entry for entry in entries if _matches(entry.path, pattern)]):
            paths = [entry.path for entry in entries if not entry.path.endswith("/")]
            shown = ", ".join(paths[:_SHOWN]) + ", ..." * (len(paths) > _SHOWN)
            raise ValueError(f"No file of the checkpoint matches {pattern!r}. It has {shown}.")
        chosen.update(found)
    return [entry for entry in entries if entry in chosen]


def _matches(path: str, pattern: str) -> bool:
    inside = f"{pattern.removesuffix('/')}/*"
    return path == pattern or fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, inside)
