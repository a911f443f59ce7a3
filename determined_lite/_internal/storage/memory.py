"""Large buffers. Faulting them in by small pages would cost more than filling them."""

import contextlib
import mmap
import sys


def with_huge_pages(mapping: mmap.mmap) -> memoryview:
    """Linux then maps 2 MiB with each fault, and reads a mapped file in requests of that size."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def allocate(size: int) -> memoryview:
    """The buffer begins at a page boundary."""
    return with_huge_pages(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))[:size]
