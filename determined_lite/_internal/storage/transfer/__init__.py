"""Moving a checkpoint's files to and from a store, with checksums."""

from determined_lite._internal.storage.transfer.content import FileEntry as FileEntry, Source as Source
from determined_lite._internal.storage.transfer.downloads import (
    download as download,
    list_files as list_files,
    read_verified as read_verified,
    verify as verify,
    verify_content as verify_content,
    versions_if_known as versions_if_known,
)
from determined_lite._internal.storage.transfer.local_files import (
    Selector as Selector,
    replace_links as replace_links,
    scan as scan,
)
from determined_lite._internal.storage.transfer.uploads import (
    describe as describe,
    seal as seal,
    upload as upload,
)
