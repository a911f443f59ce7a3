"""What a real master refuses or leaves open."""

import math
import threading
import time

import pytest

from determined_lite import core, errors
from determined_lite.testing import FakeMaster


def asha_master(folder, **searcher):
    defaults = {"name": "adaptive_asha", "metric": "loss", "time_metric": "batches", "max_time": 9}
    return FakeMaster(folder, config={"searcher": {**defaults, **searcher}})


def test_asha_gets_one_whole_validation_for_each_step(tmp_path):
    with asha_master(tmp_path) as master, master.task(), core.init() as ctx:
        ctx.train.report_validation_metrics(1, {"accuracy": 0.5})
        ctx.train.report_validation_metrics(1, {"loss": 2.0})
        ctx.train.report_validation_metrics(1, {"bleu": 7})
        ctx.train.report_validation_metrics(2, {"bleu": 8})
        ctx.train.report_validation_metrics(3, {"loss": 1.0, "batches": 30})
    assert master.experiment_error is None
    assert master.metrics("validation") == [
        {"accuracy": 0.5, "loss": 2.0, "batches": 1, "steps_completed": 1},
        {"loss": 1.0, "batches": 30, "steps_completed": 3},
    ]
    assert [row["bleu"] for row in master.metrics("partial_validation")] == [7, 8]


@pytest.mark.parametrize(("smaller_is_better", "worst"), [(True, 3e38), (False, -3e38)])
def test_a_diverged_trial_ranks_last_and_the_experiment_goes_on(tmp_path, smaller_is_better, worst):
    master = asha_master(tmp_path, smaller_is_better=smaller_is_better)
    with master, master.task(), core.init() as ctx:
        ctx.train.report_validation_metrics(1, {"loss": math.nan})
        ctx.train.report_validation_metrics(2, {"loss": math.copysign(math.inf, worst)})
        assert ctx.train.get_experiment_best_validation() is None
    assert [row["loss"] for row in master.metrics("validation")] == [worst, worst]


def test_a_trial_that_asha_could_never_rank_fails(tmp_path, caplog):
    with asha_master(tmp_path, time_metric="epochs") as master, master.task():
        with pytest.raises(errors.Error, match=r"'loss' and 'epochs'.*has \['loss'\]"), core.init() as ctx:
            for step in (1, 2):
                ctx.train.report_validation_metrics(step, {"loss": 1.0})
    assert "cannot rank" in caplog.text


def test_the_last_of_several_checkpoints_of_one_step_is_resumed(fake_master):
    uuids = []
    with fake_master.task(), core.init() as ctx:
        for _ in range(3):
            with ctx.checkpoint.store_path() as (_, uuid):
                uuids.append(uuid)
    assert fake_master.latest_checkpoint == uuids[0]
    with fake_master.task(), core.init() as ctx:
        assert ctx.info.latest_checkpoint == uuids[-1]


def test_a_step_beyond_int32_is_refused_in_a_report_but_can_be_saved(fake_master):
    with fake_master.task(), core.init() as ctx:
        with pytest.raises(ValueError, match="up to 2,147,483,647"):
            ctx.train.report_training_metrics(2**31, {"loss": 1})
        uuids = [ctx.checkpoint.save({"tokens": [step]}, step).uuid for step in (2**31, 2**32)]
    with fake_master.task(), core.init() as ctx:
        assert ctx.checkpoint.resume({"tokens": []}) == 2**32
        assert ctx.checkpoint.get_metadata(uuids[0])["steps_completed"] == 2**31


def test_a_passed_deadline_fails_the_trial_and_does_not_reschedule_it(fake_master, monkeypatch):
    with fake_master.task():
        monkeypatch.setenv("DET_LITE_DEADLINE", str(time.time() - 1))
        with pytest.raises(errors.Error, match="DET_LITE_DEADLINE has passed"), core.init():
            pass
    assert not fake_master.acknowledged


def test_a_task_that_is_not_preemptible_asks_only_once(fake_master):
    with fake_master.task("NOTEBOOK"), core.init(run="mine") as ctx:
        assert not ctx.preempt.should_preempt()
        assert "det-lite: Asking the master" not in [thread.name for thread in threading.enumerate()]
    assert len(fake_master.requests) == 1
