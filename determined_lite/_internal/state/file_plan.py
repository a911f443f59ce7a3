"""Which tensors share a file, and which rank stores each file."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from determined_lite._internal.state.staging import Slot
from determined_lite._internal.storage.transfer import FileEntry

_SMALLEST_TARGET = 64 << 10
_USUAL_TARGET = 64 << 20
_MOST_FILES = 256  # roughly, for one rank's state
_FIRST_FILES_IN_FOLDER = 32  # Each costs a flush there, and a mapping at a resume.


class Candidate(NamedTuple):
    """A tensor that has to be written."""

    slot: Slot
    digest: str
    steady: bool  # it will probably be unchanged at the next save


class Offer(NamedTuple):
    """One rank's tensors."""

    unchanged: list[FileEntry]  # the previous checkpoint's files in which no tensor has changed
    candidates: list[Candidate]
    format: int  # the oldest one that describes this rank's entries


class NewFile(NamedTuple):
    path: str
    entry: str
    names: list[str]
    holders: tuple[int, ...]  # the ranks that have all of these tensors
    writer: int


class Plan(NamedTuple):
    new: list[NewFile]
    copiers: dict[str, int]  # for each unchanged file, the rank that has it copied


def plan(offers: Sequence[Offer], *, is_first: bool, in_folder: bool) -> Plan:
    """Store equal tensors once, and spread the work.

    A file holds tensors of one entry and one set of ranks, so nobody reads bytes that it does not
    need. Steady tensors are kept apart, so that later saves can copy their files. A first save makes
    the other files small, since it is not known yet which tensors change.
    """
    sharers: dict[object, tuple[Candidate, list[int]]] = {}
    keepers: dict[str, list[int]] = collections.defaultdict(list)
    for rank, offer in enumerate(offers):
        for candidate in offer.candidates:
            key = (candidate.slot[:4], candidate.digest)
            sharers.setdefault(key, (candidate, []))[1].append(rank)
        for file in offer.unchanged:
            keepers[file.path].append(rank)

    groups: dict[tuple[str, tuple[int, ...], bool], list[Slot]] = collections.defaultdict(list)
    for candidate, ranks in sharers.values():
        groups[candidate.slot.entry, tuple(ranks), candidate.steady].append(candidate.slot)

    largest = max(sum(candidate.slot.size for candidate in offer.candidates) for offer in offers)
    fewest = 1 if not is_first else _FIRST_FILES_IN_FOLDER if in_folder else _MOST_FILES
    files = [
        (sum(slot.size for slot in slots), entry, holders, slots)
        for (entry, holders, steady), members in groups.items()
        for slots in _packed(members, _target_size(largest, max(4 * len(holders), 1 if steady else fewest)))
    ]

    paths = _paths([entry for _, entry, _, _ in files], taken=set(keepers))
    load = [0] * len(offers)
    new = []
    for (size, entry, holders, slots), path in sorted(
        zip(files, paths, strict=True), key=lambda pair: (len(pair[0][2]), -pair[0][0])
    ):
        writer = min(holders, key=load.__getitem__)
        load[writer] += size
        new.append(NewFile(path, entry, [slot.name for slot in slots], holders, writer))
    return Plan(new, {path: ranks[turn % len(ranks)] for turn, (path, ranks) in enumerate(keepers.items())})


def _target_size(total: int, files: int) -> int:
    return max(min(total // files, _USUAL_TARGET), total // _MOST_FILES, _SMALLEST_TARGET)


def _packed(slots: list[Slot], target: int) -> Iterator[list[Slot]]:
    file: list[Slot] = []
    size = 0
    for slot in sorted(slots, key=lambda slot: slot.offset):
        if file and size + slot.size > target:
            yield file
            file, size = [], 0
        file.append(slot)
        size += slot.size
    yield file


def _paths(entries: list[str], taken: set[str]) -> Iterator[str]:
    # Number the files across all entries, because two entries may map to the same file name.
    used = {path.rpartition("-")[2] for path in taken}
    endings = (ending for number in itertools.count() if (ending := f"{number:05}.safetensors") not in used)
    for entry, ending in zip(entries, endings, strict=False):
        yield f"{re.sub(r'[^A-Za-z0-9]+', '_', entry)[:40]}-{ending}"
