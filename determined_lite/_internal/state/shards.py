"""DTensors: where a rank's shard lies in the whole, and which saved shards make it up."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.state import kinds
from determined_lite._internal.state.tree import Unsupported


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


def local(tensor: Any) -> Any:
    """The part of a tensor that this rank holds, in the same memory."""
    if not kinds.is_dtensor(tensor):
        return tensor
    with kinds.import_torch().no_grad():
        return tensor.to_local()


def box(dtensor: Any) -> Box:
    (chunk,) = dtensor.__create_chunk_list__()
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def describe(dtensor: Any) -> dict[str, Any]:
    if any(placement.is_partial() for placement in dtensor.placements):
        raise Unsupported("a DTensor with a Partial placement", "Redistribute it to Shard or Replicate.")
    return {
        "shape": list(dtensor.shape),
        "offset": list(box(dtensor).offset),
        "placements": [getattr(placement, "dim", None) for placement in dtensor.placements],
    }


def empty(shape: tuple[int, ...], dtype: str, like: Any, saved_placements: Sequence[int | None]) -> Any:
    """Make a DTensor on the mesh of `like`.

    It takes the placements of `like` if their shapes agree, and else the saved ones.
    """
    torch = kinds.import_torch()
    if shape == tuple(like.shape):
        return torch.empty_like(like, dtype=kinds.torch_dtype(dtype))
    from torch.distributed import tensor

    if len(saved_placements) != like.device_mesh.ndim:
        saved_placements = [None] * like.device_mesh.ndim
    placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in saved_placements]
    return tensor.empty(
        shape, dtype=kinds.torch_dtype(dtype), device_mesh=like.device_mesh, placements=placements
    )


def overlaps(shape: tuple[int, ...], saved: Sequence[Box], wanted: Box) -> Iterator[tuple[int, Box, Box]]:
    """For each saved shard that `wanted` needs: its index, the part to read, and where that goes."""
    import torch
    from torch.distributed.checkpoint import metadata, planner_helpers

    def chunk(box: Box) -> metadata.ChunkStorageMetadata:
        return metadata.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.shape))

    whole = metadata.TensorStorageMetadata(
        metadata.TensorProperties(), torch.Size(shape), [chunk(box) for box in saved]
    )
    for item in planner_helpers.create_read_items_for_chunk_list("", whole, [chunk(wanted)]):
        assert item.storage_index.index is not None
        lengths = tuple(item.lengths)
        source, target = Box(tuple(item.storage_offsets), lengths), Box(tuple(item.dest_offsets), lengths)
        yield item.storage_index.index, source, target
