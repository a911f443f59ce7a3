"""What several ranks may commit, and what they may not."""

import contextlib
import os
import signal

import pytest

from determined_lite import core, errors
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.support.processes import wait_until
from tests.support.ranks import rank_outcomes, run_ranks


def write_after_the_chief_has_left(rank, folder, die):
    try:
        with core.init(run="job", checkpoint_storage=folder / "storage") as ctx:
            with ctx.checkpoint.store_path({"steps_completed": 1}, shard=True) as (path, uuid):
                (folder / "uuid").write_text(uuid)
                ctx.distributed.allgather(None)
                if rank == 1:
                    wait_until((folder / "left-0").exists)
                    path.mkdir(exist_ok=True)
                    (path / "shard").write_text("one of three")
                if rank == 1 or (rank == 2 and die):
                    os.kill(os.getpid(), signal.SIGKILL)
                if rank == 2:
                    raise KeyboardInterrupt
    finally:
        (folder / f"left-{rank}").touch()


@pytest.mark.parametrize("die", [True, False], ids=["killed", "interrupted"])
def test_late_files_of_a_failed_save_are_never_restored(tmp_path, die):
    rank_outcomes(write_after_the_chief_has_left, 3, tmp_path, die)
    uuid, storage = (tmp_path / "uuid").read_text(), tmp_path / "storage"

    def check_not_restored():
        with core.init(run="job", checkpoint_storage=storage) as ctx:
            with pytest.raises(errors.CheckpointNotFound), ctx.checkpoint.restore_path(uuid):
                pass

    check_not_restored()
    assert not (storage / uuid).exists()
    (storage / uuid).mkdir()
    (storage / uuid / "shard").write_text("written after the clean-up")
    check_not_restored()


def call_after_a_takeover(rank, storage, method):
    state = {"progress": {}}

    def is_superseded():
        try:
            ctx.train.set_status("training")
        except errors.Superseded:
            return True

    with contextlib.suppress(errors.Superseded), core.init(run="job", checkpoint_storage=storage) as ctx:
        ctx.checkpoint.resume(state)
        ctx.checkpoint.save(state, 1).wait()
        if rank == 0:
            log = RunLog(open_store(storage), "job")
            first = log.state.attempts[0]
            log.begin_attempt(2, {"holder": first.holder, "lease": first.lease}, lambda _: None, {})
            wait_until(is_superseded)
        with pytest.raises(errors.Superseded):
            ctx.checkpoint.save(state, 2) if method == "save" else ctx.checkpoint.resume(state)
        raised = True
    return raised


@pytest.mark.parametrize("method", ["save", "resume"])
def test_all_ranks_learn_at_their_next_call_that_they_were_replaced(folder_storage, method):
    env = {"DET_LITE_LEASE_SECONDS": "1"}
    assert run_ranks(call_after_a_takeover, 2, folder_storage, method, env=env) == [True, True]
