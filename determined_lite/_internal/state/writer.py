"""Stores one rank's share of a snapshot."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import xxhash

from determined_lite._internal.state import arrays, direct, file_format, safetensors
from determined_lite._internal.state.capture import Snapshot
from determined_lite._internal.state.file_format import RankState, TensorRecord
from determined_lite._internal.state.file_plan import Candidate, Offer, Plan
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.transfer import FileEntry


class Previous(NamedTuple):
    """This rank's part of the last save. Its unchanged files keep their names, so that they can be copied."""

    tensors: Sequence[TensorRecord]
    files: Mapping[str, FileEntry]


class Writer:
    """Call `offer`, make a plan from all ranks' offers, and call `accept` and `write`."""

    def __init__(self, snapshot: Snapshot, rank: int, previous: Previous | None) -> None:
        self._snapshot = snapshot
        self._rank = rank
        self._previous = previous
        self._digests: list[str] = []
        self._members: dict[str, list[int]] = {}  # the slots in each of this rank's files
        self.records: list[TensorRecord] = []
        self._images: dict[str, direct.Image] = {}  # the files that this rank stores
        self._rank_file = b""
        self._unchanged: list[FileEntry] = []  # those of them that are as in the last save

    def offer(self) -> Offer:
        """List this rank's tensors, with digests by which equal ones can be recognised."""
        slots, memory = self._snapshot.slots, self._snapshot.memory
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

    def accept(self, plan: Plan) -> int:
        """Take this rank's share of the plan, and return its size in bytes."""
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
        unchanged = [path for path, copier in plan.copiers.items() if copier == self._rank]
        new = [file.path for file in plan.new if file.writer == self._rank]
        self._images = {path: self._image(self._members[path]) for path in (*new, *unchanged)}
        self._unchanged = [self._previous.files[path] for path in unchanged] if self._previous else []
        self._rank_file = file_format.dump_rank(
            RankState(self._snapshot.entries, self._snapshot.generators, self.records)
        )
        pieces = (piece for image in self._images.values() for piece in image.pieces())
        return len(self._rank_file) + sum(map(len, pieces))

    def write(
        self, store: ObjectStore, uuid: str, original: transfer.Original | None = None
    ) -> list[FileEntry]:
        """Store this rank's files durably. Unchanged ones are copied from `original` where possible."""
        images = dict(self._images)
        done = transfer.copy_unchanged(store, original, uuid, self._unchanged)
        for entry in done:
            del images[entry.path]
        if (folder := store.local_path(uuid)) is not None:
            large = [path for path, image in images.items() if direct.suits(image)]
            done += direct.write(folder, {path: images.pop(path) for path in large})
        sources = {path: image.pieces() for path, image in images.items()}
        sources[file_format.rank_file(self._rank)] = [self._rank_file]
        # This upload also syncs the folder.
        return [*done, *transfer.upload(store, uuid, sources)]

    def _compare_with(self, previous: Previous) -> tuple[list[FileEntry], set[int]]:
        """The previous files in which nothing has changed, and all slots that have not changed."""
        unclaimed: dict[object, list[int]] = collections.defaultdict(list)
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
