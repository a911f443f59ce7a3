"""Parsing a saved state's files. `checkpoint/read.py` fetches and verifies them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from determined_lite._internal.state import arrays, file_format, safetensors
from determined_lite._internal.state.file_format import Index, RankState, TensorRecord
from determined_lite._internal.storage.transfer import FileEntry


class Files(Protocol):
    """The verified contents of one checkpoint's files."""

    name: str

    def read(self, entry: FileEntry) -> bytes: ...

    def map(self, entries: Sequence[FileEntry]) -> list[memoryview]: ...


class Reader:
    """Reads one checkpoint on one rank. The arrays from `view` are valid until `close`."""

    def __init__(self, files: Files, index: Index) -> None:
        self.index = index
        self.name = files.name
        self._files = files
        self._ranks: dict[int, RankState] = {}
        self._contents: dict[str, tuple[memoryview, dict[str, tuple[int, int]]]] = {}

    def rank(self, rank: int) -> RankState:
        if rank not in self._ranks:
            path = file_format.rank_file(rank)
            data = self._files.read(self.index.files[path])
            with file_format.parsing(path, self.name):
                self._ranks[rank] = file_format.parse_rank(data, self.index)
        return self._ranks[rank]

    def fetch(self, records: Iterable[TensorRecord]) -> None:
        """Open the files that hold `records`."""
        records = list(records)
        entries = [self.index.files[path] for path in dict.fromkeys(record.file for record in records)]
        for entry, content in zip(entries, self._files.map(entries), strict=True):
            with file_format.parsing(entry.path, self.name):
                self._contents[entry.path] = (content, safetensors.locate(content))
        with file_format.parsing("A tensor file", self.name):
            for file, name, dtype, shape, _ in records:
                if self._contents[file][1][name][1] != math.prod(shape) * arrays.item_size(dtype):
                    raise ValueError(f"{name} in {file} has the wrong size")

    def view(self, record: TensorRecord) -> Any:
        content, places = self._contents[record.file]
        offset, size = places[record.name]
        return arrays.view(content, offset, record.dtype, record.shape, size)

    def close(self) -> None:
        self._contents.clear()
