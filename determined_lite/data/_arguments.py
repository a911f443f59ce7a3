"""The arguments that the loader and the stream share."""

import operator
import os
from typing import Any

from determined_lite._internal.schedulers.rank_layout import detect_layout


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


class Ranks:
    """This process's rank among those that divide the data."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._detected = rank is None and world_size is None
        if self._detected:
            layout = _of_process_group()
            if layout is None:
                launched = detect_layout(os.environ)
                layout = launched.rank, launched.size
            rank, world_size = layout
        if rank is None or world_size is None:
            raise ValueError("Give both rank and world_size, or neither.")
        self.rank = whole_number("rank", rank, least=0)
        self.size = whole_number("world_size", world_size, least=1)
        if self.rank >= self.size:
            raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")

    def check(self) -> None:
        """Without this, ranks that no launcher started could all train on the same samples."""
        if self._detected and (now := _of_process_group()) not in (None, (self.rank, self.size)):
            assert now is not None
            raise RuntimeError(
                f"The data was divided for rank {self.rank} of {self.size}, and this process has since "
                f"become rank {now[0]} of {now[1]}. Build the loader or stream after init_process_group(), "
                "or give it rank and world_size."
            )


def _of_process_group() -> tuple[int, int] | None:
    import torch.distributed

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None
