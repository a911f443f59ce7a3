"""Local folders for files on their way to or from a bucket.

Beside each lies a lease: a file that the folder's maker keeps locked, and that says where the lock can be
seen from. A lease that is unlocked there has lost its process, and its folder is swept. A folder whose lease
is missing or empty never is.
"""

import contextlib
import fcntl
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterator

from determined_lite import errors
from determined_lite._internal.storage.stores.filesystem import remove_tree

logger = logging.getLogger(__name__)

_PREFIX = "det-lite-"
_LEASE_SUFFIX = ".det-lite-lease"
_OPEN = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK

_held: dict[pathlib.Path, int] = {}  # the descriptor of each of this process's leases


def make_folder(temp_dir: str | None) -> pathlib.Path:
    """A fresh folder under `temp_dir`, or the default place. The caller ends with `discard` or `keep`."""
    parent = temp_dir or os.environ.get("DET_LITE_STAGING")
    try:
        parent = os.path.abspath(os.path.expanduser(parent or tempfile.gettempdir()))
        os.makedirs(parent, exist_ok=True)
        _sweep(pathlib.Path(parent))
        folder = pathlib.Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    except OSError as error:
        setting = "the storage's temp_dir" if temp_dir else "DET_LITE_STAGING"
        raise errors.StorageError(
            f"Cannot make a staging folder in {parent or 'the temporary folder'}: {error.strerror}. "
            f"Set {setting} to a writable folder with room for a checkpoint."
        ) from error
    # Where there are no locks the lease stays empty, and so is never taken for abandoned.
    with contextlib.suppress(OSError):
        descriptor = _held[folder] = os.open(_lease(folder), _OPEN | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.write(descriptor, b"".join(_lock_scopes(folder.parent)))
    return folder


def discard(folder: pathlib.Path) -> None:
    """Remove a folder. Trouble with that is not worth failing for, and is left to a later sweep."""
    with contextlib.suppress(OSError):
        remove_tree(folder)
        _lease(folder).unlink()
    _unlock(folder)


def keep(folder: pathlib.Path) -> bool:
    """Put a folder out of every sweep's reach, from any process. False if it is gone."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The failure may be that no descriptor is left.
            descriptor = stack.enter_context(_opened(_lease(folder)))
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # Its maker may be dead, and a sweep under way.
            os.ftruncate(descriptor, 0)  # In case the lease cannot be deleted.
        _lease(folder).unlink()
    _unlock(folder)
    return folder.is_dir()


@contextlib.contextmanager
def keeping_on_failure(folder: pathlib.Path, *, until: str = "") -> Iterator[None]:
    """While `folder` is a checkpoint's only copy: a failure keeps it, and says where it is."""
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


def _lock_scopes(parent: pathlib.Path) -> set[bytes]:
    """Processes that have one of these lines in common see each other's locks in `parent`.

    Many shared filesystems lock only within one mount on one machine.
    """
    device, host = parent.stat().st_dev, os.uname().nodename
    try:
        kernel = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        kernel = host
    scopes = [f"device {device} of {kernel}"]
    if os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"):
        scopes.append(f"a disk of {host}")  # This one outlasts a reboot.
    return {os.fsencode(f"{scope}\n") for scope in scopes}


def _sweep(parent: pathlib.Path) -> None:
    """Remove the folders of this user's dead processes."""
    try:
        names = [n for n in os.listdir(parent) if n.startswith(_PREFIX) and n.endswith(_LEASE_SUFFIX)]
    except OSError:
        return
    for folder in (parent / name.removesuffix(_LEASE_SUFFIX) for name in names):
        if folder in _held:
            continue
        with contextlib.suppress(OSError), _opened(_lease(folder)) as descriptor:
            if os.fstat(descriptor).st_uid != os.geteuid():
                continue
            # A lease is locked before it is written, so it is read before its lock is tried.
            if _lock_scopes(parent).isdisjoint(os.read(descriptor, 4096).splitlines(keepends=True)):
                continue
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _lease(folder).stat().st_size:  # else it has just been kept
                discard(folder)
