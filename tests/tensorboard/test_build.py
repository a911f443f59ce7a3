"""`tensorboard.build()`, as code written for Determined calls it."""

import pathlib

import boto3
import pytest
from boto3.exceptions import S3UploadFailedError

from determined_lite import tensorboard
from determined_lite.testing import get_dummy_env

TRIAL = "uuid-123/tensorboard/experiment/1/trial/1"
EXAMPLE = "events.out.tfevents.example"


@pytest.fixture(params=["ids", "env"])
def build(request):
    identity = ("uuid-123", "1", "1") if request.param == "ids" else (get_dummy_env(),)
    return lambda *args, **kwargs: tensorboard.build(*identity, *args, **kwargs)


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base/tensorboard").mkdir(parents=True)
    (tmp_path / "base/tensorboard" / EXAMPLE).touch()
    return tmp_path / "base"


class UploadOnlyClient:
    def __init__(self):
        self.objects = {}
        self.broken = False

    def upload_file(self, path, bucket, key, /):
        if self.broken:
            raise S3UploadFailedError()
        self.objects[bucket, key] = pathlib.Path(path).read_bytes()


@pytest.fixture
def s3_config(base, monkeypatch):
    monkeypatch.setattr(boto3, "client", lambda _, **__: UploadOnlyClient())
    return {
        "type": "s3",
        "bucket": "s3_bucket",
        "access_key": "key",
        "secret_key": "a_secret",
        "base_path": base,
    }


def test_the_public_names():
    for name in [name for name in vars(tensorboard) if name[0] != "_"]:
        assert getattr(tensorboard, name).__doc__
        assert name in dir(tensorboard)
    assert not hasattr(tensorboard, "EventFileWriter")


def test_the_dummy_environment():
    env = get_dummy_env()
    assert (env.det_cluster_id, env.det_experiment_id, env.det_trial_id) == ("uuid-123", "1", "1")
    assert env.experiment_config.batches_per_step() == 100
    env.experiment_config["scheduling_unit"] = 7
    assert env.experiment_config.batches_per_step() == 7
    assert get_dummy_env().experiment_config == {
        "resources": {"slots_per_trial": 1, "native_parallel": False}
    }


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({}, TypeError, "Missing 'type' parameter"),
        ({"type": 4}, TypeError, "must be a string"),
        ({"type": "unknown"}, TypeError, "Unknown storage type: unknown"),
        (None, TypeError, "must be a dict"),
        ({"type": "s3"}, KeyError, "bucket"),
        ({"type": "s3", "bucket": "b", "prefix": "my/invalid/../prefix"}, ValueError, "prefix"),
        (
            {"type": "shared_fs", "host_path": "/a/host", "storage_path": "../host_sibling"},
            ValueError,
            "host_path",
        ),
    ],
)
def test_bad_configs(build, config, error, message):
    with pytest.raises(error, match=message):
        build(config)


@pytest.mark.parametrize("bad", ["", " ", "..", "1/../2", "/"])
@pytest.mark.parametrize("position", range(3))
def test_an_id_cannot_widen_what_delete_removes(root, bad, position):
    ids = ["uuid-123", "1", "1"]
    ids[position] = bad
    with pytest.raises(ValueError, match="id"):
        tensorboard.build(*ids, root)


@pytest.mark.parametrize("spell", [str, pathlib.Path])
def test_shared_fs_paths(build, tmp_path, root, spell):
    config = {"type": "shared_fs", "host_path": spell(root), "base_path": spell("test_value")}
    manager = build(config)
    assert type(manager) is tensorboard.SharedFSTensorboardManager
    assert manager.base_path == pathlib.Path("test_value/tensorboard")
    assert manager.sync_path == pathlib.Path(TRIAL)
    assert manager.storage_path == root
    for storage_path in (root / "test_storage_path", "test_storage_path"):
        config["storage_path"] = spell(storage_path)
        assert build(config).storage_path == root / "test_storage_path"
        assert build({**config, "container_path": spell(tmp_path)}).storage_path == root / "test_storage_path"
        assert build(config, spell(tmp_path)).storage_path == tmp_path / "test_storage_path"
        assert build(config, container_path=spell(tmp_path)).storage_path == tmp_path / "test_storage_path"
    assert not list(tmp_path.iterdir())


def test_keywords_and_shortcuts(root):
    managers = [
        tensorboard.build(env=get_dummy_env(), checkpoint_config=str(root)),
        tensorboard.build(get_dummy_env(), config={"type": "directory", "container_path": root}),
        tensorboard.build(cluster_id="uuid-123", experiment_id=1, trial_id=1, checkpoint_config=root),
    ]
    assert [(m.storage_path, m.sync_path.as_posix()) for m in managers] == [(root, TRIAL)] * 3
    assert type(managers[1]) is tensorboard.DirectoryTensorboardManager


def test_listing(build, root, base):
    (base / "tensorboard/plugins").mkdir()
    (base / "tensorboard/plugins/host.trace.json").touch()
    events, trace = base / "tensorboard" / EXAMPLE, base / "tensorboard/plugins/host.trace.json"
    manager = build({"type": "shared_fs", "host_path": root, "base_path": base})
    assert manager.list_tfevents() == [events]
    assert manager.list_tb_files() == manager.to_sync() == [events, trace]
    assert manager.list_tb_files(0, lambda path: path.suffix == ".json") == [trace]
    assert manager.list_tb_files(trace.stat().st_mtime) == []
    manager.sync(lambda path: path == events)
    assert manager.to_sync() == [trace]


def test_a_missing_base_folder_is_empty_and_stays_missing(build, tmp_path, root):
    with build({"type": "shared_fs", "host_path": root, "base_path": tmp_path / "missing"}) as manager:
        assert manager.list_tfevents() == manager.list_tb_files(0) == []
        manager.sync()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("prefix", [None, "my/test/prefix/"])
def test_s3_uploads_through_the_plain_call(build, s3_config, prefix):
    manager = build({**s3_config, "prefix": prefix})
    assert type(manager) is tensorboard.S3TensorboardManager
    assert (manager.bucket, manager.prefix) == ("s3_bucket", (prefix or "").rstrip("/"))
    assert manager.client.objects == {}
    manager.sync()
    assert manager.client.objects == {("s3_bucket", f"{prefix or ''}{TRIAL}/{EXAMPLE}"): b""}


def test_an_s3_failure_comes_through_and_is_retried(build, s3_config):
    manager = build(s3_config)
    manager.client.broken = True
    with pytest.raises(S3UploadFailedError):
        manager.sync()
    manager.client.broken = False
    manager.sync()
    assert list(manager.client.objects) == [("s3_bucket", f"{TRIAL}/{EXAMPLE}")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("run/host.a.input_pipeline.pb", "run/host.a#3.input_pipeline.pb"),
        ("host.trace.json.gz", "host#3.trace.json.gz"),
        ("host_12.1619.pt.trace.json.gz", "host_12#3.1619.pt.trace.json.gz"),
        ("host.pt.trace.json", "host#3.pt.trace.json"),
        ("graph.pb", "graph.pb"),
    ],
)
def test_rank_aware_paths(name, expected):
    assert tensorboard.util.get_rank_aware_path(pathlib.Path(name), 3) == pathlib.Path(expected)
