"""Live tensors that share memory, where the saved ones did not.

`best = model.state_dict()` begins as the model's own tensors, and is replaced by a copy later. Loading
that copy in place would overwrite the model.
"""

from typing import Any

from determined_lite._internal.state import kinds, shards
from determined_lite._internal.state.file_format import TensorRecord
from determined_lite._internal.state.tree import Path


class Aliases:
    """Which saved tensor each piece of live memory is going to hold."""

    def __init__(self) -> None:
        # Each tensor is kept, so that no other gets its address.
        self._claims: dict[object, tuple[Any, TensorRecord, Path]] = {}

    def claim(self, live: Any, record: TensorRecord, path: Path) -> Path | None:
        """None if `record` may be loaded into `live`, and else the place that has taken its memory."""
        _, holder, place = self._claims.setdefault(_memory(live), (live, record, path))
        return None if holder == record else place


def _memory(live: Any) -> object:
    if kinds.is_array(live):
        return id(live)
    local = shards.local(live)
    try:
        return local.data_ptr() or id(live), local.device, local.dtype, local.shape, local.stride()
    except RuntimeError:  # A sparse tensor or a wrapper has no memory of its own.
        return id(live)
