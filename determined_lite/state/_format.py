"""The JSON files of a saved state."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite.storage._store import check_key
from determined_lite.storage._transfer import FileEntry

VERSION = 1
INDEX_FILE = "state.json"


class Index(NamedTuple):
    steps_completed: int
    world_size: int
    files: dict[str, FileEntry]  # with their digests, so that a downloaded copy can be verified too


class TensorRecord(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str | None  # taken only where tensors are compared between ranks or saves


class RankState(NamedTuple):
    entries: dict[str, dict[str, Any]]
    generators: Any
    tensors: Sequence[TensorRecord]


def rank_file(rank: int) -> str:
    return f"rank-{rank}.json"


@contextlib.contextmanager
def parsing(file: str, checkpoint: str) -> Iterator[None]:
    """Report content that is not as we write it as damage."""
    try:
        yield
    except errors.Error:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, RecursionError) as error:
        raise errors.CheckpointCorrupt(f"{file} of checkpoint {checkpoint} is damaged: {error!r}") from error


def dump_index(index: Index) -> bytes:
    files = {file.path: {"size": file.size, "xxh3_128": file.digest} for file in index.files.values()}
    return _dump({"format": VERSION, **index._asdict(), "files": files})


def parse_index(data: bytes, checkpoint: str) -> Index:
    with parsing(INDEX_FILE, checkpoint):
        content = json.loads(data)
        if content["format"] > VERSION:
            raise errors.NewerFormat(
                f"Checkpoint {checkpoint} has state format {content['format']}, and this release reads up to "
                f"{VERSION}. Upgrade determined-lite."
            )
        files = {
            path: FileEntry(check_key(path), int(file["size"]), str(file["xxh3_128"]))
            for path, file in content["files"].items()
        }
        index = Index(int(content["steps_completed"]), int(content["world_size"]), files)
        if index.world_size < 1 or not all(rank_file(rank) in files for rank in range(index.world_size)):
            raise ValueError("a rank's file is not listed")
        return index


def dump_rank(state: RankState) -> bytes:
    return _dump(state._asdict())


def parse_rank(data: bytes, index: Index) -> RankState:
    """Call it under `parsing`."""
    content = json.loads(data)
    tensors = [
        TensorRecord(index.files[file].path, name, str(dtype), tuple(shape), digest)
        for file, name, dtype, shape, digest in content["tensors"]
    ]
    return RankState(dict(content["entries"]), content["generators"], tensors)


def _dump(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
