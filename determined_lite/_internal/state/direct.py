"""Writing large files from the staging memory to a folder, bypassing the page cache.

Filling the page cache is most of the processor time that a save takes from the training loop.
"""

import errno
import fcntl
import functools
import os
import pathlib
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from determined_lite._internal.storage.parallel import Task, run_all
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.transfer import FileEntry

BLOCK = 4096  # A direct write's address, file position and length are all multiples of it.
WORTHWHILE = 1 << 20

_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_WRITE_SIZE = 16 << 20
_THREADS = 8


class Image(NamedTuple):
    """A file's contents, as a header followed by ranges of the block-aligned staging memory."""

    header: bytes
    memory: memoryview
    runs: list[range]

    def pieces(self) -> list[bytes | memoryview]:
        return [self.header, *(self.memory[run.start : run.stop] for run in self.runs)]


def suits(image: Image) -> bool:
    return bool(_O_DIRECT) and any(len(run) >= WORTHWHILE for run in image.runs)


def write(folder: pathlib.Path, images: Mapping[str, Image]) -> list[FileEntry]:
    """Write and flush the files. The caller syncs the folder."""
    entries = []

    def write_one(path: str) -> None:
        target = folder / path
        with filesystem.explained("write", target), filesystem.swapping(target, sync=True) as file:
            entries.append(FileEntry(path, *_write_image(file.fileno(), images[path])))

    if images:
        with filesystem.explained("write", folder):
            filesystem.make_folder(folder)
        run_all([Task(functools.partial(write_one, path)) for path in images], _THREADS)
    return entries


def _write_image(descriptor: int, image: Image) -> tuple[int, str]:
    digest = xxhash.xxh3_128(image.header)
    _write_all(descriptor, memoryview(image.header))
    position = len(image.header)
    for run in image.runs:
        content = image.memory[run.start : run.stop]
        digest.update(content)
        if len(run) >= WORTHWHILE and (run.start - position) % BLOCK == 0:
            head = -run.start % BLOCK
            _write_all(descriptor, content[:head])
            written = _write_blocks(descriptor, content[head : len(run) - run.stop % BLOCK])
            content = content[head + written :]
        _write_all(descriptor, content)
        position += len(run)
    return position, digest.hexdigest()


def _write_blocks(descriptor: int, blocks: memoryview) -> int:
    """Return the bytes written directly. The count is short if the filesystem refuses direct writes."""
    flags, written = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _O_DIRECT)
        while written < len(blocks):
            written += os.write(descriptor, blocks[written : written + _WRITE_SIZE])
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return written


def _write_all(descriptor: int, content: memoryview) -> None:
    while content:
        content = content[os.write(descriptor, content) :]
