"""Reading a checkpoint into the page cache while the restarted script imports its libraries.

Saves bypass that cache, so without this `resume()` would wait for the disk.
"""

import contextlib
import threading
from collections.abc import Iterator

from determined_lite import errors
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store

_SHARE_OF_FREE_MEMORY = 0.25
_CHUNK_BYTES = 4 << 20


@contextlib.contextmanager
def prefetching(storage: str, run: str) -> Iterator[None]:
    """Read the run's likely resume point on a thread, until the block ends."""
    ended = threading.Event()
    threading.Thread(target=_read, args=(storage, run, ended), name="det-lite: prefetch", daemon=True).start()
    try:
        yield
    finally:
        ended.set()  # A filesystem that hangs must not hold up the supervisor, so the thread is not joined.


def _read(storage: str, run: str, ended: threading.Event) -> None:
    import psutil

    from determined_lite._internal.checkpoint import resume_point

    with contextlib.suppress(errors.Error, OSError):
        store = open_store(storage)
        if store.outages or not (commit := resume_point.expected(RunLog(store, run).state)):
            return
        folder = store.local_path(commit.uuid)
        if folder and commit.size < psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY:
            chunk = bytearray(_CHUNK_BYTES)
            for path in sorted(folder.glob("*.safetensors")):
                with path.open("rb", buffering=0) as file:
                    while not ended.is_set() and file.readinto(chunk):
                        pass
