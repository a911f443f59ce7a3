"""Moving a checkpoint's files to and from a store, with checksums: what the layers above call."""

from determined_lite._internal.storage.transfer.content import FileEntry, Source
from determined_lite._internal.storage.transfer.downloads import download, list_files, verify
from determined_lite._internal.storage.transfer.local_files import Selector, replace_links, scan
from determined_lite._internal.storage.transfer.uploads import describe, seal, upload

__all__ = [
    "FileEntry",
    "Selector",
    "Source",
    "describe",
    "download",
    "list_files",
    "replace_links",
    "scan",
    "seal",
    "upload",
    "verify",
]
