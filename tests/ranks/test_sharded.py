import contextlib
import os
import pathlib
import signal
import threading
import time

import pytest

import determined_lite
from determined_lite import core
from determined_lite.errors import CheckpointCorrupt, RankFailed
from tests.support.faulty_front import FaultyFront, refusal
from tests.support.processes import wait_until
from tests.support.ranks import Ranks, rank_outcomes, run_ranks


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch, _own_environment):
    folder = tmp_path / "staging"
    folder.mkdir()
    monkeypatch.setenv("DET_LITE_STAGING", str(folder))
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "metadata.json")
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def shard(rank):
    return {f"shards/{rank}": f"weights {rank}", "config": "the same everywhere"}


def whole(size):
    return {name: text for rank in range(size) for name, text in shard(rank).items()}


def store_shards(ctx, step=1):
    rank = ctx.distributed.rank
    with ctx.checkpoint.store_path({"steps_completed": step, "of": {str(rank): rank}}, shard=True) as place:
        write(place[0], shard(rank))
    return place[1]


def checkpoints(storage):
    return determined_lite.open_run("job", storage).checkpoints()


def stores_and_restores(rank, storage, scratch):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        checkpoint = ctx.checkpoint
        stored = store_shards(ctx)
        assert checkpoint.get_metadata(stored) == {
            "steps_completed": 1,
            "of": {"0": 0, "1": 1, "2": 2, "3": 3},
        }

        mine = write(scratch / f"source-{rank}", {**shard(rank), "left-out": str(rank)})
        uploaded = checkpoint.upload(
            None if rank == 3 else mine, shard=True, selector=lambda p: p != "left-out"
        )
        with pytest.raises(RuntimeError, match="both store 'left-out', with different contents"):
            checkpoint.upload(mine, shard=True)
        with pytest.raises(RuntimeError, match=r"metadata\['a'\]\['b'\] is 0 on rank 0 but 1 on rank 1"):
            checkpoint.upload(None, {"a": {"b": rank}}, shard=True)
        with pytest.raises(RuntimeError, match="'x' is a file on one rank and a folder on another"):
            checkpoint.upload(write(scratch / f"clash-{rank}", {"x/y" if rank else "x": ""}), shard=True)
        with pytest.raises(FileNotFoundError if rank == 2 else RankFailed, match="needs a folder"):
            checkpoint.upload(scratch / "absent" if rank == 2 else None, shard=True)
        if rank:
            with pytest.raises(RuntimeError, match="only rank 0 may"):
                checkpoint.upload(mine)

        with checkpoint.restore_path(stored) as folder:
            assert read(folder) == whole(4)
        machine = scratch / f"machine-{rank // 2}"
        checkpoint.download(stored, machine, selector=lambda path: path in ("shards/", f"shards/{rank}"))
        assert sorted(read(machine)) == [f"shards/{rank // 2 * 2}", f"shards/{rank // 2 * 2 + 1}"]
        if rank == 1:
            checkpoint.download(uploaded, scratch / "alone", core.DownloadMode.NoSharedDownload)
            with checkpoint.restore_path(uploaded, core.DownloadMode.NoSharedDownload) as own:
                assert read(own) == read(scratch / "alone") == whole(3)
        return [stored, uploaded], folder


@pytest.mark.slow
def test_sharded_checkpoints_merge_refuse_conflicts_and_restore(any_storage, tmp_path, staging):
    ids, folders = zip(
        *run_ranks(stores_and_restores, 4, any_storage, tmp_path, machines=2, timeout=120), strict=True
    )
    assert list(ids) == [[each.uuid for each in checkpoints(any_storage)]] * 4
    assert (folders[0], folders[2]) == (folders[1], folders[3])
    assert list(staging.iterdir()) == []


def machines_disagree(rank, storage):
    with (
        core.init(checkpoint_storage=storage, run="job") as ctx,
        ctx.checkpoint.store_path(shard=True) as place,
    ):
        write(place[0], {"model": str(rank)})


@pytest.mark.slow
def test_two_machines_may_not_stage_different_files_under_one_name(moto_storage):
    for outcome in rank_outcomes(machines_disagree, 2, moto_storage, machines=2):
        assert "both store 'model', with different contents" in str(outcome.error)
    assert checkpoints(moto_storage) == []


def one_rank_fails_in_the_block(rank, storage, culprit, how):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        if ctx.info.latest_checkpoint:
            with ctx.checkpoint.restore_path(ctx.info.latest_checkpoint) as folder:
                return ctx.checkpoint.get_metadata(ctx.info.latest_checkpoint)["steps_completed"], read(
                    folder
                )
        store_shards(ctx, 100)
        with ctx.checkpoint.store_path({"steps_completed": 200}, shard=True) as (folder, _):
            write(folder, shard(rank))
            ctx.distributed.allgather(None)
            if rank != culprit and how == "raises":
                wait_until(lambda: ctx.distributed._groups.failure and not folder.exists())
                (folder / "late").write_text("into a folder that has gone")
            elif rank == culprit and how == "raises":
                raise ValueError("the shard is bad")
            elif rank == culprit:
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
def test_a_rank_that_raises_in_a_sharded_block_fails_all_and_leaves_nothing(any_storage, staging):
    chief, culprit = rank_outcomes(one_rank_fails_in_the_block, 2, any_storage, 1, "raises")
    assert (chief.exit_code, culprit.exit_code) == (1, 1)
    assert "Rank 1 failed with ValueError: the shard is bad" in str(chief.error)
    (kept,) = checkpoints(any_storage)
    assert (kept.steps_completed, determined_lite.open_run("job", any_storage).state) == (100, "failed")
    assert list(staging.iterdir()) == []
    if os.path.isdir(any_storage):
        assert [path.name for path in pathlib.Path(any_storage).glob("*-*-*-*")] == [kept.uuid]


@pytest.mark.parametrize("culprit", [0, 1])
def test_after_a_kill_during_a_save_every_rank_resumes_from_the_one_before(folder_storage, culprit):
    outcomes = rank_outcomes(one_rank_fails_in_the_block, 2, folder_storage, culprit, "is killed")
    assert f"Rank {culprit} died" in str(outcomes[1 - culprit].error)
    assert run_ranks(one_rank_fails_in_the_block, 3, folder_storage, None, None) == [(100, whole(2))] * 3


def saves_twice(rank, storage):
    with core.init(checkpoint_storage=storage, run="job", keep=core.Keep(latest=1)) as ctx:
        store_shards(ctx, 1)
        with ctx.checkpoint.store_path({"steps_completed": 2}, shard=True) as (folder, _):
            write(folder, {f"second-{rank}": "weights"})


@pytest.mark.parametrize("then", ["lands", "is refused"])
@pytest.mark.slow
def test_nothing_commits_or_is_deleted_while_one_shard_is_held_back(moto_server, moto_storage, then):
    release = threading.Event()

    def hold_back(request):
        if request.method == "PUT" and "second-1" in request.path:
            release.wait(120)
            if then == "is refused":
                return refusal(403, "AccessDenied")
        return request.forward()

    with FaultyFront(moto_server) as front:
        front.rule = hold_back
        env = {"AWS_ENDPOINT_URL": front.url, "DET_LITE_SLOW_RANK_WARNING": 0.3}
        with Ranks(saves_twice, 2, moto_storage, machines=2, env=env) as job:
            try:
                wait_until(lambda: any("second-1" in request.path for request in front.requests))
                before = job.output(0).count("for rank 1.")
                wait_until(lambda: job.output(0).count("for rank 1.") > before, describe=job.output)
                assert [each.steps_completed for each in checkpoints(moto_storage)] == [1]
            finally:
                release.set()
            codes = [outcome.exit_code for outcome in job.wait()]
    steps = [each.steps_completed for each in checkpoints(moto_storage)]
    assert (codes, steps) == (([0, 0], [2]) if then == "lands" else ([1, 1], [1]))


def sees_the_folder_late(rank, views):
    """Each machine has a folder of its own, which the test brings up to date with a delay."""
    with core.init(checkpoint_storage=views / str(rank), run="job") as ctx:
        stored = store_shards(ctx)
        with ctx.checkpoint.restore_path(stored) as folder:
            return read(folder)


def test_machines_that_see_each_others_files_late_still_commit_and_restore(tmp_path):
    first_seen, passed_on = {}, set()

    def catch_up():
        for source, target in [(tmp_path / "0", tmp_path / "1"), (tmp_path / "1", tmp_path / "0")]:
            for folder, _, names in os.walk(source):
                for path in (pathlib.Path(folder, name) for name in names if "-tmp-" not in name):
                    with contextlib.suppress(FileNotFoundError):
                        version = name, content = path.relative_to(source), path.read_bytes()
                        age = time.monotonic() - first_seen.setdefault(version, time.monotonic())
                        if age > 0.5 and version not in passed_on:
                            passed_on.add(version)
                            (target / name).parent.mkdir(parents=True, exist_ok=True)
                            (tmp_path / "arriving").write_bytes(content)
                            (tmp_path / "arriving").replace(target / name)

    with Ranks(sees_the_folder_late, 2, tmp_path, machines=2) as job:
        wait_until(lambda: catch_up() or not any(each.is_alive() for each in job.processes), 120, job.output)
        assert job.results() == [whole(2)] * 2


def restores_damage(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        stored = store_shards(ctx)
        if rank == 0:
            pathlib.Path(storage, stored, "shards/1").write_text("weights X")
        ctx.distributed.allgather(None)
        with pytest.raises(CheckpointCorrupt, match="shards/1"), ctx.checkpoint.restore_path(stored):
            pass
        return ctx.distributed.allgather(rank)


def test_damage_that_one_rank_finds_is_raised_on_all_who_share_its_download(folder_storage):
    assert run_ranks(restores_damage, 2, folder_storage) == [[0, 1]] * 2
