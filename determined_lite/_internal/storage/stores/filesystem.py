"""An ObjectStore on a local or shared folder."""

import contextlib
import errno
import fcntl
import functools
import os
import pathlib
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import xxhash

from determined_lite import errors
from determined_lite._internal.storage.access import allowed_access
from determined_lite._internal.storage.store import (
    TEMPORARY_PREFIX,
    ObjectStore,
    StoredObject,
    UnfinishedWrite,
    check_key,
)
from determined_lite._internal.util.retry import NO_DELAY, retry

_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV}
_ADVICE = {
    errno.ENOSPC: "The disk is full: free some space, or choose another place.",
    errno.EDQUOT: "Free some of your quota, or choose another place.",
    errno.EFBIG: "Raise the file size limit, or choose another place.",
    errno.EMFILE: "Close some files, or raise `ulimit -n`.",
}
# Mounts of buckets refuse renames with these errors. gcsfuse uses the first one for folders.
_NO_RENAMES = {errno.EMFILE, errno.ENOSYS, errno.ENOTSUP}
_STALE_TRIES = 5
MISSING = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


@contextlib.contextmanager
def explained(action: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the operating system's errors into ones that say what to do."""
    try:
        yield
    except errors.StorageError:
        raise
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the path and its permissions.")
        if error.errno in _NO_RENAMES and error.filename2 is not None:
            advice = "This filesystem cannot rename. If it mounts a bucket, give the bucket's URL instead."
        failure = errors.StorageError(f"Cannot {action} {path}: {error.strerror or error}. {advice}")
        failure.errno = error.errno
        raise failure from error


def _sync(descriptor: int) -> None:
    """On macOS, fsync leaves data in the drive's cache. F_FULLFSYNC empties that cache, for all files."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):  # Network filesystems lack it.
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync_folder(folder: pathlib.Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        # Some network and FUSE filesystems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: pathlib.Path) -> None:
    """Create `folder` and its parents so that they outlast a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def temporary_beside(path: pathlib.Path) -> pathlib.Path:
    return path.with_name(TEMPORARY_PREFIX + os.urandom(8).hex())


@contextlib.contextmanager
def swapping(path: pathlib.Path, *, sync: bool, copy_of: pathlib.Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends without an error."""
    temporary, mode = temporary_beside(path), 0o666 & allowed_access(copy_of, path)
    try:
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
            if sync:
                file.flush()
                _sync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


@contextlib.contextmanager
def replacing(path: pathlib.Path, copy_of: pathlib.Path | None = None) -> Iterator[BinaryIO]:
    """Like `swapping`, with parent folders made, and all of it durable."""
    make_folder(path.parent)
    with swapping(path, sync=True, copy_of=copy_of) as file:
        yield file
    sync_folder(path.parent)


def remove_tree(path: pathlib.Path) -> None:
    """Remove a folder, even if another process does so too or parts of it are read-only."""
    if path.is_symlink():
        path.unlink(missing_ok=True)
    unlocked = False
    while path.is_dir():
        try:
            shutil.rmtree(path)
        except FileNotFoundError:
            continue
        except PermissionError:
            if unlocked:
                raise
            unlocked = True
            for folder, _, _ in os.walk(path):
                os.chmod(folder, os.stat(folder).st_mode | 0o700)


class FilesystemStore(ObjectStore):
    local_root: pathlib.Path
    # A copy costs as much as a write. `transfer/links.py` shares files where that is safe.
    server_side_copy = False
    supports_append = True
    visibility_lag = 60.0
    parallel_requests = 1

    def __init__(self, root: str | os.PathLike[str], temp_dir: str | None = None) -> None:
        self.temp_dir = temp_dir
        # Absolute, because scripts change their working directory.
        self.local_root = pathlib.Path(os.path.abspath(os.path.expanduser(root)))

    @property
    def url(self) -> str:
        return str(self.local_root)

    @property
    def config(self) -> dict[str, str | None]:
        return {"type": "directory", "container_path": self.url}

    def local_path(self, key: str) -> pathlib.Path:
        return self.local_root / check_key(key)

    def root_is_missing(self) -> bool:
        return not self.local_root.is_dir()

    def has_folder(self, prefix: str) -> bool:
        return self.local_path(prefix).is_dir()

    def make_public_root(self) -> None:
        _make_with_mode(self.local_root, 0o777)

    def share_folders(self, prefixes: Iterable[str]) -> None:
        # Left to the umask, the folders that the first user makes would shut out the others.
        with contextlib.suppress(OSError):  # If there is no root yet, there is no mode to pass on.
            mode = stat.S_IMODE(self.local_root.stat().st_mode)
            if mode & (stat.S_IWGRP | stat.S_IWOTH):
                for prefix in prefixes:
                    _make_with_mode(self.local_root / prefix, mode)

    def put(self, key: str, data: bytes) -> None:
        path = self.local_path(key)
        with explained("write", path):
            if key.endswith("/"):
                make_folder(path)
                return
            with replacing(path) as file:
                file.write(data)

    def create(self, key: str, data: bytes) -> bool:
        path = self.local_path(key)
        temporary = temporary_beside(path)
        with explained("write", path):
            make_folder(path.parent)
            try:
                with temporary.open("xb") as file:
                    file.write(data)
                    file.flush()
                    _sync(file.fileno())
                created = _publish_once(temporary, path)
            finally:
                temporary.unlink(missing_ok=True)
            sync_folder(path.parent)
        return created

    def put_file(self, path: pathlib.Path, key: str) -> None:
        target = self.local_path(key)
        with path.open("rb") as source, explained("write", target), replacing(target, path) as file:
            shutil.copyfileobj(source, file, 1 << 20)

    @contextlib.contextmanager
    def open_write(self, key: str) -> Iterator[BinaryIO]:
        path = self.local_path(key)
        with explained("write", path), swapping(path, sync=True) as file:
            yield file

    def write_at(self, key: str, offset: int, data: bytes) -> None:
        path = self.local_path(key)
        with explained("write", path):
            if offset and not path.exists():
                raise errors.ObjectNotFound(f"{path} does not exist")
            make_folder(path.parent)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(offset)
                file.write(data)
                file.truncate()
                _sync(file.fileno())
            if offset == 0:
                sync_folder(path.parent)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        path = f"{self.local_root}/{check_key(key)}"  # Making a Path costs more than reading a log entry.
        with explained("read", path):
            try:
                return retry(functools.partial(_read, path, start, end), NO_DELAY, should_retry=_is_stale)
            except MISSING:
                raise errors.ObjectNotFound(f"{path} does not exist") from None

    def list(self, prefix: str) -> Iterator[StoredObject]:
        for entry in self._entries(prefix):
            key = f"{prefix}/{entry.name}"
            if entry.is_dir(follow_symlinks=False):
                yield from [*self.list(key)] or [StoredObject(f"{key}/", 0)]
            else:
                with explained("read", entry), contextlib.suppress(FileNotFoundError):
                    yield StoredObject(key, entry.stat(follow_symlinks=os.path.isfile(entry)).st_size)

    def list_names(self, prefix: str) -> Iterator[str]:
        return (entry.name for entry in self._entries(prefix))

    def list_unfinished(self, prefix: str) -> Iterator[UnfinishedWrite]:
        for folder, folders, names in os.walk(self.local_path(prefix)):
            # Skip claim folders: a writer whose file is removed from one concludes that it has won.
            folders[:] = [name for name in folders if not name.startswith(TEMPORARY_PREFIX)]
            for path in (pathlib.Path(folder, name) for name in names if name.startswith(TEMPORARY_PREFIX)):
                with explained("read", path), contextlib.suppress(FileNotFoundError):
                    status, key = path.lstat(), path.relative_to(self.local_root).as_posix()
                    yield UnfinishedWrite(
                        key, status.st_size, status.st_mtime, functools.partial(self.delete, key)
                    )

    def _entries(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        folder = self.local_path(prefix)
        with explained("list", folder):
            try:
                entries = [*os.scandir(folder)]
            except (FileNotFoundError, NotADirectoryError) as error:
                if isinstance(error, NotADirectoryError) and self.root_is_missing():
                    raise errors.StorageError(
                        f"{self.url} cannot be the storage, because it is a file or lies under one. "
                        "Give a folder, or a bucket's URL."
                    ) from None
                entries = []
        return (entry for entry in entries if not entry.name.startswith(TEMPORARY_PREFIX))

    def copy(self, source: str, target: str) -> None:
        path = self.local_path(source)
        with explained("read", path):
            try:
                self.put_file(path, target)
            except MISSING:
                raise errors.ObjectNotFound(f"{path} does not exist") from None

    def delete(self, key: str) -> None:
        path = self.local_path(key)
        with explained("delete", path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not key.endswith("/"):
                remove_tree(_claim_for(path))
                if path.is_symlink() or not path.is_dir():
                    path.unlink()
            elif not any(self._entries(key)):
                remove_tree(path)

    def delete_tree(self, prefix: str) -> None:
        path = self.local_path(prefix)
        with explained("delete", path):
            remove_tree(path)


def _read(path: str, start: int, end: int | None) -> bytes:
    with open(path, "rb") as file:
        if start:
            file.seek(start)
        return file.read(-1 if end is None else max(end - start, 0))


def _is_stale(error: Exception, failures: int) -> bool:
    """NFS fails a read if another machine has replaced the file since it was opened."""
    return isinstance(error, OSError) and error.errno == errno.ESTALE and failures < _STALE_TRIES


def _make_with_mode(folder: pathlib.Path, mode: int) -> None:
    """Existing folders keep their mode. A failure is ignored, because the first write there reports it."""
    with contextlib.suppress(OSError):
        if not folder.is_dir():
            _make_with_mode(folder.parent, mode)
            folder.mkdir()
            sync_folder(folder.parent)
            folder.chmod(mode)


def _publish_once(temporary: pathlib.Path, path: pathlib.Path) -> bool:
    try:
        os.link(temporary, path)
    except FileExistsError:
        # NFS can repeat a link whose reply was lost, and report the repeat's failure.
        return temporary.stat().st_nlink > 1
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        return _publish_by_claim(temporary, path)
    return True


def _claim_for(path: pathlib.Path) -> pathlib.Path:
    return path.with_name(f"{TEMPORARY_PREFIX}claim-{xxhash.xxh3_128_hexdigest(os.fsencode(path.name))}")


def _publish_by_claim(temporary: pathlib.Path, path: pathlib.Path) -> bool:
    """Create-only without hard links, and without a lock that a crash could leave held.

    A folder cannot be renamed over one that holds something, so the claim folder holds one
    writer's finished file at a time. Only that file may be moved to `path`, and anyone may move it.
    """
    claim, offer = _claim_for(path), temporary_beside(path)
    offer.mkdir()
    try:
        temporary.rename(offer / temporary.name)
        while not _take_claim(offer, claim):
            _publish_claimed(claim, path)
            if path.exists():
                return False
        _publish_claimed(claim, path)
        try:
            (claim / temporary.name).unlink()
        except FileNotFoundError:
            return True
        return False
    finally:
        shutil.rmtree(offer, ignore_errors=True)
        with contextlib.suppress(OSError):
            claim.rmdir()


def _take_claim(offer: pathlib.Path, claim: pathlib.Path) -> bool:
    try:
        offer.rename(claim)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        # Some filesystems refuse to rename over an empty folder too.
        with contextlib.suppress(OSError):
            claim.rmdir()
        return False
    return True


def _publish_claimed(claim: pathlib.Path, path: pathlib.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        # In this order: if the file is still there at the rename, nothing was published after the check.
        for name in os.listdir(claim):
            if not path.exists():
                (claim / name).rename(path)
