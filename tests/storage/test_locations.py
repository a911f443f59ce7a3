"""What users may write for a storage location."""

import pathlib

import boto3
import pytest

from determined_lite import storage
from determined_lite._internal.storage.locate import location_text, open_config, open_store
from tests.support.processes import run_script
from tests.support.stores import azure_connection_string

NOWHERE = "http://127.0.0.1:1"
S3 = {"type": "s3", "bucket": "b", "access_key": "key", "secret_key": "secret", "endpoint_url": NOWHERE}


@pytest.mark.parametrize(
    ("location", "url"),
    [
        ("/data/a#b?c", "/data/a#b?c"),
        (pathlib.Path("/data"), "/data"),
        ("file:///data/a%20b", "/data/a b"),
        ("file://localhost/data", "/data"),
        ("S3://bucket//a/./b/", "s3://bucket/a/b"),
        ("gs://bucket", "gs://bucket"),
        ("az://box/a/", "az://box/a"),
        ('{"type": "gcs", "bucket": "b", "prefix": null}', "gs://b"),
        ({"type": "directory", "container_path": pathlib.Path("/data")}, "/data"),
        ({"type": "shared_fs", "host_path": "/host", "storage_path": "a", "save_trial_best": 1}, "/host/a"),
        ({"type": "shared_fs", "host_path": "/host/", "storage_path": "/host/a"}, "/host/a"),
        ({"type": "shared_fs", "host_path": "/host", "checkpoint_path": "old"}, "/host/old"),
        (storage.SharedFSStorageManager("/data"), "/data"),
    ],
)
def test_locations(location, url, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection_string(NOWHERE))
    assert open_store(location).url == location_text(location) == url


@pytest.mark.parametrize(
    ("location", "complaint"),
    [
        ("", "empty"),
        (" ", "empty"),
        ("hdfs://a/b", "Unknown storage scheme"),
        ("s3://", "not of the form"),
        (pathlib.Path("s3://bucket/a"), "not a Path"),
        ("s3://key:hunter2@bucket/a", "more than a bucket"),
        ("s3://bucket/a/../b", "must not contain '..'"),
        ("file://data/a", "three slashes"),
        ('{"secret_key": "hunter2"', "like JSON"),
        (3, "not int"),
        ({}, "Missing 'type' parameter"),
        ({"type": 4}, "must be a string"),
        ({"type": "unknown"}, "Unknown storage type: unknown"),
        ({"type": "s3"}, "needs 'bucket'"),
        ({"type": "s3", "bucket": "s3://b"}, "no bucket name"),
        ({**S3, "prefx": "a"}, "Unknown key 'prefx'"),
        ({**S3, "secret_key": None}, "both access_key and secret_key"),
        ({"type": "azure", "container": "c"}, "needs an account"),
        ({"type": "azure", "container": "c", "connection_string": "hunter2"}, "malformed"),
        ({"type": "azure", "container": "c", "connection_string": "a", "account_url": "b"}, "not both"),
        ({"type": "directory", "container_path": ""}, "must not be empty"),
        ({"type": "shared_fs", "host_path": "host"}, "absolute"),
        ({"type": "shared_fs", "host_path": "/host", "storage_path": "../host_sibling"}, "subdirectory"),
        ({"type": "shared_fs", "host_path": "/host", "storage_path": "/host2"}, "subdirectory"),
    ],
)
def test_bad_locations(location, complaint, monkeypatch):
    for name in ("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises((ValueError, TypeError), match=complaint) as caught:
        open_store(location)
    assert "hunter2" not in str(caught.value)


def test_a_cluster_mounts_host_path_elsewhere():
    config = {"type": "shared_fs", "host_path": "/host", "storage_path": "/host/a"}
    assert open_config(config, "/mount").url == storage.build(config, "/mount")._store.url == "/mount/a"
    assert storage.build({"type": "directory", "container_path": "/a"}, "/mount")._store.url == "/a"


def test_any_location_passes_through_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for location in (
        "relative",
        {**S3, "temp_dir": "/scratch"},
        {"type": "gcs", "bucket": "b", "prefix": "a#b"},
    ):
        original = open_store(location)
        monkeypatch.setenv("DET_LITE_STORAGE", location_text(location))
        monkeypatch.chdir("/")
        assert (open_store().config, open_store().temp_dir) == (original.config, original.temp_dir)


def test_a_foreign_manager_is_told_what_it_lacks():
    class Homemade(storage.StorageManager):
        pass

    with pytest.raises(TypeError, match="Homemade is a storage manager of your own"):
        open_store(Homemade("/data"))


def test_s3_files_go_through_upload_file_alone(monkeypatch, tmp_path):
    class Fake:
        def upload_file(self, path, bucket, key, /):
            raise boto3.exceptions.S3UploadFailedError(path, bucket, key)

    monkeypatch.setattr(boto3, "client", lambda _, **__: Fake())
    with pytest.raises(boto3.exceptions.S3UploadFailedError) as caught:
        open_store({**S3, "prefix": "/p/"}).put_file(tmp_path / "events", "a/events")
    assert caught.value.args == (str(tmp_path / "events"), "b", "p/a/events")


def test_client_libraries_load_on_first_use_and_a_missing_one_is_named(tmp_path):
    script = """if True:
        import sys
        from determined_lite import storage
        storage.validate_manager(storage.from_string("folder"))
        print(sorted({"boto3", "google.auth", "requests", "rich", "azure"} & sys.modules.keys()))
        sys.modules["azure"] = None
        storage.from_string("az://box")
    """
    output = run_script(tmp_path, "-c", script, expect=1)
    assert output.startswith("[]")
    assert "install determined-lite[azure]" in output
