"""The header of a safetensors file. With it, tensors are written and read where they already lie."""

import json
from collections.abc import Iterable
from typing import Any

from determined_lite._internal.state import dtypes
from determined_lite._internal.state.staging import Slot

_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def header(slots: Iterable[Slot], block: int = 64, shift: int = 0) -> bytes:
    """What comes before the data of `slots`, padded so that the data begins `shift` bytes into a block."""
    described: dict[str, Any] = {_METADATA: {"format": "pt"}}
    end = 0
    for slot in slots:
        code = dtypes.safetensors_code(slot.dtype)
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
    places = {}
    for name, described in json.loads(bytes(file[_LENGTH_BYTES:data])).items():
        if name != _METADATA:
            start, end = described["data_offsets"]
            if not 0 <= start <= end <= len(file) - data:
                raise ValueError(f"{name} lies outside the file")
            places[name] = (data + start, end - start)
    return places
