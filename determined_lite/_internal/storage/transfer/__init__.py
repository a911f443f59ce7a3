"""Moving a checkpoint's files to and from a store, with checksums."""

from determined_lite._internal.storage.transfer.content import FileEntry, Source
from determined_lite._internal.storage.transfer.copies import Original, copy_unchanged, versions_of
from determined_lite._internal.storage.transfer.downloads import (
    download,
    list_files,
    read_all_verified,
    read_verified,
    verify,
    verify_content,
    versions_if_known,
)
from determined_lite._internal.storage.transfer.local_files import (
    Selector,
    replace_links,
    scan,
)
from determined_lite._internal.storage.transfer.patterns import select
from determined_lite._internal.storage.transfer.uploads import (
    describe,
    sync_and_describe,
    upload,
)

__all__ = [
    "FileEntry",
    "Original",
    "Selector",
    "Source",
    "copy_unchanged",
    "describe",
    "download",
    "list_files",
    "read_all_verified",
    "read_verified",
    "replace_links",
    "scan",
    "select",
    "sync_and_describe",
    "upload",
    "verify",
    "verify_content",
    "versions_if_known",
    "versions_of",
]
