"""Retention runs on rank 0, and must spare a checkpoint that another rank is reading."""

import concurrent.futures
import contextlib
import os
import signal
import threading

import pytest

from determined_lite import core, open_run
from determined_lite._internal.storage import transfer
from determined_lite.core._distributed import detect
from determined_lite.errors import RankFailed
from tests.support.processes import wait_until
from tests.support.ranks import Ranks, rank_outcomes, run_ranks

ALONE = core.DownloadMode.NoSharedDownload
folder_and_bucket = pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)


def start(storage):
    return core.init(checkpoint_storage=storage, run="job", keep=core.Keep(latest=1))


def export(ctx, step):
    with ctx.checkpoint.store_path({"steps_completed": step}) as (folder, uuid):
        (folder / "weights").write_text(str(step))
    return uuid


def kept_steps(storage):
    return [checkpoint.steps_completed for checkpoint in open_run("job", storage).checkpoints()]


def reads_while_the_chief_saves(rank, storage, call, target):
    with start(storage) as ctx:
        barrier = ctx.distributed.allgather
        uuid = ctx.distributed.broadcast(None if rank else export(ctx, 1))
        if rank == 0:
            barrier("reading")
            export(ctx, 2)
            while_held = kept_steps(storage)
            barrier("saved")
            barrier("released")
            export(ctx, 3)
            return while_held

        if call == "restore_path":
            with ctx.checkpoint.restore_path(uuid, ALONE) as folder:
                barrier("reading")
                barrier("saved")
                weights = (folder / "weights").read_text()
        else:

            def late_download(*arguments, download=transfer.download, **options):
                barrier("reading")
                barrier("saved")
                return download(*arguments, **options)

            transfer.download = late_download
            ctx.checkpoint.download(uuid, target, ALONE)
            weights = (target / "weights").read_text()
        barrier("released")
        return weights


@folder_and_bucket
@pytest.mark.parametrize("call", ["restore_path", "download"])
def test_a_checkpoint_stays_until_another_rank_has_read_it(any_storage, call, tmp_path):
    assert run_ranks(reads_while_the_chief_saves, 2, any_storage, call, tmp_path / "copy") == [[1, 2], "1"]
    assert kept_steps(any_storage) == [3]


def dies_while_reading(rank, storage):
    with start(storage) as ctx:
        uuid = ctx.distributed.broadcast(None if rank else export(ctx, 1))
        with ctx.checkpoint.restore_path(uuid, ALONE) if rank else contextlib.nullcontext():
            ctx.distributed.allgather("reading")
            ctx.distributed.broadcast(None if rank else export(ctx, 2))
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            ctx.distributed.allgather("never completes")


@folder_and_bucket
def test_a_rank_that_dies_while_reading_blocks_nobody_and_its_hold_ends_with_the_job(any_storage):
    chief, _, other_reader = rank_outcomes(dies_while_reading, 3, any_storage)
    for outcome in (chief, other_reader):
        assert isinstance(outcome.error, RankFailed), outcome.output
        assert "Rank 1 died" in str(outcome.error)
    with start(any_storage) as ctx, ctx.checkpoint.restore_path(ctx.info.latest_checkpoint):
        export(ctx, 3)
    assert kept_steps(any_storage) == [3]


def sends_from_threads(rank):
    with contextlib.closing(detect()) as ranks:
        groups, received = ranks._groups, []
        if rank == 0:
            wait_until(lambda: len(groups._communicators[0]._unhandled) == 8)
            groups.on_message(lambda message: received.append(message["number"]))
        else:
            with concurrent.futures.ThreadPoolExecutor(4) as threads:
                list(threads.map(groups.send_to_chief, [{"number": number} for number in range(20)]))
        ranks.allgather(None)
        return sorted(received)


def test_messages_from_any_thread_wait_for_the_chiefs_callback():
    assert run_ranks(sends_from_threads, 3) == [sorted([*range(20)] * 2), [], []]


def sends_to_a_chief_that_never_listens(rank, ending):
    ranks = detect()
    groups = ranks._groups
    if rank == 0:
        wait_until(lambda: groups._communicators[0]._unhandled)
        if ending == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if ending == "fails":
            groups.abort(ValueError())
            threading.Event().wait()
        return ranks.close()
    if (child := os.fork()) == 0:
        groups.send_to_chief({})
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    groups.send_to_chief({})
    groups.send_to_chief({})
    ranks.close()
    groups.send_to_chief({})
    return status


@pytest.mark.parametrize("ending", ["leaves", "fails", "dies"])
def test_sending_returns_once_no_reply_can_come(ending):
    with Ranks(sends_to_a_chief_that_never_listens, 2, ending) as job:
        assert job.outcome(1).result == 0, job.output()
