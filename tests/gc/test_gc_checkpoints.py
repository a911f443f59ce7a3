import json
import logging
import pathlib

import pytest

from determined_lite import core, errors, open_run, storage
from determined_lite._internal.storage import locate, transfer
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite.exec import gc_checkpoints
from tests.support.processes import run_script
from tests.support.training import files_under, make_run, resumed_step, saved_steps


@pytest.fixture
def gc(tmp_path):
    """Runs the command with each keyword's value in a JSON file, and returns the exit code."""

    def run(location, *flags, **files):
        files = {"storage_config": location if isinstance(location, dict) else config_of(location), **files}
        for name, value in files.items():
            path = tmp_path / f"{name}.json"
            path.write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
            flags += (f"--{name.replace('_', '-')}", str(path))
        try:
            gc_checkpoints.main(flags)
        except SystemExit as exit:
            return exit.code
        return 0

    return run


def config_of(location):
    return locate.open_store(location).config


def keys(store, prefix):
    return sorted(item.key for item in store.list(prefix))


def test_a_deleted_checkpoint_leaves_the_record_and_the_run_resumes_before_it(any_storage, gc, caplog):
    first, second = make_run(any_storage, [1, 2])
    size = open_run("job", any_storage).checkpoints()[1].size

    assert gc(any_storage, delete=[second]) == 0

    store = locate.open_store(any_storage)
    assert keys(store, second) == [] and keys(store, first)
    assert saved_steps(any_storage) == [1] and resumed_step(any_storage) == 1
    assert f"Freed {size} bytes" in caplog.text
    assert gc(any_storage, delete=[second, "never-existed"]) == 0


def test_a_partly_deleted_checkpoint_can_be_downloaded_but_is_never_resumed(any_storage, gc, tmp_path):
    _, second = make_run(any_storage, [1, 2])

    assert gc(any_storage, delete=[second], globs=["state"]) == 0

    assert resumed_step(any_storage) == 1
    folder = open_run("job", any_storage).checkpoints()[1].download(tmp_path / "rest")
    assert sorted(files_under(folder)) == ["metadata.json", "step"]


@pytest.mark.parametrize("globs", [[], ["no-such-file"]])
def test_globs_that_match_nothing_change_nothing(folder_storage, gc, globs):
    [uuid] = make_run(folder_storage, [1])
    before = files_under(pathlib.Path(folder_storage))
    assert gc(folder_storage, delete=[uuid], globs=globs) == 0
    assert files_under(pathlib.Path(folder_storage)) == before


def test_globs_that_match_every_file_delete_the_checkpoint(folder_storage, gc):
    _, second = make_run(folder_storage, [1, 2])
    assert gc(folder_storage, delete=[second], globs=["*"]) == 0
    assert saved_steps(folder_storage) == [1]


def test_the_three_shapes_of_delete(folder_storage, gc):
    ids = make_run(folder_storage, [1, 2, 3, 4, 5])
    assert gc(folder_storage, delete={"checkpoints": [{"uuid": ids[0], "resources": {}}]}) == 0
    assert gc(folder_storage, "--delete", f"{ids[1]}, {ids[2]}") == 0
    assert gc(folder_storage, delete=[ids[3]]) == 0
    assert gc(folder_storage) == 0
    assert saved_steps(folder_storage) == [5]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_on_windows(folder_storage, gc, encoding):
    ids = make_run(folder_storage, [1, 2])
    assert gc(folder_storage, delete=f'[\r\n  "{ids[0]}"\r\n]\r\n'.encode(encoding)) == 0
    assert saved_steps(folder_storage) == [2]


def test_neighbours_with_longer_names_are_untouched(any_storage, gc, monkeypatch):
    store = locate.open_store(any_storage)
    events = [f"c1/tensorboard/experiment/{number}/trial/1/events" for number in (1, 10, 11)]
    for key in ["step1/a", "step10/a", *events]:
        store.put(key, b"x")
    monkeypatch.setenv("DET_CLUSTER_ID", "c1")

    assert gc(any_storage, "--delete-tensorboards", "--experiment-id", "1", delete=["step1"]) == 0

    assert keys(store, "step1") == [] and keys(store, "step10") == ["step10/a"]
    assert keys(store, "c1") == events[1:]


def test_bad_input_is_refused_before_the_first_deletion(folder_storage, gc, capsys, monkeypatch):
    [uuid] = make_run(folder_storage, [1])
    monkeypatch.setenv("DET_CLUSTER_ID", "local")
    cases = [
        *(
            ((), {"delete": [uuid, bad]}, "checkpoint id")
            for bad in ("", " ", "..", ".", "a/b", ".det-lite", 7)
        ),
        *(
            ((), {"delete": [uuid], "globs": ["step", bad]}, "glob")
            for bad in ("../*", "/etc/*", "a/../..", "")
        ),
        (("--delete", f"{uuid},,"), {}, "empty"),
        (("--delete", "missing.json"), {}, "cannot read missing.json"),
        ((), {"delete": [uuid], "globs": None}, "globs must be a list"),
        ((), {"delete": {"checkpoint": [uuid]}}, "must be"),
        ((), {"delete": f'["{uuid}",]'.encode()}, "not valid JSON"),
        ((), {"delete": f'{{"checkpoints": [], "checkpoints": ["{uuid}"]}}'.encode()}, "twice"),
        (("--delete-tensorboards",), {"delete": [uuid]}, "--experiment-id"),
        (("--delete-tensorboards", "--experiment-id", ""), {"delete": [uuid]}, "experiment id"),
        (("--log-level", "loud"), {"delete": [uuid]}, "log level"),
    ]
    for flags, files, cause in cases:
        assert gc(folder_storage, *flags, **files) == 2, (flags, files)
        assert cause in capsys.readouterr().err.splitlines()[-1]
    assert resumed_step(folder_storage) == 1


def test_shared_fs_means_host_path_and_cannot_leave_it(tmp_path, gc):
    host = tmp_path / "host"
    [inside] = make_run(host / "inner", [1])
    [outside] = make_run(tmp_path / "host_sibling", [1])
    config = {"type": "shared_fs", "host_path": str(host)}

    assert gc({**config, "storage_path": "../host_sibling"}, delete=[outside]) == 2
    assert gc({**config, "storage_path": "not-mounted"}, delete=[inside]) == 2
    assert gc({**config, "storage_path": "inner"}, delete=[inside]) == 0

    assert saved_steps(host / "inner") == [] and saved_steps(tmp_path / "host_sibling") == [1]


def test_a_missing_bucket_is_a_failure(bucket_storage, gc, caplog):
    config = config_of(bucket_storage)
    config = {**config, "container" if config["type"] == "azure" else "bucket": "no-such-bucket"}
    assert gc(config, delete=["some-id"]) == 1
    assert "Cannot delete checkpoint some-id" in caplog.text


def test_secrets_are_masked(moto_storage, gc, caplog):
    caplog.set_level(logging.INFO)
    config = {"type": "s3", "bucket": "no-such-bucket", "access_key": "key-id-1", "secret_key": "hunter2"}
    assert gc(config, "--log-level", "debug", delete=["some-id"]) == 1
    assert "no-such-bucket" in caplog.text and "hunter2" not in caplog.text and "key-id-1" not in caplog.text


@pytest.mark.parametrize(
    ("value", "code", "kept"), [("false", 0, True), ("0", 0, True), ("nah", 2, True), ("true", 0, False)]
)
def test_the_tensorboard_variable_is_a_boolean(folder_storage, gc, monkeypatch, value, code, kept):
    store = locate.open_store(folder_storage)
    store.put("c1/tensorboard/experiment/1/trial/1/events", b"x")
    monkeypatch.setenv("DET_CLUSTER_ID", "c1")
    monkeypatch.setenv("DET_DELETE_TENSORBOARDS", value)
    assert gc(folder_storage, "--experiment-id", "1") == code
    assert bool(keys(store, "c1/tensorboard/experiment/1")) == kept


def test_the_module_takes_everything_from_variables(folder_storage, tmp_path):
    first, _ = make_run(folder_storage, [1, 2])
    for name, value in {"config": config_of(folder_storage), "ids": [first], "globs": ["**/*"]}.items():
        (tmp_path / name).write_text(json.dumps(value))
    env = {"DET_STORAGE_CONFIG": "config", "DET_DELETE": "ids", "DET_GLOB": "globs"}
    module = ("-m", "determined_lite.exec.gc_checkpoints")

    assert "Would free" in run_script(tmp_path, *module, env={**env, "DET_DRY_RUN": ""})
    assert saved_steps(folder_storage) == [1, 2]
    assert run_script(tmp_path, *module, env={**env, "DET_LOG_LEVEL": "ERROR"}) == ""
    assert saved_steps(folder_storage) == [2]
    assert "determined_lite 0." in run_script(tmp_path, *module, "--version")


def test_one_failure_does_not_stop_the_others_and_a_live_save_is_left_alone(folder_storage, gc):
    first, _ = make_run(folder_storage, [1, 2], name="other")
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1.0})
        with ctx.checkpoint.store_path({"steps_completed": 1}) as (path, live):
            (path / "weights").write_text("w")
            assert gc(folder_storage, "--dry-run", delete=[live]) == 1
            assert gc(folder_storage, "--dry-run", delete=[first, "never-existed"]) == 0
            assert gc(folder_storage, delete=[live, first]) == 1
    assert gc(folder_storage, "--dry-run", delete=["local"]) == 1
    assert gc(folder_storage, delete=["local"]) == 1  # where the TensorBoard files are

    assert saved_steps(folder_storage, "other") == [2] and saved_steps(folder_storage) == [1]
    assert keys(FilesystemStore(folder_storage), "local/tensorboard/experiment/job")


@pytest.mark.parametrize(
    "any_storage", ["folder", pytest.param("minio", marks=pytest.mark.services)], indirect=True
)
def test_more_than_a_thousand_objects(any_storage, gc):
    store = locate.open_store(any_storage)
    transfer.upload(store, "big", {"keep": [b"x"], **{f"shards/{n}.bin": [b"x"] for n in range(1100)}})
    assert gc(any_storage, delete=["big"], globs=["**/*.bin"]) == 0
    assert keys(store, "big") == ["big/keep", "big/shards/"]


def test_the_function_returns_survivors_and_takes_the_older_call(folder_storage):
    first, second = make_run(folder_storage, [1, 2])
    manager = storage.from_string(folder_storage)

    assert gc_checkpoints.delete_checkpoints(manager, [{"uuid": first}], True) == {}
    left = gc_checkpoints.delete_checkpoints(manager, [second], ["*.json", "step"], dry_run=False)

    assert left == {second: {"state/": 0, "state/total": 1}}
    assert resumed_step(folder_storage) == 1
    with pytest.raises(errors.StorageError, match="1 of 2") as failure:
        FilesystemStore(folder_storage).put("nested/.det-lite/probe.json", b"")
        gc_checkpoints.delete_checkpoints(manager, ["nested", first])
    assert failure.value.survivors == {first: {}}


def test_a_dangling_link_does_not_protect_a_checkpoint(tmp_path, gc):
    folder = tmp_path / "storage" / "0c1f7a52-6d0e-4f0b-9d55-3f2a1b7c9e10"
    folder.mkdir(parents=True)
    (folder / "weights").write_text("weights")
    (folder / "latest").symlink_to(tmp_path / "gone")

    assert gc(str(folder.parent), delete=[folder.name]) == 0

    assert not folder.exists()
