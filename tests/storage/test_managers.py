"""Determined's storage managers, and the inputs that make Determined lose data."""

import glob
import importlib
import os
import pathlib
import tempfile

import pytest
from hypothesis import given, settings, strategies as st

from determined_lite import errors, storage
from determined_lite._internal.storage import paths
from tests.storage.trees import TREE, read_tree, write_tree
from tests.support.stores import BUCKET

SIZES = {path: len(data or b"") for path, data in TREE.items()}


@pytest.fixture
def manager(any_storage, staging_root):
    return storage.from_string(any_storage)


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "source", TREE)


def restored(manager, storage_id):
    with manager.restore_path(storage_id) as path:
        return read_tree(path)


def test_store_restore_and_delete(manager, staging_root):
    with manager.store_path("c") as path:
        write_tree(path, TREE)
    assert manager.store_path_is_direct_access() == path.exists()
    assert restored(manager, "c") == TREE
    assert manager.delete("c") == manager.delete("c", ["**/*"]) == manager.delete("c", ["*.pt"]) == {}
    with pytest.raises(errors.CheckpointNotFound, match="no checkpoint c in"):
        restored(manager, "c")
    storage.validate_manager(manager)
    assert os.listdir(staging_root) == []


def test_an_exception_in_the_block_leaves_nothing(manager, staging_root):
    with pytest.raises(KeyError), manager.store_path("c") as path:
        write_tree(path, TREE)
        raise KeyError
    assert [*manager._store.list("c")] == os.listdir(staging_root) == []


def test_paths_and_selectors_pick_files(manager, source, tmp_path):
    manager.upload(source, "c", {"weights.pt", "empty/", "sub/deep/state.pt"})
    manager.download("c", tmp_path / "back", lambda path: path != "weights.pt")
    assert [*sorted(read_tree(tmp_path / "back"))] == ["empty/", "sub/", "sub/deep/", "sub/deep/state.pt"]
    with pytest.raises(errors.StorageError, match="typo is not in"):
        manager.upload(source, "d", {"typo"})
    assert read_tree(source) == TREE


def test_globs_delete_a_part_and_report_the_rest(manager, source):
    manager.upload(source, "c")
    assert manager.delete("c", []) == SIZES
    left = {path: size for path, size in SIZES.items() if not path.endswith(".pt")}
    assert manager.delete("c", ["**/*.pt"]) == left
    assert restored(manager, "c").keys() == left.keys()
    assert manager.delete("c", ["sub", "empty/", "nothing/"]) == {".hidden": 1, "nothing": 0}
    assert restored(manager, "c") == {".hidden": b"h", "nothing": b""}


def test_bad_ids_and_globs_harm_nothing(manager, source, tmp_path):
    manager.upload(source, "c")
    for bad in ("", " ", ".", "..", "/", "../c", "c/..", ".det-lite"):
        for call in (
            manager.delete,
            manager.pre_store_path,
            lambda name: manager.upload(source, name),
            lambda name: manager.download(name, tmp_path / "back"),
            lambda name: restored(manager, name),
        ):
            with pytest.raises(ValueError, match="not a valid checkpoint id"):
                call(bad)
    for bad in ("../*", "sub/../../c", "/etc/*", "", ".", "./"):
        with pytest.raises(ValueError, match="glob"):
            manager.delete("c", ["**/*", bad])
    with pytest.raises(TypeError, match="list of strings"):
        manager.delete("c", "*.pt")
    assert restored(manager, "c") == TREE


def test_step1_is_not_step10(manager, source, tmp_path):
    manager.upload(source, "step10")
    with pytest.raises(errors.CheckpointNotFound):
        manager.download("step1", tmp_path / "back")
    manager.upload(source, "step1", {"weights.pt"})
    assert restored(manager, "step1") == {"weights.pt": b"weights"}
    manager.delete("step1", ["**/*"])
    assert restored(manager, "step10") == TREE


def test_a_stored_key_with_dots_reaches_nothing_else(moto_storage, source, tmp_path):
    manager = storage.from_string(moto_storage)
    for name in ("c", "other"):
        manager.upload(source, name)
    manager._store.client.put_object(Bucket=BUCKET, Key=f"{manager.prefix}/c/../other/weights.pt", Body=b"!")
    with pytest.raises(errors.CheckpointCorrupt, match="not a path inside"):
        manager.download("c", tmp_path / "target/c")
    assert not (tmp_path / "target").exists()
    manager.delete("c")
    assert [*manager._store.list("c")] == []
    assert restored(manager, "other") == TREE


def test_deletion_does_not_follow_links(tmp_path, source):
    manager = storage.SharedFSStorageManager(tmp_path / "store")
    (manager.pre_store_path("c") / "data").symlink_to(source)
    (tmp_path / "store/linked").symlink_to(source)
    manager.delete("c", ["data/*.pt", "**/*.pt"])
    with pytest.raises(errors.StorageError, match="it is a link"):
        manager.delete("linked", ["*.pt"])
    for name in ("c", "linked"):
        manager.delete(name)
    assert (read_tree(source), read_tree(tmp_path / "store")) == (TREE, {})


PARTS = st.sampled_from(["*", "**", "*.pt", ".*", "sub", "deep", "s?[a-c]", "empty", "weights.pt"])


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(PARTS, min_size=1, max_size=3).map("/".join), st.sampled_from(["", "/"]))
@pytest.mark.slow
def test_globs_match_as_pythons_do(pattern, end):
    tree = {**TREE, ".cache/": None, ".cache/old.pt": b"1"}
    with tempfile.TemporaryDirectory() as folder:
        root = write_tree(pathlib.Path(folder), tree)
        matches = [
            pathlib.Path(m) for m in glob.glob(f"{root}/{pattern}{end}", recursive=True) if os.path.exists(m)
        ]
    expected = {path for path in tree if not any((root / path).is_relative_to(match) for match in matches)}
    everything = pattern + end == "**/*"
    assert paths.survivors(dict.fromkeys(tree, 0), [pattern + end]).keys() == (
        set() if everything else expected
    )


def test_staging_is_fresh_and_where_it_was_asked_for(moto_storage, staging_root, tmp_path, source):
    manager = storage.S3StorageManager(
        BUCKET, prefix=moto_storage.rpartition("/")[2], temp_dir=tmp_path / "own"
    )
    manager.upload(source, "c")
    with manager.restore_path("c") as first, manager.restore_path("c") as second:
        assert first != second
        assert first.parent == second.parent == tmp_path / "own"
    assert os.listdir(tmp_path / "own") == []
    with pytest.raises(errors.StorageError, match=r"staging folder.*temp_dir"):
        storage.S3StorageManager(BUCKET, temp_dir=source / "weights.pt").pre_store_path("c")


def test_a_folder_needs_no_staging(tmp_path, source, monkeypatch):
    for name in ("TMPDIR", "DET_LITE_STAGING"):
        monkeypatch.setenv(name, str(source / "weights.pt"))
    storage.validate_config({"type": "shared_fs", "host_path": tmp_path / "store"}, None)
    assert os.listdir(tmp_path / "store") == []


def test_validation_finds_a_missing_bucket(moto_storage, staging_root):
    with pytest.raises(errors.StorageError, match="'missing' does not exist"):
        storage.validate_config({"type": "s3", "bucket": "missing"}, None)
    assert os.listdir(staging_root) == []


def test_determineds_module_paths_lead_here():
    assert importlib.import_module("determined_lite.common.storage").build is storage.build
    for module, name in [
        ("base", "StorageManager"),
        ("cloud", "CloudStorageManager"),
        ("shared", "SharedFSStorageManager"),
        ("directory", "DirectoryStorageManager"),
        ("s3", "S3StorageManager"),
        ("gcs", "GCSStorageManager"),
        ("azure", "AzureStorageManager"),
    ]:
        alias = importlib.import_module(f"determined_lite.common.storage.{module}")
        assert getattr(alias, name) is getattr(storage, name)


def test_we_and_determined_restore_each_others_checkpoints(manager, source, tmp_path):
    from determined.common import storage as theirs

    config = {key: value for key, value in manager._store.config.items() if value}
    if config["type"] == "azure":
        # Determined cannot list under a prefix there.
        connection_string = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
        config = {"type": "azure", "container": BUCKET, "connection_string": connection_string}
    ours, determined = storage.build(config, None), theirs.build(config, None)
    for writer, reader in ((ours, determined), (determined, ours)):
        name = os.urandom(8).hex()
        writer.upload(source, name)
        reader.download(name, tmp_path / name)
        assert read_tree(tmp_path / name) == TREE
