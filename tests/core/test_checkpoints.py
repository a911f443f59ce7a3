import json
import os
import pathlib
import subprocess
import sys
import threading

import numpy as np
import pytest

from determined_lite import core, errors, list_runs, open_run, storage
from determined_lite._internal.record.manifest import read_manifest
from determined_lite._internal.storage import locate
from tests.support.processes import run_script, write_script
from tests.support.training import files_under, make_run, restore, resumed_step, save, saved_steps


@pytest.fixture
def root(folder_storage):
    return pathlib.Path(folder_storage)


@pytest.fixture
def ctx(root):
    with core.init(checkpoint_storage=root, run="job") as context:
        yield context


def checkpoint_folders(root):
    return sorted(path.name for path in root.iterdir() if path.name not in (".det-lite", "local"))


def make_tree(folder, outside):
    (outside / "shared").mkdir(parents=True)
    (outside / "shared" / "vocab").write_text("abc")
    (folder / "empty").mkdir(parents=True)
    (folder / "weights").write_bytes(b"123")
    (folder / "file-link").symlink_to(outside / "shared" / "vocab")
    (folder / "folder-link").symlink_to(outside / "shared")
    os.link(outside / "shared" / "vocab", folder / "hard-link")


@pytest.mark.parametrize("method", ["upload", "store_path"])
def test_a_tree_round_trips_with_links_as_their_targets(any_storage, tmp_path, method):
    metadata = {"steps_completed": np.int64(3), "loss": np.float32(0.5), "shape": (1, 2)}
    with core.init(checkpoint_storage=any_storage) as ctx:
        if method == "upload":
            make_tree(tmp_path / "source", tmp_path / "outside")
            before = sorted(os.listdir(tmp_path / "source"))
            uuid = ctx.checkpoint.upload(tmp_path / "source", metadata)
            assert sorted(os.listdir(tmp_path / "source")) == before
            assert (tmp_path / "source" / "file-link").is_symlink()
        else:
            with ctx.checkpoint.store_path(metadata) as (path, uuid):
                make_tree(path, tmp_path / "outside")
        (tmp_path / "outside" / "shared" / "vocab").write_text("changed later")

        ctx.checkpoint.download(uuid, tmp_path / "copy")
        with ctx.checkpoint.restore_path(uuid) as path:
            assert files_under(path) == files_under(tmp_path / "copy") and (path / "empty").is_dir()
        stored = ctx.checkpoint.get_metadata(uuid)

    files = files_under(tmp_path / "copy")
    assert (
        json.loads(files.pop("metadata.json"))
        == stored
        == {"steps_completed": 3, "loss": 0.5, "shape": [1, 2]}
    )
    assert files == {"weights": b"123", "file-link": b"abc", "folder-link/vocab": b"abc", "hard-link": b"abc"}
    assert (tmp_path / "copy" / "empty").is_dir()


def test_selectors_see_relative_paths(any_storage, tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STAGING", str(tmp_path / "staging"))
    make_run(any_storage, [1])
    seen = []
    with core.init(checkpoint_storage=any_storage, run="job") as ctx:
        uuid = ctx.info.latest_checkpoint
        with ctx.checkpoint.restore_path(uuid, selector=lambda path: path == "step") as path:
            expected = ["step"] if "://" in any_storage else ["metadata.json", "state", "step"]
            assert sorted(os.listdir(path)) == expected
        ctx.checkpoint.download(
            uuid, tmp_path / "some", selector=lambda path: seen.append(path) or "/" in path
        )
        partial = ctx.checkpoint.upload(tmp_path / "some", selector=lambda path: path.endswith("/"))
        ctx.checkpoint.download(partial, tmp_path / "none")
    assert sorted(seen) == ["metadata.json", "state/", "state/total", "step"]
    assert list(files_under(tmp_path / "some")) == ["state/total"]
    assert list(files_under(tmp_path / "none")) == ["metadata.json"]
    assert list((tmp_path / "staging").glob("*")) == []


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"a": {"b": [object()]}}, r"metadata\['a'\]\['b'\]\[0\] is a object"),
        ({"steps_completed": "ten"}, "whole number"),
        ({"steps_completed": -1}, "0 or more"),
        ({1: "a", "1": "b"}, "two keys"),
        ([1], "must be a dict"),
    ],
)
def test_metadata_is_checked_before_anything_is_stored(ctx, root, tmp_path, metadata, cause):
    with pytest.raises((TypeError, ValueError), match=cause), ctx.checkpoint.store_path(metadata):
        pytest.fail("the block ran")
    with pytest.raises((TypeError, ValueError), match=cause):
        ctx.checkpoint.upload(tmp_path, metadata)
    assert checkpoint_folders(root) == []


def test_metadata_may_be_absent_or_filled_in_during_the_block(ctx, root):
    metadata = {}
    with ctx.checkpoint.store_path() as (_, bare):
        pass
    with ctx.checkpoint.store_path(metadata) as (_, filled):
        metadata["steps_completed"] = 7
    assert ctx.checkpoint.get_metadata(bare) == {}
    assert ctx.checkpoint.get_metadata(filled) == {"steps_completed": 7}
    assert saved_steps(root) == [None, 7]


def test_a_metadata_file_of_the_users_own_is_kept(ctx, caplog):
    with ctx.checkpoint.store_path({"steps_completed": 1}) as (path, uuid):
        (path / "metadata.json").write_text("mine")
    with ctx.checkpoint.restore_path(uuid) as path:
        assert (path / "metadata.json").read_text() == "mine"
    assert ctx.checkpoint.get_metadata(uuid) == {"steps_completed": 1}
    assert "stored unchanged" in caplog.text


def test_an_exception_in_the_block_commits_nothing_and_leaves_no_files(any_storage):
    with core.init(checkpoint_storage=any_storage, run="job") as ctx:
        with pytest.raises(ZeroDivisionError), ctx.checkpoint.store_path() as (path, uuid):
            (path / "half").write_text("x")
            raise ZeroDivisionError
        with pytest.raises(errors.CheckpointNotFound):
            ctx.checkpoint.get_metadata(uuid)
    assert not path.exists() and saved_steps(any_storage) == []
    store = locate.open_store(any_storage)
    assert list(store.list(uuid)) == [] and read_manifest(store, uuid).stage == "deleted"


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
def test_files_that_cannot_be_committed_are_kept_and_the_error_says_where(any_storage, tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STAGING", str(tmp_path))
    with core.init(checkpoint_storage=any_storage, run="job") as ctx:
        with pytest.raises(errors.StorageError, match="dangling") as failure:
            with ctx.checkpoint.store_path() as (path, _):
                (path / "weights").write_text("weeks of work")
                (path / "dangling").symlink_to(tmp_path / "nowhere")
    assert f"kept in {path}" in str(failure.value)
    assert (path / "weights").read_text() == "weeks of work" and saved_steps(any_storage) == []


def test_an_uncommitted_checkpoint_cannot_be_restored_by_id(ctx):
    with ctx.checkpoint.store_path() as (path, uuid):
        (path / "half").write_text("x")
        with pytest.raises(errors.CheckpointNotFound, match="never committed"):
            ctx.checkpoint.download(uuid, path.parent / "copy")


@pytest.mark.parametrize("bad", ["", " ", "..", "../job", "a/..", ".det-lite"])
def test_ids_and_names_that_could_leave_their_folder_are_refused(ctx, root, tmp_path, bad):
    save(ctx, 1)
    calls = [
        lambda: ctx.checkpoint.delete(bad),
        lambda: ctx.checkpoint.get_metadata(bad),
        lambda: ctx.checkpoint.download(bad, tmp_path),
        lambda: core.init(checkpoint_storage=root, run=bad),
        lambda: open_run(bad, root),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="is not a valid"):
            call()
    assert saved_steps(root) == [1]


def test_an_unknown_id_names_the_storage(ctx, root, tmp_path):
    (root / "datasets").mkdir()
    (root / "datasets" / "train.txt").write_text("x")
    for call in (ctx.checkpoint.delete, ctx.checkpoint.get_metadata):
        with pytest.raises(errors.CheckpointNotFound, match=f"no checkpoint 'nope' in {root}"):
            call("nope")
    with pytest.raises(errors.Error, match="left alone"):
        ctx.checkpoint.delete("datasets")
    assert (root / "datasets" / "train.txt").exists()


def test_upload_refuses_what_is_no_folder_or_holds_the_storage(tmp_path):
    with core.init(checkpoint_storage=tmp_path / "runs") as ctx:
        for source in (None, tmp_path / "missing"):
            with pytest.raises(FileNotFoundError, match="needs a folder"):
                ctx.checkpoint.upload(source)
        with pytest.raises(ValueError, match="contains the checkpoint storage"):
            ctx.checkpoint.upload(tmp_path)


def test_delete_can_be_repeated_and_reaches_other_runs(ctx, root):
    [other] = make_run(root, [5], name="other")
    first, second = save(ctx, 1), save(ctx, 2)
    for uuid in (first, first, other):
        ctx.checkpoint.delete(uuid)
    assert saved_steps(root) == [2] and saved_steps(root, "other") == []
    assert checkpoint_folders(root) == [second]
    with pytest.raises(errors.CheckpointNotFound, match="was deleted"):
        ctx.checkpoint.get_metadata(first)


def test_a_checkpoint_without_a_manifest_restores_unverified(ctx, root, tmp_path):
    (root / "theirs").mkdir()
    (root / "theirs" / "metadata.json").write_text('{"steps_completed": 9}')
    ctx.checkpoint.download("theirs", tmp_path)
    assert ctx.checkpoint.get_metadata("theirs") == json.loads((tmp_path / "metadata.json").read_text())
    ctx.checkpoint.delete("theirs")
    assert checkpoint_folders(root) == []


DAMAGE = {
    "a changed byte": lambda store, uuid: store.put(f"{uuid}/state/total", b"7"),
    "a shortened file": lambda store, uuid: store.put(f"{uuid}/step", b""),
    "a missing file": lambda store, uuid: store.delete(f"{uuid}/step"),
    "a missing folder": lambda store, uuid: store.delete_tree(uuid),
    "a missing manifest": lambda store, uuid: store.delete(f".det-lite/manifests/{uuid}.json"),
    "a damaged manifest": lambda store, uuid: store.put(f".det-lite/manifests/{uuid}.json", b"{"),
}


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
@pytest.mark.parametrize("damage", DAMAGE)
def test_resume_passes_over_damage_but_a_request_by_id_does_not(any_storage, tmp_path, damage, caplog):
    good, bad = make_run(any_storage, [1, 2])
    DAMAGE[damage](locate.open_store(any_storage), bad)
    with core.init(checkpoint_storage=any_storage, run="job") as ctx:
        assert ctx.info.latest_checkpoint == good and restore(ctx) == 1
        with pytest.raises(errors.CheckpointCorrupt), ctx.checkpoint.restore_path(bad):
            pass
        with pytest.raises(errors.CheckpointCorrupt):
            ctx.checkpoint.download(bad, tmp_path)
    assert f"CHECKPOINT {bad} IS DAMAGED" in caplog.text
    assert open_run("job", any_storage).attempts[-1].resumed_from == good


def test_with_every_checkpoint_damaged_the_run_fails_until_one_is_repaired(root):
    ids = make_run(root, [1, 2])
    for uuid in ids:
        (root / uuid / "step").write_text("9")
    threads = threading.enumerate()
    with pytest.raises(errors.CheckpointCorrupt, match="Every checkpoint"):
        core.init(checkpoint_storage=root, run="job")
    assert open_run("job", root).state == "failed" and set(threading.enumerate()) <= set(threads)

    (root / ids[1] / "step").write_text("2")
    assert resumed_step(root) == 2


def test_damage_between_init_and_restore_is_found(root):
    [uuid] = make_run(root, [1])
    with core.init(checkpoint_storage=root, run="job") as ctx:
        (root / uuid / "step").write_text("12")
        with pytest.raises(errors.CheckpointCorrupt, match="step"):
            restore(ctx)


def test_order_is_commit_order_whatever_the_steps(root):
    make_run(root, [50, 10])
    assert resumed_step(root) == 10


def test_a_warm_start_is_pinned_and_used_only_until_the_run_has_a_checkpoint(root):
    [source] = make_run(root, [5], name="base")
    with core.init(checkpoint_storage=root, run="tune", warm_start=source) as ctx:
        assert ctx.info.latest_checkpoint == source and restore(ctx) == 5
        own = save(ctx, 1)
    make_run(root, [6, 7], name="base", keep=core.Keep(latest=1))
    with core.init(checkpoint_storage=root, run="tune", warm_start="long gone") as ctx:
        assert ctx.info.latest_checkpoint == own
    assert saved_steps(root, "base") == [5, 7]


def test_a_warm_start_from_a_folder_a_file_or_another_storage(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "model.pt").write_text("w")
    for source in ("weights", tmp_path / "weights" / "model.pt"):
        with core.init(checkpoint_storage=root, warm_start=source) as ctx:
            ctx.checkpoint.download(ctx.info.latest_checkpoint, tmp_path / "copy")
            assert files_under(tmp_path / "copy") == {"model.pt": b"w"}
            assert ctx.checkpoint.get_metadata(ctx.info.latest_checkpoint) == {}

    [uuid] = make_run(tmp_path / "elsewhere", [3])
    with core.init(checkpoint_storage=root, warm_start=tmp_path / "elsewhere" / uuid) as ctx:
        assert restore(ctx) == 3
    assert open_run("job", tmp_path / "elsewhere").checkpoints()[0].pinned

    for missing in ("no-such-id", "no/such/path"):
        with pytest.raises(errors.CheckpointNotFound, match=missing):
            core.init(checkpoint_storage=root, warm_start=missing)


def test_a_script_that_ignores_its_resume_point_loses_nothing(root, caplog):
    with core.init(checkpoint_storage=root, run="job") as ctx:
        ctx.train.report_training_metrics(100, {"loss": 0.1})
        save(ctx, 100)
    with core.init(checkpoint_storage=root, run="job", keep=core.Keep(latest=1)) as ctx:
        for step in (1, 2):
            ctx.train.report_training_metrics(step, {"loss": 5.0})
            save(ctx, step)

    run = open_run("job", root)
    assert caplog.text.count("HAS STARTED OVER") == 1
    assert [(c.steps_completed, c.pinned) for c in run.checkpoints()] == [(100, True), (2, False)]
    assert [row["steps_completed"] for row in run.metrics()] == [1, 2]
    assert run.metrics(all_attempts=True)[0] == {
        "loss": 0.1,
        "steps_completed": 100,
        "attempt": 1,
        "abandoned": True,
    }


def test_storage_comes_from_a_manager_a_config_the_environment_or_the_data_folder(tmp_path, monkeypatch):
    make_run(None, [1], name="default")
    assert [run.name for run in list_runs()] == ["default"]

    config = {"type": "directory", "container_path": str(tmp_path)}
    make_run(config, [1])
    make_run(None, [2], storage_manager=storage.build(config, None))
    make_run(tmp_path.as_uri(), [3])
    monkeypatch.setenv("DET_LITE_STORAGE", str(tmp_path))
    make_run(None, [4])
    assert saved_steps(tmp_path) == [1, 2, 3, 4]


def test_storage_that_cannot_be_written_is_found_at_init(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.StorageError, match=r"Cannot write .*Check the path"):
        core.init(checkpoint_storage=tmp_path / "file" / "runs")


def test_a_missing_bucket_is_found_at_init(bucket_storage):
    with pytest.raises(errors.StorageError, match="no-such-bucket"):
        core.init(checkpoint_storage=bucket_storage.replace("checkpoints", "no-such-bucket"))


def test_a_folder_needs_no_temporary_directory(root, tmp_path):
    script = write_script(
        tmp_path / "train.py",
        """
        import tempfile
        from determined_lite import core

        tempfile.tempdir = "/dev/null/unusable"
        with core.init(run="job") as ctx:
            ctx.train.report_training_metrics(1, {"loss": 1.0})
            with ctx.checkpoint.store_path({"steps_completed": 1}) as (path, _):
                (path / "weights").write_text("w")
        """,
    )
    run_script(tmp_path, script, env={"DET_LITE_STORAGE": root})
    assert saved_steps(root) == [1]


@pytest.mark.services
def test_a_full_disk_is_named_and_the_run_goes_on_from_its_last_checkpoint(tmp_path):
    script = write_script(
        tmp_path / "train.py",
        """
        import pathlib, pytest
        from determined_lite import core, errors, open_run

        pathlib.Path("big").mkdir()
        pathlib.Path("big/weights").write_bytes(bytes(2 << 20))
        with pytest.raises(errors.StorageError, match="No space left.*free some space"):
            with core.init(checkpoint_storage="disk", run="job") as ctx:
                with ctx.checkpoint.store_path() as (path, good):
                    (path / "weights").write_text("small")
                with pytest.raises(errors.StorageError, match="No space left.*free some space"):
                    ctx.checkpoint.upload("big")
                with ctx.checkpoint.store_path() as (path, _):
                    (path / "weights").write_bytes(bytes(2 << 20))
        assert open_run("job", "disk").state == "failed"
        assert [path.name for path in pathlib.Path("disk").glob("*-*-*")] == [good]
        with core.init(checkpoint_storage="disk", run="job") as ctx:
            assert ctx.info.latest_checkpoint == good
        """,
    )
    (tmp_path / "disk").mkdir()
    in_namespace = 'mount -t tmpfs -o size=1m tmpfs disk && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", in_namespace, "sh", sys.executable, script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_exit_inside_the_block_says_that_the_checkpoint_is_discarded(ctx):
    with pytest.raises(RuntimeError, match="discards its checkpoint"), ctx.checkpoint.store_path():
        sys.exit()


def test_an_export_before_the_first_save_does_not_end_the_warm_start(root):
    with core.init(checkpoint_storage=root, run="base") as ctx:
        source = ctx.checkpoint.save({"weights": [7]}, 5).uuid
    for _ in range(2):
        with core.init(checkpoint_storage=root, run="tune", warm_start=source) as ctx:
            state = {"weights": [0]}
            assert ctx.checkpoint.resume(state) == 0 and state == {"weights": [7]}
            save(ctx, 0)


def test_starting_over_pins_the_saved_state_as_well_as_a_later_export(root):
    for step in (100, 1):
        with core.init(checkpoint_storage=root, run="job", keep=core.Keep(latest=1)) as ctx:
            if step == 100:
                ctx.checkpoint.save({"weights": [step]}, step)
            save(ctx, step)
    assert [(c.steps_completed, c.pinned) for c in open_run("job", root).checkpoints()] == [
        (100, True),
        (100, True),
        (1, False),
    ]


def test_latest_checkpoint_can_be_read_after_retention_has_taken_it(root):
    saved = [None]
    for step in (1, 2):
        with core.init(checkpoint_storage=root, run="job", keep=core.Keep(latest=1)) as ctx:
            ctx.checkpoint.resume({"weights": []})
            saved.append(ctx.checkpoint.save({"weights": []}, step).uuid)
            ctx.checkpoint.wait()
            assert ctx.info.latest_checkpoint == saved[-2]
