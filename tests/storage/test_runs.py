"""A run whose storage, or staging folder, is in trouble."""

import errno
import os
import pathlib
import re
import shutil
import tempfile
import time

import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.storage.locate import open_store
from tests.support.faulty_front import FaultyFront, refusal
from tests.support.ranks import Ranks
from tests.support.training import make_run, restore, resumed_step, save, saved_steps
from tests.tensorboard.support import curves


def save_state(ctx, step):
    ctx.checkpoint.save({"progress": {"step": step}}, step).wait()


def test_a_folder_that_turns_read_only_fails_each_kind_of_save(folder_storage, monkeypatch):
    mkdir = pathlib.Path.mkdir

    def refuse_checkpoints(path, **options):  # Root ignores real permissions.
        if os.path.dirname(path) == folder_storage:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        mkdir(path, **options)

    with core.init(checkpoint_storage=folder_storage, run="job", keep=core.Keep(latest=1)) as ctx:
        save(ctx, 1)
        with monkeypatch.context() as patch:
            patch.setattr(pathlib.Path, "mkdir", refuse_checkpoints)
            for saving in (save, save_state):
                with pytest.raises(errors.StorageError, match="Permission denied"):
                    saving(ctx, 2)
    assert saved_steps(folder_storage) == [1] and resumed_step(folder_storage) == 1


def test_a_refused_listing_at_the_start_is_never_taken_for_no_checkpoint(
    moto_server, moto_storage, monkeypatch
):
    make_run(moto_storage, [1])
    with FaultyFront(moto_server) as front, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", front.url)
        front.rule = lambda r: refusal(403, "AccessDenied") if "list-type" in r.path else r.forward()
        with pytest.raises(errors.NoDirectStorageAccess, match="Cannot list"):
            core.init(checkpoint_storage=moto_storage, run="job")
    assert resumed_step(moto_storage) == 1


def test_retention_that_finds_nothing_to_delete_carries_on(folder_storage):
    with core.init(checkpoint_storage=folder_storage, run="job", keep=core.Keep(latest=1)) as ctx:
        shutil.rmtree(pathlib.Path(folder_storage, save(ctx, 1)))
        save(ctx, 2)
    run = open_run("job", folder_storage)
    assert (run.state, saved_steps(folder_storage)) == ("completed", [2]) and not run._log.state.deleting


def test_saving_and_resuming_in_a_folder_need_no_temporary_one(folder_storage, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/unusable")
    for done in (0, 1):
        with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
            assert ctx.checkpoint.resume({"progress": {}}) == done
            save_state(ctx, done + 1)


@pytest.mark.parametrize("refused", [(tempfile, "mkdtemp"), (pathlib.Path, "write_bytes")])
def test_with_a_full_local_disk_the_curves_reach_a_bucket_before_the_commit(
    moto_storage, tmp_path, monkeypatch, refused
):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = open_store(moto_storage)
    with core.init(checkpoint_storage=moto_storage, run="job") as ctx:
        with monkeypatch.context() as patch:
            patch.setattr(*refused, refuse)
            for step in (1, 2):
                ctx.train.report_training_metrics(step, {"loss": step})
                save_state(ctx, step)
            stored = {key: store.get(key) for key, _ in store.list("local/tensorboard")}
    for key, data in stored.items():
        (tmp_path / os.path.basename(key)).write_bytes(data)
    assert curves(tmp_path) == {"Determined/loss": [(1, 1), (2, 2)]}


def fails_one_upload_and_stalls_in_the_next(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        with pytest.raises(errors.StorageError) as failure, ctx.checkpoint.store_path() as (folder, _):
            (folder / "weights").write_text("weeks of work")
            (folder / "dangling").symlink_to("nowhere")
        (ctx.train.get_tensorboard_path() / "trace.json").write_text("{}")
        with ctx.checkpoint.store_path() as (folder, _):
            (folder / "weights").write_text("half")
            print(failure.value, "and now stalling")
            time.sleep(600)


def test_the_next_start_sweeps_what_a_kill_left_staged_but_not_what_was_kept(moto_storage, staging_root):
    def folders():
        return {path for path in staging_root.iterdir() if path.is_dir()}

    with Ranks(fails_one_upload_and_stalls_in_the_next, 1, moto_storage) as job:
        job.wait_for("stalling")
        kept, before = pathlib.Path(re.search(r"kept in (\S+)", job.output())[1]), folders()
        make_run(moto_storage, [1], "neighbour")
        assert len({path for path in before & folders() if any(path.glob("[wt]*"))}) == 3
    with core.init(checkpoint_storage=moto_storage, run="job") as ctx:
        save(ctx, restore(ctx) + 1)
    assert os.listdir(staging_root) == [kept.name] and (kept / "weights").read_text() == "weeks of work"
