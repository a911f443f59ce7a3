"""Describes saved tensors before their data is read, and loads them into live tensors."""

import dataclasses
import functools
import math
from typing import Any

from determined_lite import errors
from determined_lite._internal.state import arrays, file_format, kinds, shards, tree
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.reader import Reader
from determined_lite._internal.state.shards import Box
from determined_lite._internal.state.tree import Path


@dataclasses.dataclass(eq=False, slots=True)
class SavedTensor:
    """A tensor or array in a saved value, whose data has not been read."""

    path: Path
    record: TensorRecord
    node: dict[str, Any]
    shape: tuple[int, ...]  # of the whole tensor, where the record is a shard
    box: Box  # the record's place in the whole

    @classmethod
    def of(cls, node: dict[str, Any], path: Path, record: TensorRecord) -> "SavedTensor":
        if shard := node.get("shard"):
            return cls(path, record, node, tuple(shard["shape"]), Box(tuple(shard["offset"]), record.shape))
        return cls(path, record, node, record.shape, Box((0,) * len(record.shape), record.shape))


class SavedEntry:
    """What one rank saved under one name: its `value`, or the `extra` that its handler added."""

    def __init__(self, reader: Reader, rank: int, name: str, part: str = "value") -> None:
        self.reader, self.name, self._rank, self._part = reader, name, rank, part
        self.tensors: list[SavedTensor] = []
        state = reader.rank(rank)

        def describe(node: dict[str, Any], path: Path) -> SavedTensor:
            if node["tensor"] < 0:
                raise IndexError(f"there is no tensor {node['tensor']}")
            self.tensors.append(SavedTensor.of(node, path, state.tensors[node["tensor"]]))
            return self.tensors[-1]

        with file_format.parsing(file_format.rank_file(rank), reader.name):
            self.content = state.entries[name]
            self._tree = self.content.get(part) if part == "extra" else self.content[part]
            self.preview = tree.decode(self._tree, describe)

    def value(self, tensors: list[Any]) -> Any:
        """The saved value, given a replacement for each of `self.tensors`."""
        replacements = iter(tensors)
        return tree.decode(self._tree, lambda *_: next(replacements))

    @functools.cached_property
    def extra(self) -> "SavedEntry":
        """Its `preview` is None if the handler added nothing."""
        return SavedEntry(self.reader, self._rank, self.name, "extra")

    @functools.cached_property
    def on_all_ranks(self) -> list["SavedEntry"]:
        ranks = range(self.reader.index.world_size)
        return [
            SavedEntry(self.reader, r, self.name, self._part)
            for r in ranks
            if self.name in self.reader.rank(r).entries
        ]


class TensorLoad:
    """Loads a saved tensor into `into`, or else into a new tensor on the device or mesh of `like`."""

    def __init__(self, entry: SavedEntry, saved: SavedTensor, *, into: Any = None, like: Any = None) -> None:
        self._reader, self._saved = entry.reader, saved
        self._like = like
        if into is None and kinds.is_dtensor(like) and arrays.for_dtype(saved.record.dtype) is arrays.TORCH:
            shard = saved.node.get("shard")
            if shard or (saved.shape == like.shape and saved.path[-1:] != ("step",)):
                into = shards.empty(
                    saved.shape, saved.record.dtype, like, shard["placements"] if shard else ()
                )
        self._into = into
        # This stays None if the record is exactly the part that this rank needs.
        self._parts: list[tuple[TensorRecord, Box, Box]] | None = None
        wanted = shards.box(into) if kinds.is_dtensor(into) else Box((0,) * len(saved.shape), saved.shape)
        if wanted != saved.box:
            self._parts = _gather(entry, saved, wanted)

    def records(self) -> list[TensorRecord]:
        return [self._saved.record] if self._parts is None else [record for record, _, _ in self._parts]

    def run(self, *, borrow: bool = False) -> Any:
        """With `borrow`, the result may be the file's own memory. Call it with gradients off."""
        record = self._saved.record
        if borrow and self._into is None and self._parts is None:
            return self._reader.view(record)
        handler, result = arrays.for_dtype(record.dtype), self._into
        if result is None:
            result = handler.empty(record.dtype, self._saved.shape, self._saved.node, self._like)
        if self._parts is None:
            handler.copy(result, self._reader.view(record))
        else:
            for record, source, target in self._parts:
                handler.copy(
                    shards.local(result)[target.slices()], self._reader.view(record)[source.slices()]
                )
        return result


def _gather(entry: SavedEntry, saved: SavedTensor, wanted: Box) -> list[tuple[TensorRecord, Box, Box]]:
    if not math.prod(wanted.shape):
        return []
    records = {saved.box: saved.record}
    if saved.box.shape != saved.shape:
        for other in entry.on_all_ranks:
            shard = tree.find(other.preview, saved.path)
            if isinstance(shard, SavedTensor) and shard.shape == saved.shape:
                records.setdefault(shard.box, shard.record)
    boxes = [box for box in records if math.prod(box.shape)]
    parts = [
        (records[boxes[i]], source, target)
        for i, source, target in shards.overlaps(saved.shape, boxes, wanted)
    ]
    if sum(math.prod(target.shape) for _, _, target in parts) != math.prod(wanted.shape):
        raise errors.StateMismatch(
            f"The shards of {tree.show((entry.name, *saved.path))} in checkpoint {entry.reader.name} do not "
            "make up one tensor. Every rank that holds a shard must save it under the same name."
        )
    return parts
