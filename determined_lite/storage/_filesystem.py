"""An ObjectStore on a local or shared folder."""

import contextlib
import errno
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import BinaryIO

from determined_lite import errors
from determined_lite.storage._store import ObjectStore, StoredObject, check_key

_TEMPORARY_PREFIX = ".det-lite-tmp-"
_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK}
_ADVICE = {
    errno.ENOSPC: "Free some space, or choose other storage.",
    errno.EDQUOT: "Free some of your quota, or choose other storage.",
}


@contextlib.contextmanager
def explained(action: str, path: os.PathLike[str]) -> Iterator[None]:
    """Turn the operating system's errors into ones that say what to do."""
    try:
        yield
    except errors.StorageError:
        raise
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Check the path and its permissions, or choose other storage.")
        raise errors.StorageError(f"Cannot {action} {path}: {error.strerror or error}. {advice}") from error


def sync_folder(folder: pathlib.Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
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
    return path.with_name(_TEMPORARY_PREFIX + os.urandom(8).hex())


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, durably, once the block ends without an error."""
    make_folder(path.parent)
    temporary = temporary_beside(path)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


class FilesystemStore(ObjectStore):
    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Absolute, because scripts change their working directory.
        self.root = pathlib.Path(os.path.abspath(os.path.expanduser(root)))

    @property
    def url(self) -> str:
        return str(self.root)

    def local_path(self, key: str) -> pathlib.Path:
        return self.root / check_key(key)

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
                    os.fsync(file.fileno())
                created = _publish_once(temporary, path)
            finally:
                temporary.unlink(missing_ok=True)
            sync_folder(path.parent)
        return created

    def put_file(self, path: pathlib.Path, key: str) -> None:
        target = self.local_path(key)
        with path.open("rb") as source, explained("write", target), replacing(target) as file:
            shutil.copyfileobj(source, file, 1 << 20)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        path = self.local_path(key)
        with explained("read", path):
            try:
                with path.open("rb") as file:
                    file.seek(start)
                    return file.read(-1 if end is None else max(end - start, 0))
            except (FileNotFoundError, IsADirectoryError):
                raise errors.ObjectNotFound(f"{path} does not exist") from None

    def list(self, prefix: str) -> Iterator[StoredObject]:
        for entry in self._entries(prefix):
            key = f"{prefix}/{entry.name}"
            if entry.is_dir(follow_symlinks=False):
                yield from [*self.list(key)] or [StoredObject(f"{key}/", 0)]
            else:
                with explained("read", entry), contextlib.suppress(FileNotFoundError):
                    yield StoredObject(key, entry.stat().st_size)

    def list_names(self, prefix: str) -> Iterator[str]:
        return (entry.name for entry in self._entries(prefix))

    def _entries(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        folder = self.local_path(prefix)
        with explained("list", folder):
            try:
                entries = [*os.scandir(folder)]
            except (FileNotFoundError, NotADirectoryError):
                entries = []
        return (entry for entry in entries if not entry.name.startswith(_TEMPORARY_PREFIX))

    def copy(self, source: str, target: str) -> None:
        path = self.local_path(source)
        with explained("read", path):
            try:
                self.put_file(path, target)
            except FileNotFoundError:
                raise errors.ObjectNotFound(f"{path} does not exist") from None

    def delete(self, key: str) -> None:
        path = self.local_path(key)
        with explained("delete", path), contextlib.suppress(FileNotFoundError):
            if key.endswith("/"):
                path.rmdir()
            else:
                path.unlink()

    def delete_tree(self, prefix: str) -> None:
        path = self.local_path(prefix)
        with explained("delete", path):
            if path.is_symlink():
                path.unlink()
            while path.is_dir():
                # Another process may be removing the same tree.
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(path)


def _publish_once(temporary: pathlib.Path, path: pathlib.Path) -> bool:
    try:
        os.link(temporary, path)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        raise
    return True
