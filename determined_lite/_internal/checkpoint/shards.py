"""Pure functions that merge several ranks' files and metadata into one checkpoint."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from determined_lite._internal.storage.transfer import FileEntry


class Offer(NamedTuple):
    origin: int
    paths: list[str]


def merge_metadata(by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Dicts merge at every depth. Any other values under one key must be equal."""
    return _merge(list(enumerate(by_rank)), "metadata")


def _merge(dicts: list[tuple[int, dict[str, Any]]], where: str) -> dict[str, Any]:
    by_key = collections.defaultdict(list)
    for rank, mapping in dicts:
        for key, value in mapping.items():
            by_key[key].append((rank, value))
    merged = {}
    for key, values in by_key.items():
        if all(isinstance(value, dict) for _, value in values):
            merged[key] = _merge(values, f"{where}[{key!r}]")
            continue
        first_rank, merged[key] = values[0]
        for rank, value in values:
            if value != merged[key] and repr(value) != repr(merged[key]):  # repr() makes NaN equal to NaN.
                raise RuntimeError(
                    f"{where}[{key!r}] is {merged[key]!r} on rank {first_rank} but {value!r} on rank {rank}. "
                    "Give the same value on every rank, or a key of its own to each."
                )
    return merged


def contested_paths(offers: Sequence[Offer]) -> list[str]:
    """Return the paths that exist in several copies, whose contents may differ."""
    origins = collections.defaultdict(set)
    for offer in offers:
        for path in offer.paths:
            origins[path].add(offer.origin)
    folders = {path[:end] for path in origins for end, character in enumerate(path) if character == "/"}
    if clashes := sorted(folders & origins.keys()):
        raise RuntimeError(
            f"{clashes[0]!r} is a file on one rank and a folder on another. Rename one of them."
        )
    return [path for path, sources in origins.items() if len(sources) > 1 and not path.endswith("/")]


def check_agreement(by_rank: Sequence[Sequence[FileEntry]]) -> None:
    first: dict[str, tuple[int, FileEntry]] = {}
    for rank, entries in enumerate(by_rank):
        for entry in entries:
            first_rank, first_entry = first.setdefault(entry.path, (rank, entry))
            if entry != first_entry:
                raise RuntimeError(
                    f"Ranks {first_rank} and {rank} both store {entry.path!r}, with different contents. "
                    "Put the rank in the file's name, or write it on one rank only."
                )


def assign(offers: Sequence[Offer]) -> list[list[str]]:
    """For each rank, the paths that it stores. Each goes to the least busy of the ranks that have it."""
    holders = collections.defaultdict(list)
    for rank, offer in enumerate(offers):
        for path in offer.paths:
            holders[path].append(rank)
    shares: list[list[str]] = [[] for _ in offers]
    for path, ranks in holders.items():
        shares[min(ranks, key=lambda rank: len(shares[rank]))].append(path)
    return shares
