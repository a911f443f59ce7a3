"""Describes saved tensors before their data is read, and loads them into live tensors."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from determined_lite import errors
from determined_lite._internal.state import arrays, file_format, jax_arrays, kinds, shards, sparse, tree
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
    indices: Sequence[TensorRecord] = ()  # of a sparse tensor, whose record holds the values

    @classmethod
    def of(cls, node: dict[str, Any], path: Path, records: Sequence[TensorRecord]) -> "SavedTensor":
        record = _row(records, node["tensor"])
        if described := node.get("sparse"):
            sparse.check(described)
            shape, indices = tuple(described["shape"]), [_row(records, n) for n in described["indices"]]
            return cls(path, record, node, shape, Box((0,) * len(shape), shape), indices)
        if shard := node.get("shard"):
            return cls(path, record, node, tuple(shard["shape"]), Box(tuple(shard["offset"]), record.shape))
        shape = tuple(node.get("shape", record.shape))  # The data of PRNG keys has one more dimension.
        return cls(path, record, node, shape, Box((0,) * len(shape), shape))


def _row(records: Sequence[TensorRecord], number: int) -> TensorRecord:
    if number < 0:
        raise IndexError(f"there is no tensor {number}")
    return records[number]


class SavedEntry:
    """What one rank saved under one name: its `value`, its handler's `extra`, or its `gradients`."""

    def __init__(
        self,
        reader: Reader,
        rank: int,
        name: str,
        part: str = "value",
        on_instance: tree.OnInstance = tree.without_class,
    ) -> None:
        self.reader, self.name, self._rank, self._part = reader, name, rank, part
        self._on_instance = on_instance
        self.tensors: list[SavedTensor] = []
        state = reader.rank(rank)

        def describe(node: dict[str, Any], path: Path) -> SavedTensor:
            self.tensors.append(SavedTensor.of(node, path, state.tensors))
            return self.tensors[-1]

        with file_format.parsing(file_format.rank_file(rank), reader.name):
            self.content = state.entries[name]
            self._tree = self.content[part] if part == "value" else self.content.get(part)
            self.preview = tree.decode(self._tree, describe, on_instance)

    def with_classes(self, on_instance: tree.OnInstance) -> "SavedEntry":
        """The same entry, with real dataclasses, named tuples and enums."""
        if self.reader.index.format == file_format.FIRST_FORMAT:
            return self
        return SavedEntry(self.reader, self._rank, self.name, self._part, on_instance)

    def value(self, tensors: list[Any]) -> Any:
        """The saved value, given a replacement for each of `self.tensors`."""
        replacements = iter(tensors)
        return tree.decode(self._tree, lambda *_: next(replacements), self._on_instance)

    @functools.cached_property
    def extra(self) -> "SavedEntry":
        """Its `preview` is None if the handler added nothing."""
        return SavedEntry(self.reader, self._rank, self.name, "extra", self._on_instance)

    @functools.cached_property
    def gradients(self) -> "SavedEntry":
        """Those of parameters that are in no optimizer of the state."""
        return SavedEntry(self.reader, self._rank, self.name, "gradients")

    @functools.cached_property
    def on_all_ranks(self) -> list["SavedEntry"]:
        ranks = range(self.reader.index.world_size)
        return [
            SavedEntry(self.reader, r, self.name, self._part, self._on_instance)
            for r in ranks
            if self.name in self.reader.rank(r).entries
        ]


class TensorLoad:
    """Loads a saved tensor into `into`, or else into a new tensor on the device or mesh of `like`.

    A new tensor has the saved element type, unless `dtype` names another.
    """

    def __init__(
        self, entry: SavedEntry, saved: SavedTensor, *, into: Any = None, like: Any = None, dtype: str = ""
    ) -> None:
        self._reader, self._saved = entry.reader, saved
        self._like, self._dtype = like, dtype or saved.record.dtype
        if arrays.for_dtype(self._dtype) is arrays.JAX:
            with file_format.parsing("A tensor's type", entry.reader.name):
                jax_arrays.check_dtype(arrays.JAX.dtype(self._dtype))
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
        if self._parts is None:
            return [self._saved.record, *self._saved.indices]
        return [record for record, _, _ in self._parts]

    def run(self, *, borrow: bool = False) -> Any:
        """With `borrow`, the result may be the file's own memory. Call it with gradients off."""
        record = self._saved.record
        if self._saved.indices:
            return self._run_sparse(borrow)
        if borrow and self._into is None and self._parts is None:
            return self._reader.view(record)
        handler, result = arrays.for_dtype(record.dtype), self._into
        if result is None:
            shape = record.shape if self._parts is None else self._saved.shape
            result = handler.empty(self._dtype, shape, self._saved.node, self._like)
        if self._parts is None:
            handler.copy(result, self._reader.view(record))
        else:
            for record, source, target in self._parts:
                handler.copy(
                    shards.local(result)[target.slices()], self._reader.view(record)[source.slices()]
                )
        return handler.finish(result, self._saved.node, self._like) if self._into is None else result

    def _run_sparse(self, borrow: bool) -> Any:
        record, node = self._saved.record, self._saved.node
        values = arrays.TORCH.empty(record.dtype, record.shape, node, self._like)
        values.copy_(self._reader.view(record))
        result = sparse.join(values, [*map(self._reader.view, self._saved.indices)], node["sparse"])
        if borrow:  # The module will copy the result into its own tensor.
            sparse.make_room(self._like, result)
        if self._into is None:
            return arrays.TORCH.finish(result, node, self._like)
        arrays.TORCH.copy(self._into, result)
        return self._into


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
