"""Tests a rank that sees the storage late, and one that is stuck."""

import shutil
import threading
import time

import pytest

from determined_lite import core
from tests.state.support import save, saved_steps, start
from tests.support.ranks import Ranks, run_ranks
from tests.support.training import files_under


def resumes_from_its_own_view(rank, views, late):
    def catch_up():
        for name in late:
            (views / "1" / name).parent.mkdir(parents=True, exist_ok=True)
            (views / "late" / name).rename(views / "1" / name)

    with start(views / str(rank), keep=core.Keep(latest=1)) as ctx:
        if rank:
            threading.Timer(0.3, catch_up).start()
        latest, progress = ctx.info.latest_checkpoint, {}
        return latest, ctx.checkpoint.resume({"progress": progress}, reshard=["progress"]), progress


def test_a_rank_with_a_stale_view_follows_the_chief_and_changes_nothing(tmp_path):
    chiefs, stale = tmp_path / "0", tmp_path / "1"
    save(chiefs, {"progress": {"step": 1}}, 1)
    shutil.copytree(chiefs, stale)
    with start(chiefs) as ctx:
        ctx.checkpoint.resume({"progress": {}})
        newest = ctx.checkpoint.save({"progress": {"step": 2}}, 2).uuid
    shutil.copytree(chiefs, tmp_path / "late")
    before, whole = files_under(stale), files_under(chiefs)
    late = sorted(whole.keys() - before.keys())
    found = run_ranks(resumes_from_its_own_view, 2, tmp_path, late, machines=2)
    assert found == [(newest, 2, {"step": 2})] * 2 and saved_steps(chiefs) == [2]
    assert files_under(stale) == whole | before


def raises_beside_a_stuck_rank(rank, storage, culprit):
    with start(storage) as ctx, ctx.checkpoint.store_path(shard=True):
        ctx.distributed.allgather(None)
        if rank == culprit:
            raise ValueError("the shard is bad")
        time.sleep(600)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_raises_in_a_sharded_block_waits_for_nobody(tmp_path, culprit):
    with Ranks(raises_beside_a_stuck_rank, 2, tmp_path, culprit) as job:
        outcome = job.outcome(culprit)
    assert (outcome.exit_code, str(outcome.error)) == (1, "the shard is bad") and saved_steps(tmp_path) == []
