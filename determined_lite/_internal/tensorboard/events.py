"""The event file format: `Event` messages, each framed by its length and two checksums."""

import functools
import math
import pathlib
import struct
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from determined_lite._internal.util import secrets

# About as much of an event file as we hold in memory, or send as one part.
CHUNK_SIZE = 8 << 20

_HEAD = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")


class Chunk(NamedTuple):
    records: list[bytes]
    end: int
    damaged: bool  # the bytes after `end` are invalid, and not just incomplete


@functools.cache
def _protos() -> Any:
    from tensorboard.compat.proto import event_pb2

    return event_pb2


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    import google_crc32c

    function: Callable[[bytes], int] = google_crc32c.value
    return function


def _checksum(data: bytes) -> int:
    crc = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _frame(event: Any) -> bytes:
    return _frame_bytes(event.SerializeToString())


def _frame_bytes(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join((length, _CHECKSUM.pack(_checksum(length)), data, _CHECKSUM.pack(_checksum(data))))


def is_event_file(path: pathlib.PurePath) -> bool:
    return "tfevents" in path.name


def fingerprint(path: pathlib.Path) -> bytes:
    """The first record's head and its time, which tell a file from a later one of the same name."""
    with path.open("rb") as file:
        return file.read(_HEAD.size + 9)


def header(version: int = 2) -> bytes:
    return _frame(_protos().Event(wall_time=time.time(), file_version=f"brain.Event:{version}"))


def restart_marker(step: int) -> bytes:
    """Makes loaders forget every point from `step` on."""
    protos = _protos()
    start = protos.SessionLog(status=protos.SessionLog.START)
    # It is written twice, because the Python server ignores a run's first marker.
    return 2 * _frame(protos.Event(wall_time=time.time(), step=step, session_log=start))


def replacing(record: bytes, step: int) -> bytes:
    """`record`, wrapped so that loaders first forget the points of its own tags from `step` on.

    The default loader does that for any record. The Python ones do it only in a version 1 file,
    on meeting a step below the one before.
    """
    later = _protos().Event(wall_time=time.time(), step=step + 1, summary={})
    return header(1) + _frame(later) + record + header()


def without_secrets(record: bytes) -> bytes:
    """Overwrite known secrets with as many stars, so that the lengths inside the event stay right."""
    data = original = record[_HEAD.size : -_CHECKSUM.size]
    for secret in (text.encode(errors="replace") for text in secrets.known()):
        data = data.replace(secret, b"*" * len(secret))
    return record if data == original else _frame_bytes(data)


def scalars(wall_time: float, step: int, values: Iterable[tuple[str, float]]) -> bytes:
    event = _protos().Event(wall_time=wall_time, step=step)
    add = event.summary.value.add
    for tag, number in values:
        value = add()
        try:
            value.tag = tag
        except ValueError:  # Lone surrogates, as in a name made from a file's.
            value.tag = tag.encode(errors="backslashreplace").decode()
        try:
            value.simple_value = number
        except (OverflowError, TypeError):  # An integer beyond any float.
            value.simple_value = math.inf if number > 0 else -math.inf
    return _frame(event)


def summary(wall_time: float, step: int, value: dict[str, Any]) -> bytes:
    """`value` has the fields of a `Summary.Value`."""
    return _frame(_protos().Event(wall_time=wall_time, step=step, summary={"value": [value]}))


def parse(record: bytes) -> Any:
    """The record's `Event`, or None if it is damaged."""
    from google.protobuf.message import DecodeError

    data = record[_HEAD.size : -_CHECKSUM.size]
    if not record.endswith(_CHECKSUM.pack(_checksum(data))):
        return None
    try:
        return _protos().Event.FromString(data)
    except DecodeError:
        return None


def read_chunk(path: pathlib.Path, start: int, stop: int) -> Chunk:
    """The first whole records between two offsets. One that is still being written is left for later."""
    records: list[bytes] = []
    end = start
    with path.open("rb") as file:
        file.seek(start)
        while end - start < CHUNK_SIZE and end < stop and len(head := file.read(_HEAD.size)) == _HEAD.size:
            length, checksum = _HEAD.unpack(head)
            if checksum != _checksum(head[: _LENGTH.size]):
                return Chunk(records, end, damaged=True)
            size = _HEAD.size + length + _CHECKSUM.size
            if end + size > stop or len(record := head + file.read(size - _HEAD.size)) < size:
                break
            records.append(record)
            end += size
    return Chunk(records, end, damaged=False)
