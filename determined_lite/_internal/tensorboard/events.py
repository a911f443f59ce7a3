"""The event file format: `Event` messages, each framed by its length and two checksums.

Headers, markers and scalars are encoded here, because importing the protobuf modules takes longer than all
else that a short run does. Media and other writers' events go through those modules.
"""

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
_DOUBLE, _FLOAT = struct.Struct("<d"), struct.Struct("<f")

# The keys of fields in protobuf's wire format: those of `Event`, and then those of the messages inside it.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = b"\x09", b"\x10", b"\x1a", b"\x2a", b"\x3a"
_VALUE, _TAG, _SIMPLE_VALUE, _STATUS_START = b"\x0a", b"\x0a", b"\x15", b"\x08\x01"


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


def _frame(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join((length, _CHECKSUM.pack(_checksum(length)), data, _CHECKSUM.pack(_checksum(data))))


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _event(wall_time: float, step: int, key: bytes, content: bytes) -> bytes:
    if not -(2**63) <= step < 2**63:
        raise ValueError(f"TensorBoard's steps must fit in 64 bits, and {step} does not.")
    step_field = _STEP + _varint(step % 2**64) if step else b""
    return _frame(
        b"".join((_WALL_TIME, _DOUBLE.pack(wall_time), step_field, key, _varint(len(content)), content))
    )


@functools.lru_cache(4096)
def _scalar_start(tag: str) -> bytes:
    """An entry of `Summary.value`, up to its number."""
    name = tag.encode(errors="backslashreplace")  # A name made from a file's may have lone surrogates.
    fields = _TAG + _varint(len(name)) + name + _SIMPLE_VALUE
    return _VALUE + _varint(len(fields) + _FLOAT.size) + fields


def is_event_file(path: pathlib.PurePath) -> bool:
    return "tfevents" in path.name


def fingerprint(path: pathlib.Path) -> bytes:
    """The first record's head and its time, which tell a file from a later one of the same name."""
    with path.open("rb") as file:
        return file.read(_HEAD.size + 9)


def header(version: int = 2) -> bytes:
    return _event(time.time(), 0, _FILE_VERSION, b"brain.Event:%d" % version)


def restart_marker(step: int) -> bytes:
    """Makes loaders forget every point from `step` on."""
    # It is written twice, because the Python server ignores a run's first marker.
    return 2 * _event(time.time(), step, _SESSION_LOG, _STATUS_START)


def replacing(record: bytes, step: int) -> bytes:
    """`record`, wrapped so that loaders first forget the points of its own tags from `step` on.

    The default loader does that for any record. The Python ones do it only in a version 1 file,
    on meeting a step below the one before.
    """
    return header(1) + _event(time.time(), step + 1, _SUMMARY, b"") + record + header()


def without_secrets(record: bytes) -> bytes:
    """Overwrite known secrets with as many stars, so that the lengths inside the event stay right."""
    data = original = record[_HEAD.size : -_CHECKSUM.size]
    for secret in (text.encode(errors="replace") for text in secrets.known()):
        data = data.replace(secret, b"*" * len(secret))
    return record if data == original else _frame(data)


def scalars(wall_time: float, step: int, values: Iterable[tuple[str, float]]) -> bytes:
    entries = []
    for tag, number in values:
        try:
            packed = _FLOAT.pack(number)
        except (OverflowError, struct.error):  # It is beyond any 32-bit float.
            packed = _FLOAT.pack(math.inf if number > 0 else -math.inf)
        entries.append(_scalar_start(tag) + packed)
    return _event(wall_time, step, _SUMMARY, b"".join(entries))


def summary(wall_time: float, step: int, value: dict[str, Any]) -> bytes:
    """`value` has the fields of a `Summary.Value`."""
    event = _protos().Event(wall_time=wall_time, step=step, summary={"value": [value]})
    return _frame(event.SerializeToString())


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
