"""Stores one rank's share of a snapshot."""

import collections
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import xxhash

from determined_lite import errors
from determined_lite._internal.state import arrays, direct, file_format, safetensors
from determined_lite._internal.state.capture import Snapshot
from determined_lite._internal.state.file_format import RankState, TensorRecord
from determined_lite._internal.state.file_plan import Candidate, Offer, Plan
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.parallel import Task, run_all
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import FileEntry, versions_if_known

logger = logging.getLogger(__name__)

_COPY_THREADS = 16


class Previous(NamedTuple):
    """This rank's part of a checkpoint in the same store, whose files a save may copy."""

    uuid: str
    tensors: Sequence[TensorRecord]
    files: Mapping[str, FileEntry]
    versions: Mapping[str, str]  # the version of each object, by key, when it was written or verified


class Writer:
    """Call `offer`, make a plan from all ranks' offers, and call `write`."""

    def __init__(self, store: ObjectStore, snapshot: Snapshot, rank: int, previous: Previous | None) -> None:
        self._store = store
        self._snapshot = snapshot
        self._rank = rank
        self._previous = previous
        self._digests: list[str | None] = [None] * len(snapshot.slots)
        self._members: dict[str, list[int]] = {}  # the slots in each of this rank's files
        self.records: list[TensorRecord] = []
        self.versions: dict[str, str] = {}  # the version of each object that this rank has stored

    def offer(self, *, compare: bool) -> Offer:
        """List this rank's tensors. With `compare`, hash them so that equal tensors can be recognised."""
        slots, memory = self._snapshot.slots, self._snapshot.memory
        if compare:
            self._digests = [xxhash.xxh3_128_hexdigest(memory[s.offset : s.offset + s.size]) for s in slots]
        unchanged, steady = self._compare_with(self._previous) if self._previous else ([], set())
        kept = {index for members in self._members.values() for index in members}
        steady |= self._snapshot.frozen
        candidates = [
            Candidate(slot, self._digests[index], index in steady)
            for index, slot in enumerate(slots)
            if index not in kept
        ]
        return Offer(unchanged, candidates, self._snapshot.format)

    def write(self, uuid: str, plan: Plan) -> list[FileEntry]:
        """Store this rank's files durably."""
        slots = self._snapshot.slots
        indices = {(slot.entry, slot.name): index for index, slot in enumerate(slots)}
        for file in plan.new:
            if self._rank in file.holders:
                self._members[file.path] = [indices[file.entry, name] for name in file.names]
        paths = {index: path for path, members in self._members.items() for index in members}
        self.records = [
            TensorRecord(paths[index], slot.name, slot.dtype, slot.shape, self._digests[index])
            for index, slot in enumerate(slots)
        ]

        to_copy = [path for path, copier in plan.copiers.items() if copier == self._rank]
        copied = self._copy(to_copy, uuid)
        to_write = [file.path for file in plan.new if file.writer == self._rank]
        to_write += [path for path in to_copy if path not in copied]
        images = {path: self._image(self._members[path]) for path in to_write}
        written = []
        if (folder := self._store.local_path(uuid)) is not None:
            written = direct.write(
                folder, {path: images.pop(path) for path in to_write if direct.suits(images[path])}
            )
        sources = {path: image.pieces() for path, image in images.items()}
        own = RankState(self._snapshot.entries, self._snapshot.generators, self.records)
        sources[file_format.rank_file(self._rank)] = [file_format.dump_rank(own)]
        # This upload also syncs the folder.
        uploaded = transfer.upload(self._store, uuid, sources)
        self._note_versions(uuid, sources)
        return [*copied.values(), *written, *uploaded]

    def _note_versions(self, uuid: str, paths: Iterable[str]) -> None:
        versions = versions_if_known(self._store, uuid)
        self.versions |= {key: versions[key] for path in paths if (key := f"{uuid}/{path}") in versions}

    def _compare_with(self, previous: Previous) -> tuple[list[FileEntry], set[int]]:
        """The previous files in which nothing has changed, and all slots that have not changed."""
        unclaimed = collections.defaultdict(list)
        for index, slot in enumerate(self._snapshot.slots):
            unclaimed[slot.name, slot.dtype, slot.shape, self._digests[index]].append(index)
        found: dict[str, list[int]] = collections.defaultdict(list)
        changed = set()
        for record in previous.tensors:
            if equal := unclaimed.get((record.name, record.dtype, record.shape, record.digest)):
                found[record.file].append(equal.pop(0))
            else:
                changed.add(record.file)
        self._members = {path: members for path, members in found.items() if path not in changed}
        steady = {index for members in found.values() for index in members}
        return [previous.files[path] for path in self._members], steady

    def _copy(self, paths: list[str], uuid: str) -> dict[str, FileEntry]:
        """Copy on the server what can be copied. The previous checkpoint may be gone or overwritten."""
        previous = self._previous
        if not paths or previous is None:
            return {}
        done = []

        def copy(path: str) -> None:
            try:
                self._store.copy(f"{previous.uuid}/{path}", f"{uuid}/{path}")
                done.append(path)
            except errors.StorageError as error:
                logger.debug("Uploading %s, which cannot be copied: %s", path, error)

        run_all([Task(functools.partial(copy, path)) for path in paths], _COPY_THREADS)
        # If a source still has its known version after the copy, the copy is good. This check also works on
        # servers that ignore conditional requests.
        intact = dict(versions_if_known(self._store, previous.uuid).items() & previous.versions.items())
        sizes = dict(self._store.list(uuid))
        copied = {
            path: previous.files[path]
            for path in done
            if f"{previous.uuid}/{path}" in intact
            and sizes.get(f"{uuid}/{path}") == previous.files[path].size
        }
        self._note_versions(uuid, copied)
        return copied

    def _image(self, members: Iterable[int]) -> direct.Image:
        slots = sorted((self._snapshot.slots[index] for index in members), key=lambda slot: slot.offset)
        runs: list[range] = []
        for slot in slots:
            start = runs.pop().start if runs and runs[-1].stop == slot.offset else slot.offset
            runs.append(range(start, slot.offset + slot.size))
        longest = max(runs, key=len)
        # Direct writes need the longest run to have the same offset within a block in the file as in memory.
        shift = longest.start - sum(map(len, runs[: runs.index(longest)]))
        if len(longest) >= direct.WORTHWHILE and shift % arrays.alignment(slots[0].dtype) == 0:
            header = safetensors.header(slots, direct.BLOCK, shift)
        else:
            header = safetensors.header(slots)
        return direct.Image(header, self._snapshot.memory, runs)
