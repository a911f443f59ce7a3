"""Holds the single in-memory copy of the state that a save writes from."""

import contextlib
import logging
import math
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.state import arrays, kinds
from determined_lite._internal.storage.memory import with_huge_pages

logger = logging.getLogger(__name__)

WORTH_DEFERRING = 1 << 18  # Fewer bytes are copied as fast as a later copy is arranged.
_MADV_WIPEONFORK = 18  # This is Linux's value. The mmap module has no name for it.


class Slot(NamedTuple):
    """The place of one tensor or array in the staging memory."""

    entry: str
    name: str  # unique within the entry
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


# A tensor's entry, name, dtype, shape and device. An array's device is None.
Description = tuple[str, str, str, Sequence[int], Any]
# Is offered a tensor's name, the tensor and its place, and says whether it takes over that copy.
Defer = Callable[[str, Any, Any], bool]


class Staging:
    """One block of memory, laid out anew only when the state's tensors change in kind or shape."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.memory = memoryview(b"")
        self._descriptions: list[Description] | None = None
        self._views: list[Any] = []
        self._arrays: list[int] = []
        self._on_host: list[int] = []
        self._large: list[int] = []  # on the host too, and worth copying later
        self._on_device: list[int] = []
        self._pinned: int | None = None

    def fill(self, descriptions: list[Description], values: Sequence[Any], defer: Defer) -> None:
        """Copy `values`, except for those that `defer` takes over."""
        if descriptions != self._descriptions:
            self._lay_out(descriptions)
        views = self._views
        for index in self._arrays:
            views[index][...] = values[index]
        if len(self._arrays) == len(views):
            return
        torch = kinds.import_torch()
        gpus = {device for index in self._on_device if (device := values[index].device).type == "cuda"}
        with torch.inference_mode():
            for gpu in gpus:
                torch.cuda.synchronize(gpu)  # Another stream may still be writing to the state.
            for index in self._on_device:
                views[index].copy_(values[index], non_blocking=values[index].is_cuda)
            if on_host := [*self._on_host, *self._not_deferred(values, defer)]:
                torch._foreach_copy_(
                    [views[index] for index in on_host], [values[index] for index in on_host]
                )
            for gpu in gpus:
                torch.cuda.synchronize(gpu)

    def release(self) -> None:
        self._unpin()
        self.slots, self._views, self._descriptions = [], [], None
        self.memory = memoryview(b"")

    def _not_deferred(self, values: Sequence[Any], defer: Defer) -> Iterator[int]:
        for index in self._large:
            entry, name, *_ = self.slots[index]
            if not defer(f"{name} of {entry}", values[index], self._views[index]):
                yield index

    def _lay_out(self, descriptions: list[Description]) -> None:
        self._views, self._descriptions = [], None
        self.slots = _place(descriptions)
        self._arrays, self._on_host, self._large, self._on_device = [], [], [], []
        for index, (*_, device) in enumerate(descriptions):
            if device is None:
                self._arrays.append(index)
            elif device.type != "cpu":
                self._on_device.append(index)
            else:
                (self._on_host if self.slots[index].size < WORTH_DEFERRING else self._large).append(index)
        size = max(sum(slot.size for slot in self.slots), 1)
        if not size <= len(self.memory) <= 2 * size:
            self._unpin()
            self.memory = memoryview(b"")  # Free the old block before allocating the new one.
            self.memory = _allocate(size)
        if self._pinned is None and any(descriptions[index][-1].type == "cuda" for index in self._on_device):
            self._pin()
        self._views = [
            arrays.view(self.memory, slot.offset, slot.dtype, slot.shape, slot.size) for slot in self.slots
        ]
        self._descriptions = descriptions

    def _pin(self) -> None:
        """Page-lock the block. torch's own pinned allocator would round it up to a power of two."""
        torch = kinds.import_torch()
        address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        for_all_gpus = 1  # cudaHostRegisterPortable
        status = int(torch.cuda.cudart().cudaHostRegister(address, len(self.memory), for_all_gpus))
        if status == 0:
            self._pinned = address
            return
        logger.warning("Cannot pin memory for checkpoints (CUDA error %d), so saves will be slower.", status)
        # CUDA reports the error again at the next kernel launch. Launch one now, so the script's does not
        # fail.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")

    def _unpin(self) -> None:
        address, self._pinned = self._pinned, None
        if address is not None:
            kinds.import_torch().cuda.cudart().cudaHostUnregister(address)


def _place(descriptions: list[Description]) -> list[Slot]:
    """Lay out slots without gaps, as safetensors requires. Wide types come first, so all stay aligned."""
    slots: dict[int, Slot] = {}
    taken = {(entry, "__metadata__") for entry in {description[0] for description in descriptions}}
    offset = 0
    for index in sorted(
        range(len(descriptions)), key=lambda index: -arrays.alignment(descriptions[index][2])
    ):
        entry, name, dtype, shape, _ = descriptions[index]
        name = (name or entry).encode(errors="replace").decode()
        while (entry, name) in taken:
            name += "'"
        taken.add((entry, name))
        size = math.prod(shape) * arrays.item_size(dtype)
        slots[index] = Slot(entry, name, dtype, tuple(shape), offset, size)
        offset += size
    return [slots[index] for index in range(len(slots))]


def _allocate(size: int) -> memoryview:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            block.madvise(_MADV_WIPEONFORK)  # This keeps forked workers from duplicating the block.
    return with_huge_pages(block)
