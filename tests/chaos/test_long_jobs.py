"""Tests problems that only long jobs have: drifting clocks, leftovers, and staged files that pile up."""

import time
import types

import pytest

from determined_lite import core, errors, open_run
from determined_lite.core import _checkpoint
from determined_lite.testing import Ranks, run_ranks
from tests.support.faulty_front import FaultyFront, refusal
from tests.support.training import make_run, restore, resumed_step, save, saved_steps


def saves_by_the_clock(rank, storage):
    """A step takes 1 s by the chief's clock. The other's is 5 s ahead, and runs faster."""
    now = types.SimpleNamespace(step=0)
    _checkpoint.time = types.SimpleNamespace(
        **{**vars(time), "monotonic": lambda: now.step * 1.5 + 5 if rank else now.step}
    )
    saved = []
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        for now.step in range(1, 36):
            if ctx.checkpoint.is_due(10):
                ctx.checkpoint.save({"progress": {"step": now.step}}, now.step).wait()
                saved.append(now.step)
    return saved


@pytest.mark.slow
def test_ranks_whose_clocks_disagree_save_at_the_same_steps(folder_storage):
    assert run_ranks(saves_by_the_clock, 2, folder_storage) == [[10, 20, 30]] * 2
    assert saved_steps(folder_storage) == [10, 20, 30]


def stands_still_in_a_save(rank, storage):
    with core.init(checkpoint_storage=storage, run="job") as ctx:
        restore(ctx)
        with ctx.checkpoint.store_path({"steps_completed": 200}) as (path, _):
            (path / "step").write_text("200")
            print("saving")
            time.sleep(600)


@pytest.mark.slow
def test_what_a_killed_save_left_is_warned_of_once(folder_storage, caplog):
    make_run(folder_storage, [100])
    with Ranks(stands_still_in_a_save, 1, folder_storage) as job:
        job.wait_for("saving")
    assert [resumed_step(folder_storage) for _ in range(2)] == [100, 100]
    assert caplog.text.count("interrupted save") == 1 and saved_steps(folder_storage) == [100]


@pytest.mark.slow
@pytest.mark.slow
def test_of_many_saves_only_a_failed_one_stays_on_disk(moto_server, moto_storage, tmp_path, monkeypatch):
    def refuse_tensors(request):
        is_state = request.method == "PUT" and "rank-0.json" in request.path
        return refusal(403, "AccessDenied") if is_state else request.forward()

    monkeypatch.setenv("DET_LITE_STAGING", str(tmp_path))
    with FaultyFront(moto_server) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
        with core.init(checkpoint_storage=moto_storage, run="job") as ctx:
            for step in range(1, 11):
                ctx.train.report_training_metrics(step, {"loss": 1 / step})
                ctx.checkpoint.save({"progress": {"step": step}}, step).wait()
                save(ctx, step)
            front.rule = refuse_tensors
            with pytest.raises(errors.StorageError):
                ctx.checkpoint.save({"progress": {"step": 11}}, 11).wait()
        assert len(open_run("job", moto_storage).checkpoints()) == 20
        assert len(list(tmp_path.rglob("state.json"))) == 1

        front.rule = lambda request: request.forward()
        with core.init(checkpoint_storage=moto_storage, run="job") as ctx:
            assert ctx.checkpoint.resume({"progress": {"step": 0}}) == 11
    assert not any(tmp_path.iterdir())
