"""Writing one entry of a `save()` as a single safetensors file.

Bytes go from the saved files to their places in the new one, a chunk at a time. That needs neither the memory
for a whole tensor nor torch.
"""

import collections
import contextlib
import itertools
import logging
import math
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Located
from determined_lite._internal.query.results.opening import read_save, saved_entry
from determined_lite._internal.state import file_format, safetensors, tree
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.handlers.restore import listed
from determined_lite._internal.state.reader import Reader
from determined_lite._internal.state.saved import SavedEntry, SavedTensor
from determined_lite._internal.state.shards import Box
from determined_lite._internal.state.staging import Slot
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.store import TEMPORARY_PREFIX, ObjectStore
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.stores.parts import CHUNK_SIZE

logger = logging.getLogger(__name__)

FILE_NAME = "model.safetensors"


class Exported(NamedTuple):
    uuid: str
    steps_completed: int
    path: pathlib.Path
    tensors: int
    size: int


class _Tensor(NamedTuple):
    path: tree.Path
    dtype: str
    shape: tuple[int, ...]
    item_size: int
    shards: dict[Box, TensorRecord]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size


def export(store: ObjectStore, typed: str, folder: pathlib.Path, entry: str, *, overwrite: bool) -> Exported:
    path = folder / FILE_NAME
    if not overwrite and os.path.lexists(path):
        raise errors.Error(f"{path} exists. Choose another folder, or give --overwrite.")

    def write(checkpoint: Located, reader: Reader) -> Exported:
        tensors = _tensors(saved_entry(reader, entry))
        first_file = next((it.file for each in tensors.values() for it in each.shards.values()), "")
        original = checkpoint.store.local_path(f"{reader.name}/{first_file}")
        with filesystem.explained("write", path), filesystem.replacing(path, copy_of=original) as file:
            _write(checkpoint, reader, tensors, file, folder)
        return Exported(reader.name, reader.index.steps_completed, path, len(tensors), path.stat().st_size)

    return read_save(store, typed, write, whole=False)


def _tensors(entry: SavedEntry) -> dict[str, _Tensor]:
    """The entry's tensors on all ranks, by key. A tied tensor is there under each of its keys."""
    tensors: dict[str, _Tensor] = {}
    differing = set()
    for saved in (tensor for each in entry.on_all_ranks for tensor in each.tensors):
        key = _key(saved.path) or entry.name
        new = _Tensor(saved.path, saved.record.dtype, saved.shape, _item_size(entry, key, saved), {})
        tensor = tensors.setdefault(key, new)
        if tensor._replace(shards={}) != new:
            raise _refusal(entry, f"has different tensors under the key {key!r}")
        if tensor.shards.setdefault(saved.box, saved.record).digest != saved.record.digest:
            differing.add(key)
    if not tensors:
        raise _refusal(entry, "holds no tensors")
    for key, tensor in tensors.items():
        if sum(math.prod(box.shape) for box in tensor.shards) != math.prod(tensor.shape):
            raise _refusal(entry, f"lacks some shards of {key!r}")
    if differing:
        logger.warning(
            "The ranks saved different values for %s. The first rank's are used.", listed(differing)
        )
    if others := [_key(path) for path in _other_values(entry.preview, ())]:
        logger.warning("Left out, because safetensors holds only tensors: %s.", listed(others))
    return tensors


def _key(path: tree.Path) -> str:
    # Format 1 kept the prefix that torch.compile gives to an inner module.
    return ".".join(part for key in path for part in str(key).split(".") if part != "_orig_mod")


def _item_size(entry: SavedEntry, key: str, saved: SavedTensor) -> int:
    size = safetensors.item_size(saved.record.dtype)
    if size is None or saved.indices or "prng" in saved.node:
        kind = saved.record.dtype if size is None else "sparse" if saved.indices else "a PRNG key"
        raise _refusal(entry, f"has {key!r}, which is {kind}, and safetensors cannot describe that")
    return size


def _other_values(value: Any, path: tree.Path) -> Iterator[tree.Path]:
    if value is None or isinstance(value, SavedTensor):
        return
    if children := tree.children(value):
        for key, child in children.items():
            yield from _other_values(child, (*path, key))
    else:
        yield path


def _refusal(entry: SavedEntry, problem: str) -> errors.StateMismatch:
    return errors.StateMismatch(
        f"Entry {entry.name!r} of checkpoint {entry.reader.name} {problem}. Choose another with --entry, or "
        "read it with determined_lite.load()."
    )


def _write(
    checkpoint: Located, reader: Reader, tensors: dict[str, _Tensor], file: BinaryIO, folder: pathlib.Path
) -> None:
    # With the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].item_size)
    start = file.write(
        safetensors.header(Slot("", key, it.dtype, it.shape, 0, it.size) for key, it in ordered)
    )
    by_file = collections.defaultdict(list)
    for _, tensor in ordered:
        for box, record in tensor.shards.items():
            by_file[record.file].append((record, box, tensor, start))
        start += tensor.size
    for path, shards in by_file.items():
        with _verified(checkpoint, reader.index.files[path], folder) as source:
            with file_format.parsing(path, reader.name):
                places = safetensors.locate_in(source)
            for record, box, tensor, start in shards:
                with file_format.parsing(path, reader.name):
                    offset, size = places[record.name]
                    _check_shard(record, box, tensor, size)
                source.seek(offset)
                for position, length in _runs(box, tensor):
                    file.seek(start + position)
                    _copy(source, file, length)


def _check_shard(record: TensorRecord, box: Box, tensor: _Tensor, size: int) -> None:
    edges = zip(box.offset, box.shape, tensor.shape, strict=True)
    is_inside = all(0 <= offset <= whole - length for offset, length, whole in edges)
    if size != math.prod(box.shape) * tensor.item_size or (size and not is_inside):
        raise ValueError(f"{record.name} has the wrong size")


@contextlib.contextmanager
def _verified(checkpoint: Located, entry: transfer.FileEntry, folder: pathlib.Path) -> Iterator[BinaryIO]:
    store, uuid = checkpoint.store, checkpoint.manifest.uuid
    with contextlib.ExitStack() as stack:
        if (home := store.local_path(uuid)) is None:
            # The system's temporary folder may be held in memory.
            home = pathlib.Path(
                stack.enter_context(tempfile.TemporaryDirectory("", TEMPORARY_PREFIX, folder))
            )
            transfer.download(store, uuid, [entry], home)
        else:
            transfer.verify(store, uuid, [entry])
        with filesystem.explained("read", home / entry.path):
            source = stack.enter_context((home / entry.path).open("rb"))
        yield source


def _runs(box: Box, tensor: _Tensor) -> Iterator[tuple[int, int]]:
    """The position and length of each stretch of the whole tensor's bytes that a shard fills, in order."""
    if not math.prod(box.shape):
        return
    shape = tensor.shape
    split = max((axis for axis, length in enumerate(box.shape) if length != shape[axis]), default=0)
    strides = [math.prod(shape[axis + 1 :]) * tensor.item_size for axis in range(len(shape))]
    corner = sum(offset * stride for offset, stride in zip(box.offset, strides, strict=True))
    length = math.prod(box.shape[split:]) * tensor.item_size
    for indices in itertools.product(*map(range, box.shape[:split])):
        yield corner + sum(index * stride for index, stride in zip(indices, strides, strict=False)), length


def _copy(source: BinaryIO, target: BinaryIO, length: int) -> None:
    while length:
        if not (chunk := source.read(min(length, CHUNK_SIZE))):
            raise errors.CheckpointCorrupt(f"{source.name} shrank while it was being read")
        length -= target.write(chunk)
