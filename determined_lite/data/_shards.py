"""Telling whether a stream has the shards that it had when its position was saved."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

_MOST_SIZES = 1000  # Every rank asks for these, and a network file system answers slowly.


class Shards:
    """The shards sorted by name, because a folder's listing may have another order on each machine."""

    def __init__(self, shards: Iterable[Any]) -> None:
        if isinstance(shards, str | bytes | os.PathLike | Mapping) or not isinstance(shards, Iterable):
            raise TypeError("shards must be a list, as in glob.glob('data/*.jsonl').")
        named = sorted(((_name(shard), shard) for shard in shards), key=lambda pair: pair[0])
        if not named:
            raise ValueError("shards is empty. If it comes from a pattern, check the pattern and the folder.")
        self.all = [shard for _, shard in named]
        self.identity = {
            "count": len(named),
            "names": _digest([name for name, _ in named]),
            "files": _digest_of_files(self.all),
        }

    def difference(self, saved: Mapping[str, Any]) -> str | None:
        if saved["count"] != len(self.all):
            return f"The stream has {len(self.all)} shards, and its position was saved with {saved['count']}"
        kind = "files" if saved["files"] and self.identity["files"] else "names"
        if saved[kind] == self.identity[kind]:
            return None
        what = "sizes" if saved["names"] == self.identity["names"] else "names or sizes"
        return f"The stream's shards have other {what} than when its position was saved"


def _name(shard: Any) -> str:
    if isinstance(shard, os.PathLike):
        return os.fsdecode(shard)
    if isinstance(shard, str):
        return _unsigned(shard)
    if isinstance(shard, Mapping):
        return json.dumps(sorted((str(key), _name(value)) for key, value in shard.items()))
    if isinstance(shard, list | tuple):
        return json.dumps([_name(part) for part in shard])
    if dataclasses.is_dataclass(shard) or repr(shard) == object.__repr__(shard):
        fields = getattr(shard, "__dict__", {}).items()
        if plain := {key: value for key, value in fields if isinstance(value, str | int | os.PathLike)}:
            return _name(plain)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(shard))


def _unsigned(name: str) -> str:
    """A signed URL has a new query at each start."""
    is_signed = re.match(r"https?://.*[?&](sig|signature|x-amz-signature|x-goog-signature)=", name, re.I)
    return name.partition("?")[0] if is_signed else name


def _digest_of_files(shards: Sequence[Any]) -> str | None:
    """Files are known by their sizes and their paths below the folder that they share, which may move."""
    if not all(isinstance(shard, str | os.PathLike) for shard in shards):
        return None
    paths = [os.path.abspath(shard) for shard in shards]
    checked = paths[:: -(-len(paths) // _MOST_SIZES)]
    if not all(map(os.path.isfile, checked)):
        return None
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    return _digest([[path[len(folder) :] for path in paths], [os.path.getsize(path) for path in checked]])


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
