"""A manifest lists a checkpoint's files and metadata.

A checkpoint's manifest key is written before its first file and again after its deletion, so that
neither a half-written nor a half-deleted folder can pass for a checkpoint that Determined wrote.
"""

import os
import re
import uuid as uuids
from typing import Any, Literal, NamedTuple

from determined_lite._internal.record import layout
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.entries import Kind
from determined_lite._internal.storage.store import ObjectStore, check_key, check_name
from determined_lite._internal.storage.transfer import FileEntry

Stage = Literal["writing", "written", "deleted"]

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Manifest(NamedTuple):
    uuid: str
    run: str | None  # the run whose log says whether it is committed
    kind: Kind
    metadata: dict[str, Any]
    files: list[FileEntry]
    stage: Stage = "written"
    partial: bool = False  # some of its files were deleted on purpose


def is_uuid(name: str) -> bool:
    return _UUID.fullmatch(name) is not None


def recovered_id(uuid: str, attempt: int) -> str:
    """The id under which an attempt commits a save that an earlier one left on the local disks."""
    return str(uuids.uuid5(uuids.NAMESPACE_OID, f"{uuid} {attempt}"))


def is_recovered_id(uuid: str) -> bool:
    """All other ids are random, and so have version 4."""
    return is_uuid(uuid) and uuids.UUID(uuid).version == 5


def write_manifest(store: ObjectStore, manifest: Manifest) -> None:
    store.put(layout.manifest(manifest.uuid), codec.encode(manifest._asdict()))


def write_tombstone(store: ObjectStore, uuid: str, run: str | None) -> None:
    write_manifest(store, Manifest(uuid, run, "files", {}, [], "deleted"))


def read_manifest(store: ObjectStore, uuid: str) -> Manifest | None:
    key = layout.manifest(uuid)
    document = codec.read(store, key, shapes.MANIFEST)
    if document is None:
        return None
    with codec.interpreting(store, key):
        if document["run"] is not None:
            check_name(document["run"], "run name")
        files = [FileEntry(check_key(path), size, digest) for path, size, digest in document["files"]]
        for file in files:
            os.fsencode(file.path)  # This raises if the path is not a valid file name.
        return Manifest(**{**document, "uuid": uuid, "files": files})
