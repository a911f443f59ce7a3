"""Writes and parses safetensors headers, so that tensor data can be written and read without copies."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

from determined_lite._internal.state.staging import Slot

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_AS_TORCH = re.compile(r"^(jax|ml_dtypes)\.")  # These name their types as torch does.
# Other types are stored as bytes, because some supported release of safetensors does not know them.
_CODES = {
    name: code
    for code, *names in [
        ("BOOL", "torch.bool", "|b1"),
        ("U8", "torch.uint8", "|u1"),
        ("I8", "torch.int8", "|i1"),
        ("U16", "torch.uint16", "<u2"),
        ("I16", "torch.int16", "<i2"),
        ("U32", "torch.uint32", "<u4"),
        ("I32", "torch.int32", "<i4"),
        ("U64", "torch.uint64", "<u8"),
        ("I64", "torch.int64", "<i8"),
        ("F8_E4M3", "torch.float8_e4m3fn"),
        ("F8_E5M2", "torch.float8_e5m2"),
        ("BF16", "torch.bfloat16"),
        ("F16", "torch.float16", "<f2"),
        ("F32", "torch.float32", "<f4"),
        ("F64", "torch.float64", "<f8"),
    ]
    for name in names
}


def _code(dtype: str) -> str | None:
    return _CODES.get(_AS_TORCH.sub("torch.", dtype))


def item_size(dtype: str) -> int | None:
    """The bytes of one element, or None for a type that safetensors does not describe."""
    if (code := _code(dtype)) is None:
        return None
    return int(bits[0]) // 8 if (bits := re.search(r"\d+", code)) else 1


def header(slots: Iterable[Slot], block: int = 64, shift: int = 0) -> bytes:
    """Build the header for `slots`, padded so that the data begins `shift` bytes into a block."""
    described: dict[str, Any] = {_METADATA: {"format": "pt"}}
    end = 0
    for slot in slots:
        code = _code(slot.dtype)
        described[slot.name] = {
            "dtype": code or "U8",
            "shape": slot.shape if code else [slot.size],
            "data_offsets": [end, end + slot.size],
        }
        end += slot.size
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * ((shift - _LENGTH_BYTES - len(text)) % block)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def locate(file: memoryview) -> dict[str, tuple[int, int]]:
    """The offset in the file and the size of each tensor."""
    data = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
    return _places(bytes(file[_LENGTH_BYTES:data]), len(file))


def locate_in(file: BinaryIO) -> dict[str, tuple[int, int]]:
    """Like `locate`, for a file that has just been opened."""
    size = os.fstat(file.fileno()).st_size
    return _places(file.read(min(int.from_bytes(file.read(_LENGTH_BYTES), "little"), size)), size)


def _places(text: bytes, size: int) -> dict[str, tuple[int, int]]:
    data, places = _LENGTH_BYTES + len(text), {}
    for name, described in json.loads(text).items():
        if name != _METADATA:
            start, end = described["data_offsets"]
            if not 0 <= start <= end <= size - data:
                raise ValueError(f"{name} lies outside the file")
            places[name] = (data + start, end - start)
    return places
