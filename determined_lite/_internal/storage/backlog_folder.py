"""The local folders in which saves and metrics wait for a bucket.

Unlike a staging folder, one outlives a killed process, so that the run's next attempt can upload what it
holds. Each rank of each attempt has its own, and so has each supervisor.
"""

import contextlib
import math
import os
import pathlib
import shutil
import stat
import time

from determined_lite._internal.storage import staging
from determined_lite._internal.storage.stores import filesystem

_PREFIX = "det-lite-backlog-"
_LONGEST_STAY = 7 * 24 * 3600
_SHARE_OF_DISK = 0.5
_SHARE_OF_MEMORY = 0.1
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def configured_limit() -> float:
    """The most bytes that the user lets one machine's backlog take."""
    text = os.environ.get("DET_LITE_BACKLOG_GB") or "inf"
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ValueError(f"DET_LITE_BACKLOG_GB must be a number of gigabytes, or 0, not {text!r}.")


class BacklogFolder:
    """It is made when something first has to wait in it."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self._limit = configured_limit()

    @classmethod
    def of(cls, temp_dir: str | None, attempt_id: str, owner: str) -> "BacklogFolder | None":
        """None if the machine has no place for one."""
        try:
            return cls(staging.parent_folder(temp_dir) / f"{_PREFIX}{attempt_id}-{owner}")
        except OSError:
            return None

    @property
    def attempt_id(self) -> str:
        return self.path.name.removeprefix(_PREFIX).partition("-")[0]

    def make(self) -> None:
        """Call this before each write. Only this user can enter the folder."""
        with filesystem.explained("create", self.path):
            filesystem.make_folder(self.path.parent)
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(0o700)
                filesystem.sync_folder(self.path.parent)
            if not _is_private(self.path):
                raise PermissionError("it is not a private folder of this user")
            os.utime(self.path)

    def room(self, taken: int) -> float:
        """How many more bytes may wait on this machine, where `taken` bytes wait already."""
        try:
            place = next(folder for folder in self.path.parents if folder.exists())
            limit = (shutil.disk_usage(place).free + taken) * _SHARE_OF_DISK
            if _is_in_memory(place):
                limit = min(limit, _memory() * _SHARE_OF_MEMORY)
        except OSError:
            return 0
        return min(limit, self._limit) - taken

    def remove(self, name: str = "") -> None:
        """Remove the folder, or one folder in it. What cannot be removed is left to `find_all`."""
        with contextlib.suppress(OSError):
            if _is_private(self.path):
                filesystem.remove_tree(self.path / name)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if not any(names for _, _, names in os.walk(self.path)):
                self.remove()


def find_all(temp_dir: str | None) -> list[BacklogFolder]:
    """This user's folders on this machine. Those that nobody has written to for a week are removed."""
    found = []
    with contextlib.suppress(OSError):
        for path in sorted(staging.parent_folder(temp_dir).glob(f"{_PREFIX}*")):
            with contextlib.suppress(OSError):
                if not _is_private(path):
                    continue
                if time.time() - path.stat().st_mtime > _LONGEST_STAY:
                    filesystem.remove_tree(path)
                else:
                    found.append(BacklogFolder(path))
    return found


def _is_private(path: pathlib.Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _is_in_memory(folder: pathlib.Path) -> bool:
    """Files in a tmpfs count towards the job's memory, although the folder may offer far more room."""
    device = folder.stat().st_dev
    with contextlib.suppress(OSError):
        for line in pathlib.Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith(("tmpfs ", "ramfs "))
    return False


def _memory() -> float:
    """The machine's memory, or the lowest limit of a control group around this process."""
    paths = [*map(pathlib.Path, _MEMORY_LIMITS)]
    with contextlib.suppress(OSError):
        for line in pathlib.Path("/proc/self/cgroup").read_text().splitlines():
            own = pathlib.Path(line.split(":", 2)[-1].lstrip("/"))
            paths += [top.parent / group / top.name for top in paths[:2] for group in (own, *own.parents)]
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(_read_limit, set(paths)))


def _read_limit(path: pathlib.Path) -> float:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return math.inf
