"""Files that a script still has open when they are stored."""

import contextlib
import fcntl
import gc
import io
import os
import pathlib
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# These write their ending when they are closed. An earlier one may write through a later one.
_ARCHIVES = ("tarfile.TarFile", "zipfile.ZipFile", "gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")


class _Watched(NamedTuple):
    path: pathlib.Path
    descriptor: int  # our own, since the file may be removed
    version: tuple[int, int]


class OpenFiles:
    """Completes the files that a `store_path` block left open, and notices if they are written to later."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []

    def complete(self, paths: Iterable[pathlib.Path]) -> None:
        still_open = _open_for_writing(paths)
        _flush(still_open, close_archives=True)
        for path in _open_for_writing(set(still_open.values())).values():
            descriptor = os.open(path, os.O_RDONLY)
            self._watched.append(_Watched(path, descriptor, _version(descriptor)))

    def check(self, *, is_last: bool = False) -> None:
        """Raise if a file has changed since it was stored. A file is watched until the script closes it."""
        if not self._watched:
            return
        writable = _writable_files()
        _flush({fd for each in self._watched for fd in writable.get(_identity(each.descriptor), ())})
        changed = [each.path for each in self._watched if _version(each.descriptor) != each.version]
        for each in list(self._watched):
            if is_last or each.path in changed or _identity(each.descriptor) not in writable:
                self._watched.remove(each)
                os.close(each.descriptor)
        if changed:
            raise RuntimeError(
                f"{changed[0]} was written to after its store_path block had ended, so that checkpoint is "
                "incomplete. Close the file inside the block."
            )


def flush_open_files(paths: Iterable[pathlib.Path]) -> None:
    """Write out what the script has written to these files, but Python still holds."""
    _flush(_open_for_writing(paths))


def _flush(descriptors: Container[int], *, close_archives: bool = False) -> None:
    if not descriptors:
        return
    objects = gc.get_objects()
    buffers = [each for each in objects if type(each) in _BUFFERS and _descriptor(each) in descriptors]
    for buffer in buffers:
        buffer.flush()
    if close_archives:
        kinds = {kind for kind in set(map(type, objects)) if _name(kind) in _ARCHIVES}
        archives = [each for each in objects if type(each) in kinds and _descriptor(each) in descriptors]
        for archive in sorted(archives, key=lambda each: _ARCHIVES.index(_name(type(each)))):
            archive.close()
        for buffer in buffers:
            if not buffer.closed:
                buffer.flush()


def _name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}.{kind.__name__}"


def _descriptor(writer: Any) -> int | None:
    file = getattr(writer, "fp", None) or getattr(writer, "fileobj", None) or writer
    try:
        return int(file.fileno())
    except (ValueError, AttributeError, OSError):  # It is closed, or has no file.
        return None


def _identity(file: int | pathlib.Path) -> tuple[int, int]:
    stat = os.stat(file)
    return stat.st_dev, stat.st_ino


def _version(descriptor: int) -> tuple[int, int]:
    stat = os.stat(descriptor)
    return stat.st_size, stat.st_mtime_ns


def _open_for_writing(paths: Iterable[pathlib.Path]) -> dict[int, pathlib.Path]:
    writable = _writable_files()
    return {descriptor: path for path in paths for descriptor in writable.get(_identity(path), ())}


def _writable_files() -> dict[tuple[int, int], list[int]]:
    """Map the device and inode of each file that is open for writing to its descriptors."""
    found: dict[tuple[int, int], list[int]] = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # Another thread may have closed it.
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                found.setdefault(_identity(descriptor), []).append(descriptor)
    return found
