"""Local folders for files on their way to or from a bucket.

Each folder has a lease file beside it. The process that made the folder locks the lease, and writes in it
which machines can see that lock. If one of them finds the lease unlocked, the process has died, and the
folder is removed. A folder whose lease is missing or empty is never removed in this way.
"""

import contextlib
import fcntl
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.storage.outages import WARNING_SECONDS, Outages
from determined_lite._internal.storage.stores.filesystem import remove_tree, sync_folder
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

_PREFIX = "det-lite-"
_LEASE_SUFFIX = ".det-lite-lease"
_OPEN = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK

_held: dict[pathlib.Path, int] = {}  # the descriptor of each of this process's leases


class Machine(NamedTuple):
    """Where and as whom a process runs, which decides whose leases it can judge."""

    host: str
    boot_id: str
    user: int
    block_devices: pathlib.Path = pathlib.Path("/sys/dev/block")

    @classmethod
    def current(cls) -> "Machine":
        host = os.uname().nodename
        try:
            boot_id = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except OSError:
            boot_id = host
        return cls(host, boot_id, os.geteuid())

    def lock_scopes(self, parent: pathlib.Path) -> set[bytes]:
        """Processes that have one of these lines in common see each other's locks in `parent`.

        Many shared filesystems lock only within one mount on one machine.
        """
        device = parent.stat().st_dev
        scopes = [f"device {device} of {self.boot_id}"]
        if os.path.exists(self.block_devices / f"{os.major(device)}:{os.minor(device)}"):
            scopes.append(f"a disk of {self.host}")  # This one still matches after a reboot.
        return {os.fsencode(f"{scope}\n") for scope in scopes}


def parent_folder(temp_dir: str | None) -> pathlib.Path:
    parent = temp_dir or os.environ.get("DET_LITE_STAGING") or tempfile.gettempdir()
    return pathlib.Path(os.path.abspath(os.path.expanduser(parent)))


def make_folder(temp_dir: str | None, machine: Machine | None = None) -> pathlib.Path:
    """A fresh folder under `temp_dir`, or the default place. The caller ends with `discard` or `keep`."""
    machine = machine or Machine.current()
    parent = None
    try:
        parent = parent_folder(temp_dir)
        os.makedirs(parent, exist_ok=True)
        _sweep(parent, machine)
        folder = pathlib.Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        setting = "the storage's temp_dir" if temp_dir else "DET_LITE_STAGING"
        raise errors.StorageError(
            f"Cannot make a staging folder in {parent or 'the temporary folder'}: {error.strerror}. "
            f"Set {setting} to a writable folder with room for a checkpoint."
        ) from error
    # On a filesystem without locks the lease stays empty, so no sweep removes the folder.
    with contextlib.suppress(OSError):
        descriptor = _held[folder] = os.open(_lease(folder), _OPEN | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.write(descriptor, b"".join(machine.lock_scopes(folder.parent)))
    return folder


def discard(folder: pathlib.Path) -> None:
    """Remove a folder. A failure is ignored, because a later sweep tries again."""
    with contextlib.suppress(OSError):
        remove_tree(folder)
        _lease(folder).unlink()
    _unlock(folder)


def keep(folder: pathlib.Path) -> bool:
    """Protect a folder from sweeps. Any process may call this. False if the folder is gone."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The process may have run out of descriptors.
            descriptor = stack.enter_context(_opened(_lease(folder)))
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # Wait for any sweep that is under way.
            os.ftruncate(descriptor, 0)  # In case the lease cannot be deleted.
            os.fsync(descriptor)
        _lease(folder).unlink()
        sync_folder(folder.parent)  # A power cut must not bring the lease back.
    _unlock(folder)
    return folder.is_dir()


@contextlib.contextmanager
def keeping_on_failure(folder: pathlib.Path, *, until: str = "") -> Iterator[None]:
    """Keep `folder` if the block fails, and say where it is, since it is the checkpoint's only copy."""
    try:
        yield
    except BaseException as error:
        if not keep(folder):
            raise
        where = f"The checkpoint's files are kept in {folder}{until and f' until {until}'}"
        if isinstance(error, errors.StorageError):
            raise type(error)(f"{str(error).rstrip('.')}. {where}") from error
        logger.warning("Storing failed. %s", where)
        raise


@contextlib.contextmanager
def keeping_in_outage(folder: pathlib.Path, outages: Outages | None) -> Iterator[None]:
    """Keep `folder` once the block waits through an outage, since the job may be killed before that ends."""
    is_kept = False

    def look() -> None:
        nonlocal is_kept
        if outages and not is_kept and outages.seconds_away >= WARNING_SECONDS and (is_kept := keep(folder)):
            logger.warning("The checkpoint's files are kept in %s until they are stored.", folder)

    watching = Periodic("Keeping a checkpoint's files", look, 1.0)
    try:
        if outages:
            watching.start()
        yield
    finally:
        watching.stop()


def _lease(folder: pathlib.Path) -> pathlib.Path:
    return pathlib.Path(f"{folder}{_LEASE_SUFFIX}")


@contextlib.contextmanager
def _opened(lease: pathlib.Path) -> Iterator[int]:
    descriptor = os.open(lease, _OPEN)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _unlock(folder: pathlib.Path) -> None:
    if (descriptor := _held.pop(folder, None)) is not None:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _sweep(parent: pathlib.Path, machine: Machine) -> None:
    """Remove the folders of this user's dead processes."""
    try:
        names = [n for n in os.listdir(parent) if n.startswith(_PREFIX) and n.endswith(_LEASE_SUFFIX)]
    except OSError:
        return
    for folder in (parent / name.removesuffix(_LEASE_SUFFIX) for name in names):
        if folder in _held:
            continue
        with contextlib.suppress(OSError), _opened(_lease(folder)) as descriptor:
            if os.fstat(descriptor).st_uid != machine.user:
                continue
            # A lease is locked before it is written, so it is read before its lock is tried.
            if machine.lock_scopes(parent).isdisjoint(os.read(descriptor, 4096).splitlines(keepends=True)):
                continue
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _lease(folder).stat().st_size:  # If it is empty, `keep` has just been called.
                discard(folder)
