"""Storing and reading an attempt's source.

An attempt writes an index of its files, and a pack with the contents that its run has not stored before. That
takes two writes, however many files there are.
"""

import contextlib
import os
import pathlib
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.checks import Shape, dict_of, is_count, is_text, list_of, row_of
from determined_lite._internal.record.source.selection import Git, LeftOut, Project, read_source
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.util import source_secrets

SIZE_LIMIT = 4 << 20
_MOST_FILES = 2000
_ATTEMPTS_SEARCHED = 8  # An attempt that is killed at once stores no index.
_IMPORTED = time.time()

_INDEX: Shape = {
    "script": is_text,
    "files": dict_of(is_text),
    "packs": dict_of(row_of(is_count, is_count)),
    "left_out": dict_of(is_text),
    **dict.fromkeys(["masked", "edited", "executable"], list_of(is_text)),
}
_PACK: Shape = {"contents": dict_of(is_text)}


class Source(NamedTuple):
    """The files of one attempt, by their paths in the project."""

    script: str
    files: dict[str, bytes]
    left_out: dict[str, str]  # with the reason for each
    masked: list[str]  # those in which secrets are hidden
    edited: list[str]  # those that were written after the process began, which may have read them before
    executable: list[str]


def _index_key(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/source/index.json"


def _pack_key(run: str, attempt: int, number: int) -> str:
    return f"{layout.attempt(run, attempt)}/source/{number}.json"


def read_source_of(store: ObjectStore, run: str, attempt: int) -> Source | None:
    """Return None if the attempt stored no source."""
    key = _index_key(run, attempt)
    if (index := codec.read(store, key, _INDEX)) is None:
        return None
    with codec.interpreting(store, key):
        digests = {check_key(path): digest for path, digest in index["files"].items()}
        contents: dict[str, str] = {}
        for place in {tuple(index["packs"][digest]) for digest in digests.values()}:
            if (pack := codec.read(store, _pack_key(run, *place), _PACK)) is None:
                raise errors.RecordCorrupt(f"{store.url}/{_pack_key(run, *place)} is missing.")
            contents |= pack["contents"]
        files = {path: _encoded(contents[digest]) for path, digest in sorted(digests.items())}
    return Source(**{**{name: index[name] for name in Source._fields}, "files": files})


class SourceWriter:
    """Call `update` from one thread. A path is read only once, because a process imports a module once."""

    def __init__(self, store: ObjectStore, run: str, attempt: int, project: Project) -> None:
        self._store, self._run, self._attempt, self._project = store, run, attempt, project
        self._index: dict[str, Any] = {
            "script": project.name_of(project.script),
            **{name: {} for name in ("files", "left_out")},
            **{name: [] for name in ("masked", "edited", "executable")},
        }
        self._seen: set[pathlib.Path] = set()
        self._unstored: dict[str, str] = {}
        self._is_stored = False
        self._size = self._packs = 0

    def update(self, git: Git) -> None:
        """Store the files that are new since the last call. It can be repeated after a `StorageError`."""
        is_first = not self._seen
        self._add(self._project.used_files(), is_used=True)
        if is_first:
            self._add(self._project.nearby_files(git), is_used=False)
        if self._is_stored:
            return
        if "packs" not in self._index:
            self._index["packs"] = self._earlier_packs()
        packs = self._index["packs"]
        if new := {digest: text for digest, text in self._unstored.items() if digest not in packs}:
            self._store.put(_pack_key(self._run, self._attempt, self._packs), codec.encode({"contents": new}))
            packs |= dict.fromkeys(new, (self._attempt, self._packs))
            self._packs += 1
        self._store.put(_index_key(self._run, self._attempt), codec.encode(self._index))
        self._unstored, self._is_stored = {}, True

    def _add(self, paths: Iterable[pathlib.Path], *, is_used: bool) -> None:
        index = self._index
        texts: dict[str, str] = {}
        for path in paths:
            if path in self._seen:
                continue
            self._seen.add(path)
            self._is_stored = False
            name = self._project.name_of(path)
            try:
                if self._size >= SIZE_LIMIT or len(index["files"]) + len(texts) >= _MOST_FILES:
                    raise LeftOut("the limit for all files was reached")
                text = read_source(path, self._project.script)
                if self._size + len(text) > SIZE_LIMIT:
                    raise LeftOut("the limit for all files was reached")
            except LeftOut as reason:
                index["left_out"][name] = str(reason)
                continue
            texts[name] = text
            self._size += len(text)
            with contextlib.suppress(OSError):
                index["edited"] += [name] * (is_used and path.stat().st_mtime > _IMPORTED)
                index["executable"] += [name] * os.access(path, os.X_OK)
        for name, text in source_secrets.mask_files(texts).items():
            index["files"][name] = digest = xxhash.xxh3_128_hexdigest(_encoded(text))
            index["masked"] += [name] * (text != texts[name])
            self._unstored[digest] = text

    def _earlier_packs(self) -> dict[str, Any]:
        for attempt in range(self._attempt - 1, 0, -1)[:_ATTEMPTS_SEARCHED]:
            with contextlib.suppress(errors.RecordCorrupt, errors.NewerFormat):
                if index := codec.read(self._store, _index_key(self._run, attempt), _INDEX):
                    return dict(index["packs"])
        return {}


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
