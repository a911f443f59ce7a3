"""The JSON files of a saved state."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.storage.store import check_key
from determined_lite._internal.storage.transfer import FileEntry

FIRST_FORMAT, NEWEST_FORMAT = 1, 2
INDEX_FILE = "state.json"

_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    StopIteration,
    RecursionError,
)


class Index(NamedTuple):
    steps_completed: int
    world_size: int
    files: dict[str, FileEntry]  # with their digests, so that a downloaded copy can be verified too
    format: int


class TensorRecord(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str | None  # the first release took it only with a bucket or several ranks


class RankState(NamedTuple):
    entries: dict[str, dict[str, Any]]
    generators: Any
    tensors: Sequence[TensorRecord]


def rank_file(rank: int) -> str:
    return f"rank-{rank}.json"


def format_of(entries: Iterable[dict[str, Any]]) -> int:
    """The oldest format that describes these entries. One that format 1 cannot describe has a `format`."""
    return max((entry.get("format", FIRST_FORMAT) for entry in entries), default=FIRST_FORMAT)


@contextlib.contextmanager
def parsing(file: str, checkpoint: str) -> Iterator[None]:
    """Turn errors from parsing malformed content into `CheckpointCorrupt`."""
    try:
        yield
    except errors.Error:
        raise
    except _MALFORMED as error:
        raise errors.CheckpointCorrupt(f"{file} of checkpoint {checkpoint} is damaged: {error!r}") from error


def dump_index(index: Index) -> bytes:
    files = {file.path: {"size": file.size, "xxh3_128": file.digest} for file in index.files.values()}
    return _dump({"format": index.format, **index._asdict(), "files": files})


def parse_index(data: bytes, checkpoint: str) -> Index:
    with parsing(INDEX_FILE, checkpoint):
        content = json.loads(data)
        if content["format"] > NEWEST_FORMAT:
            raise errors.NewerFormat(
                f"Checkpoint {checkpoint} has state format {content['format']}, and this release reads up to "
                f"{NEWEST_FORMAT}. Upgrade determined-lite."
            )
        files = {
            path: FileEntry(check_key(path), _count(file["size"]), str(file["xxh3_128"]))
            for path, file in content["files"].items()
        }
        step, world_size = _count(content["steps_completed"]), _count(content["world_size"])
        index = Index(step, world_size, files, content["format"])
        if index.world_size < 1 or not all(rank_file(rank) in files for rank in range(index.world_size)):
            raise ValueError("a rank's file is not listed")
        return index


def dump_rank(state: RankState) -> bytes:
    return _dump(state._asdict())


def parse_rank(data: bytes, index: Index) -> RankState:
    """Call this inside `parsing`."""
    content = json.loads(data)
    tensors = [
        TensorRecord(index.files[file].path, str(name), str(dtype), tuple(map(_count, shape)), digest)
        for file, name, dtype, shape, digest in content["tensors"]
    ]
    if not all(isinstance(tensor.digest, str | None) for tensor in tensors):
        raise ValueError("a tensor's digest is no text")
    entries = dict(content["entries"])
    for entry in entries.values():
        if "frozen" in entry:
            entry["frozen"] = [*map(_count, entry["frozen"])]
            entry["gradient"] = None if entry["gradient"] is None else _count(entry["gradient"])
        if entry.get("parameters") is not None:
            entry["parameters"] = [[*group] for group in entry["parameters"]]
    return RankState(entries, content["generators"], tensors)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.100} is no count")
    return value


def _dump(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":"), allow_nan=False, check_circular=False).encode()
