"""Tests how the saves in a folder share their unchanged files."""

import errno
import os
import stat

import numpy
import pytest

from determined_lite import core, open_run
from tests.cli.support import as_json, det_lite
from tests.state.support import flip_last_byte, resume, saved_steps, start, tensor_files
from tests.support.ranks import run_ranks

LAYER = 1 << 18
MODEL = 20 * LAYER


def model(step=0):
    """20 layers, of which only the first depends on the step."""
    return {"layers": [numpy.full(LAYER, number or 100 + step, numpy.uint8) for number in range(20)]}


def train(storage, steps, keep=None):
    with start(storage, keep=keep) as ctx:
        ctx.checkpoint.resume(model())
        return [ctx.checkpoint.save(model(step), step).uuid for step in steps]


def on_disk(storage):
    return sum({path.stat().st_ino: path.stat().st_size for path in storage.glob("*-*-*/*")}.values())


def inodes(storage, uuid):
    return {path.stat().st_ino for path in tensor_files(storage, uuid)}


def frozen_file(folder):
    return next(path for path in folder.glob("*.safetensors") if path.read_bytes()[-1] == 19)


def damage(path):
    path.chmod(0o644)
    flip_last_byte(path)


def resumed_step(storage):
    state = model()
    step = resume(storage, state)
    assert numpy.array_equal(state["layers"], model(step)["layers"])
    return step


def test_ten_saves_hold_two_copies_and_each_can_be_deleted_alone(tmp_path):
    uuids = [uuid for steps in (range(2), [2], [3], range(4, 10)) for uuid in train(tmp_path, steps)]
    assert 2.4 < on_disk(tmp_path) / MODEL < 2.5
    with start(tmp_path, run="cleaner") as ctx:
        for step in (0, 1, 9, 4, 7):
            ctx.checkpoint.delete(uuids[step])
    for step in (2, 3, 5, 6, 8):
        det_lite("checkpoints", "verify", uuids[step], "--storage", tmp_path)
    assert resumed_step(tmp_path) == 8


@pytest.mark.parametrize("keep", [None, core.Keep(latest=2), core.Keep(latest=1, every=4)])
def test_one_damaged_file_leaves_a_checkpoint_and_is_not_passed_on(tmp_path, keep):
    uuids = train(tmp_path, range(3), keep)
    damage(frozen_file(tmp_path / uuids[2]))
    assert resumed_step(tmp_path) == (0 if keep and keep.every else 1)
    for uuid in train(tmp_path, [3, 4]):
        det_lite("checkpoints", "verify", uuid, "--storage", tmp_path)


def test_damage_that_nobody_has_noticed_is_not_shared(tmp_path):
    with start(tmp_path, keep=core.Keep(latest=2)) as ctx:
        first, _ = (ctx.checkpoint.save(model(step), step) for step in (1, 2))
        ctx.checkpoint.wait()
        before, path = inodes(tmp_path, first.uuid), frozen_file(tmp_path / first.uuid)
        status = path.stat()
        damage(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        third = ctx.checkpoint.save(model(3), 3)
    assert len(before & inodes(tmp_path, third.uuid)) == 18
    assert saved_steps(tmp_path) == [2, 3] and resumed_step(tmp_path) == 3


@pytest.mark.slow
def test_a_file_is_in_at_most_ten_checkpoints(tmp_path):
    uuids = train(tmp_path, range(23))
    assert [frozen_file(tmp_path / uuids[step]).stat().st_nlink for step in (0, 1, 21, 22)] == [10, 10, 1, 2]


def test_gc_leaves_two_copies_and_the_commands_count_shared_files_once(tmp_path):
    uuids = train(tmp_path, range(7))
    assert f"7 ({on_disk(tmp_path) / 2**20:.1f} MiB)" in det_lite("show", "run", "--storage", tmp_path).stdout
    for rule in (["--keep-latest", 5], ["--keep-latest", 1, "--keep-every", 2]):
        before = on_disk(tmp_path)
        freed = as_json("gc", "run", *rule, "--yes", "--storage", tmp_path)["freed"]
        assert 0 < freed == before - on_disk(tmp_path)
    assert saved_steps(tmp_path) == [2, 4, 6]
    assert not inodes(tmp_path, uuids[6]) & inodes(tmp_path, uuids[4])
    before = on_disk(tmp_path)
    plan = as_json("gc", "run", "--remove", "--dry-run", "--storage", tmp_path)["plan"]
    assert sum(item["size"] for item in plan if item["kind"] == "checkpoint") == before


def test_gc_does_not_take_the_only_intact_copy_of_a_file(tmp_path):
    uuids = train(tmp_path, range(5))
    damage(frozen_file(tmp_path / uuids[4]))
    det_lite("gc", "run", "--keep-latest", 1, "--keep-every", 2, "--yes", "--storage", tmp_path)
    assert saved_steps(tmp_path) == [0, 2, 4] and resumed_step(tmp_path) == 4


def test_editing_a_restored_or_downloaded_file_harms_no_checkpoint(tmp_path):
    storage = tmp_path / "storage"
    uuids = train(storage, range(3))
    assert not frozen_file(storage / uuids[0]).stat().st_mode & stat.S_IWUSR
    with start(storage, run="editor") as ctx:
        with ctx.checkpoint.restore_path(uuids[2]) as folder:
            flip_last_byte(frozen_file(folder))
        ctx.checkpoint.download(uuids[2], tmp_path / "copy")
        assert frozen_file(tmp_path / "copy").stat().st_mode & stat.S_IWUSR
        flip_last_byte(frozen_file(tmp_path / "copy"))
    for checkpoint in open_run("run", str(storage)).checkpoints():
        det_lite("checkpoints", "verify", checkpoint.uuid, "--storage", storage)


def test_without_a_staging_place_the_stored_folder_is_restored(tmp_path, monkeypatch):
    uuid = train(tmp_path, range(3))[2]
    monkeypatch.setenv("DET_LITE_STAGING", "/dev/null/staging")
    with start(tmp_path) as ctx, ctx.checkpoint.restore_path(uuid) as folder:
        assert folder == tmp_path / uuid


def test_a_filesystem_without_links_gets_whole_files(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    train(tmp_path, range(3))
    assert on_disk(tmp_path) > 3 * MODEL and resumed_step(tmp_path) == 2


def train_with_a_part_of_its_own(rank, storage):
    with start(storage) as ctx:
        for step in range(4):
            ctx.checkpoint.save({**model(step), "own": numpy.full(4 * LAYER, rank, numpy.uint8)}, step)
        state = {**model(), "own": numpy.full(4 * LAYER, 9, numpy.uint8)}
        return ctx.checkpoint.resume(state), int(state["own"].max())


@pytest.mark.slow
def test_ranks_share_files_too(tmp_path):
    assert run_ranks(train_with_a_part_of_its_own, 2, tmp_path) == [(3, 0), (3, 1)]
    assert on_disk(tmp_path) // LAYER == 2 * (19 + 8) + 4
