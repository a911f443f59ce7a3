"""What a checkpoint holds."""

from typing import Any, Literal, NamedTuple

from determined_lite.storage._transfer import FileEntry

# "state" checkpoints are made by save(); "files" ones by store_path() and upload().
Kind = Literal["files", "state"]


class Manifest(NamedTuple):
    uuid: str
    run: str | None
    kind: Kind
    metadata: dict[str, Any]
    files: list[FileEntry]
