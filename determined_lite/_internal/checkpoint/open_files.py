"""Files that a script still has open when its `store_path` block ends."""

import contextlib
import fcntl
import gc
import io
import logging
import os
import pathlib
from collections.abc import Iterable

logger = logging.getLogger(__name__)


def flush_open_files(paths: Iterable[pathlib.Path]) -> None:
    """Flush files that are still open, or their last bytes would be written after the checksum is taken."""
    writable = _writable_files()
    still_open = {writable[key]: path for path in paths if (key := _identity(os.stat(path))) in writable}
    if not still_open:
        return
    for candidate in gc.get_objects():
        if type(candidate) in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper):
            # The object is closed or has no file.
            with contextlib.suppress(ValueError, io.UnsupportedOperation):
                if candidate.fileno() in still_open:
                    candidate.flush()
    logger.warning(
        "%s is still open for writing. It is stored as it is now, and any later write, such as an archive's "
        "ending, will damage the checkpoint. Close it inside the store_path block.",
        next(iter(still_open.values())),
    )


def _identity(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_dev, stat.st_ino


def _writable_files() -> dict[tuple[int, int], int]:
    """Map the device and inode of each file that is open for writing to its descriptor."""
    import psutil

    found = {}
    for file in psutil.Process().open_files():
        with contextlib.suppress(OSError):  # Another thread may have closed it.
            if fcntl.fcntl(file.fd, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                found[_identity(os.fstat(file.fd))] = file.fd
    return found
