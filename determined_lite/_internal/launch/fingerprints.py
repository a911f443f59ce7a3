"""A checkpoint as named values that are equal exactly when the saved contents are.

Equal values need not give equal files: a pickle's bytes depend on which of its strings were one object.
"""

import collections
import json
import mmap
import pathlib
import pickle
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import xxhash

from determined_lite._internal.state import file_format, safetensors, tree
from determined_lite.constants import METADATA_FILE

_LONGEST_LIST = 16  # a longer list of plain values counts as one value
_LONGEST_SHOWN = 40
_PLAIN = (type(None), bool, int, float, str)
_PICKLE_START = b"\x80"


class Fingerprint(NamedTuple):
    digest: str
    shown: str | None = None  # the value itself, if it is short


Fingerprints = dict[str, Fingerprint]


def of_value(value: Any) -> Fingerprint:
    """Compare by `repr`, so that NaN equals NaN, and 0.0 differs from -0.0."""
    text = repr(value)
    return Fingerprint(_digest(text.encode()), text if len(text) <= _LONGEST_SHOWN else None)


def of_state(folder: pathlib.Path) -> Fingerprints:
    """For a checkpoint that `save()` made.

    The global generators are left out: scripts seed only those that they use, and those show in the results.
    """
    index = file_format.parse_index((folder / file_format.INDEX_FILE).read_bytes(), folder.name)
    tensors = {path: _tensor_digests(folder / path) for path in index.files if path.endswith(".safetensors")}
    found: Fingerprints = {}
    for rank in range(index.world_size):
        saved = file_format.parse_rank((folder / file_format.rank_file(rank)).read_bytes(), index)

        def of_tensor(
            node: dict[str, Any], _: tree.Path, saved: file_format.RankState = saved
        ) -> Fingerprint:
            rows = [saved.tensors[n] for n in (node["tensor"], *node.get("sparse", {}).get("indices", ()))]
            return Fingerprint(" ".join(f"{r.dtype} {r.shape} {tensors[r.file][r.name]}" for r in rows))

        where = f" on rank {rank}" if rank else ""
        state = {name: tree.decode(entry["value"], of_tensor) for name, entry in saved.entries.items()}
        found |= {name + where: value for name, value in _flattened(state, "state")}
    return found


def of_files(folder: pathlib.Path) -> Fingerprints:
    """For a checkpoint that the script wrote itself. Its metadata file is not training state."""
    found: Fingerprints = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_file() and name != METADATA_FILE:
            try:
                found |= dict(_flattened(_content(path), name))
            except Exception:  # The file is not in the format that it seemed to have, so hash its bytes.
                with path.open("rb") as file:
                    found[name] = _of_stream(file)
    return found


def _content(path: pathlib.Path) -> Any:
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix == ".safetensors":
        return {name: Fingerprint(digest) for name, digest in _tensor_digests(path).items()}
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        if start == b"PK\3\4":
            return _archive_content(file)
        if start.startswith(_PICKLE_START):
            value = _InertUnpickler(file, lambda key: key).load()
            if not file.read(1):
                return value
            file.seek(0)
        return _of_stream(file)


def _archive_content(file: IO[bytes]) -> Any:
    """The object that `torch.save` stored, or else each member of the archive, as for .npz files."""
    with zipfile.ZipFile(file) as archive:

        def member(name: str) -> Fingerprint:
            with archive.open(name) as content:
                return _of_stream(content)

        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/data.pkl" not in names:
            return {name: member(name) for name in names}
        with archive.open(f"{root}/data.pkl") as content:
            # A storage is named by ("storage", type, key, device, size).
            return _InertUnpickler(content, lambda key: (key[1], member(f"{root}/data/{key[2]}"))).load()


class _InertUnpickler(pickle.Unpickler):
    """Imports and runs nothing: each class and function is replaced by one that records its arguments."""

    def __init__(self, file: IO[bytes], on_reference: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self._on_reference = on_reference

    def persistent_load(self, key: Any) -> Any:
        return self._on_reference(key)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type(name, (_Recorded,), {"__module__": module})


class _Recorded:
    parts: dict[Any, Any]

    def __new__(cls, *arguments: Any, **named: Any) -> "_Recorded":
        recorded = super().__new__(cls)
        recorded.parts = {"__class__": cls, **named, **({"__args__": arguments} if arguments else {})}
        return recorded

    def __setstate__(self, state: Any) -> None:
        self.parts |= state if isinstance(state, dict) else {"__state__": state}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def append(self, value: Any) -> None:
        self.parts.setdefault("__items__", []).append(value)


def _flattened(value: Any, name: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Fingerprint]]:
    if isinstance(value, Fingerprint):
        yield name, value
    elif id(value) in within:
        yield name, of_value(within.index(id(value)))
    elif isinstance(value, _Recorded):
        parts = _flattened(value.parts, name, (*within, id(value)))
        if value.__module__.startswith(("torch._", "numpy")):  # a tensor or array
            yield name, Fingerprint(of_value([part for _, part in parts]).digest)
        else:
            yield from parts
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            label = f"#{place}" if isinstance(key, _Recorded) else repr(key)
            yield from _flattened(item, f"{name}[{label}]", (*within, id(value)))
    elif isinstance(value, set | frozenset):
        yield name, of_value(sorted([part for _, part in _flattened(item, "")] for item in value))
    elif isinstance(value, list | tuple | collections.deque):
        if len(value) > _LONGEST_LIST and all(isinstance(item, _PLAIN) for item in value):
            yield name, of_value(value)
            return
        for place, item in enumerate(value):
            yield from _flattened(item, f"{name}[{place}]", (*within, id(value)))
    else:
        yield name, Fingerprint(_digest(value)) if isinstance(value, bytes | bytearray) else of_value(value)


def _tensor_digests(path: pathlib.Path) -> dict[str, str]:
    with path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    places = safetensors.locate(content)
    return {name: _digest(content[start : start + size]) for name, (start, size) in places.items()}


def _of_stream(file: IO[bytes]) -> Fingerprint:
    digest = xxhash.xxh3_128()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return Fingerprint(digest.hexdigest())


def _digest(content: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)
