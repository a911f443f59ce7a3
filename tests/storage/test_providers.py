"""What particular providers and filesystems do, and the emulators do not."""

import errno
import fcntl
import os
import re
import urllib.parse

import pytest

from determined_lite import core, errors
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores import bucket, filesystem
from determined_lite._internal.util.retry import NO_DELAY
from tests.support.faulty_front import refusal

MINIO, AZURITE = (pytest.param(name, marks=pytest.mark.services) for name in ("minio", "azurite"))


@pytest.mark.parametrize("front", ["moto", "gcs", AZURITE], indirect=True)
@pytest.mark.parametrize("status", [429, 503])
def test_throttling_from_the_first_request_on_is_waited_out(front, status, monkeypatch):
    monkeypatch.setattr(bucket, "_BACKOFF", NO_DELAY)
    front.rule = lambda request: refusal(status, "Slow") if len(front.requests) < 8 else request.forward()
    assert open_store(front.location).create("a", b"1")


def test_starts_replace_no_key_that_they_share(front):
    written = []

    def rule(request):
        reply = request.forward()
        if request.method == "PUT" and reply[0] == 200 and "/runs/" not in request.path:
            written.append(request.path)
        return reply

    front.rule = rule
    for name in ("first", "second"):
        with core.init(checkpoint_storage=front.location, run=name):
            pass
    assert written
    assert len(written) == len(set(written))


def test_a_refused_read_of_a_missing_key_means_that_it_is_missing(front):
    """Ceph answers so when the credentials are limited to a prefix."""

    def rule(request):
        reply = request.forward()
        return refusal(403, "AccessDenied") if reply[0] == 404 or request.path.endswith("/secret") else reply

    store = open_store(front.location)
    store.put("secret", b"1")
    front.rule = rule
    with pytest.raises(errors.ObjectNotFound):
        store.get("secre")
    with pytest.raises(errors.NoDirectStorageAccess):
        store.get("secret")
    with core.init(checkpoint_storage=front.location, run="job") as ctx:
        assert ctx.info.latest_checkpoint is None


@pytest.mark.parametrize("front", ["moto", MINIO], indirect=True)
@pytest.mark.parametrize("may_delete", [True, False])
def test_heartbeats_leave_one_version_in_a_versioned_bucket(front, may_delete):
    store = open_store(f"s3://versioned-{os.urandom(4).hex()}")
    store.client.create_bucket(Bucket=store.bucket)
    store.client.put_bucket_versioning(Bucket=store.bucket, VersioningConfiguration={"Status": "Enabled"})
    if not may_delete:
        front.rule = lambda r: refusal(403, "AccessDenied") if r.method == "DELETE" else r.forward()
    for beat in range(4):
        heartbeat.write_heartbeat(store, "job", 1, {"status": str(beat)})
    assert heartbeat.read_heartbeat(store, "job", 1)["status"] == "3"
    versions = store.client.list_object_versions(Bucket=store.bucket)["Versions"]
    deletions = sum(request.method == "DELETE" for request in front.requests)
    assert (len(versions), deletions) == ((1, 3) if may_delete else (4, 1))


@pytest.mark.parametrize("front", [AZURITE], indirect=True)
def test_real_folders_on_azure_are_listed_as_folders_and_deleted_last(front):
    store = open_store(front.location)
    folders = [store.name_of(key) for key in ("c", "c/a", "c/a/b", "c/empty")]
    for folder in folders:
        store.client.upload_blob(folder, b"", metadata={"hdi_isfolder": "true"})
    store.put("c/a/b/file", b"1")
    left = {*folders, store.name_of("c/a/b/file")}

    def hierarchical(request):
        name = re.sub(rf".*?/{store.bucket}/", "", urllib.parse.unquote(request.path), count=1)
        if request.method != "DELETE":
            return request.forward()
        if name.endswith("/"):
            return 400, {"x-ms-error-code": "InvalidUri"}, b""
        if name in folders and "x-ms-delete-snapshots" in request.headers:
            return 400, {"x-ms-error-code": "OperationNotSupportedOnDirectory"}, b""
        if any(other.startswith(f"{name}/") for other in [*left]):
            return 409, {"x-ms-error-code": "DirectoryIsNotEmpty"}, b""
        left.discard(name)
        return request.forward()

    front.rule = hierarchical
    assert {item.key for item in store.list("c")} == {"c/a/", "c/a/b/", "c/a/b/file", "c/empty/"}
    for _ in range(2):
        store.delete_tree("c")
        assert left == set()


def test_a_mount_that_cannot_rename_folders_is_refused_with_the_way_out(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def rename(source, target, real=os.rename):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), source, None, target)
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr("pathlib.Path.rename", rename)
    with pytest.raises(errors.StorageError, match="give the bucket's URL"):
        core.init(checkpoint_storage=str(tmp_path), run="job").__enter__()


def test_on_macos_the_drives_cache_is_emptied_before_and_after_a_commit(tmp_path, monkeypatch):
    entry, flushes = tmp_path / "entry", []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: flushes.append((command, entry.exists())))
    assert filesystem.FilesystemStore(tmp_path).create("entry", b"1")
    assert flushes == [(51, False), (51, True)]


def test_a_stale_nfs_handle_is_opened_again(tmp_path, monkeypatch):
    stale = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))] * 2

    def open_on_nfs(*arguments):
        if stale:
            raise stale.pop()
        return open(*arguments)

    (tmp_path / "heartbeat").write_bytes(b"new")
    monkeypatch.setattr(filesystem, "open", open_on_nfs, raising=False)
    assert filesystem.FilesystemStore(tmp_path).get("heartbeat") == b"new"
