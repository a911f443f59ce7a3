"""Local folders for files on their way to or from a bucket."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator

from determined_lite import errors
from determined_lite.storage._filesystem import remove_tree
from determined_lite.storage._store import ObjectStore


def make_staging_folder(store: ObjectStore) -> pathlib.Path:
    """A fresh local folder for files on their way to or from `store`. The caller removes it."""
    return make_staging_folder_in(store.temp_dir)


def make_staging_folder_in(temp_dir: str | None) -> pathlib.Path:
    parent = temp_dir or os.environ.get("DET_LITE_STAGING")
    try:
        parent = os.path.abspath(os.path.expanduser(parent or tempfile.gettempdir()))
        os.makedirs(parent, exist_ok=True)
        return pathlib.Path(tempfile.mkdtemp(prefix="det-lite-", dir=parent))
    except OSError as error:
        setting = "the storage's temp_dir" if temp_dir else "DET_LITE_STAGING"
        raise errors.StorageError(
            f"Cannot make a staging folder in {parent or 'the temporary folder'}: {error.strerror}. "
            f"Set {setting} to a writable folder with room for a checkpoint."
        ) from error


def discard(folder: pathlib.Path) -> None:
    """Remove a staging folder. Trouble with that is not worth failing for."""
    with contextlib.suppress(OSError):
        remove_tree(folder)


@contextlib.contextmanager
def keeping_on_failure(folder: pathlib.Path) -> Iterator[None]:
    """Wraps the upload of a staging folder: it goes after a success, and a failure says where it is."""
    try:
        yield
    except Exception as error:
        kind = type(error) if isinstance(error, errors.StorageError) else errors.StorageError
        raise kind(f"{str(error).rstrip('.')}. The checkpoint's files are kept in {folder}") from error
    discard(folder)
