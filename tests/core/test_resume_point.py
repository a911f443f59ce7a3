"""The checkpoint that is announced is the one that is resumed, also where a run exports files too."""

import os
import signal

import pytest

from determined_lite import core, errors, open_run
from tests.hooks.support import Recorder, with_long_timeout
from tests.support.training import make_run, restore, resumed_step, save, saved_steps


@pytest.fixture
def init(folder_storage):
    return lambda **options: core.init(checkpoint_storage=folder_storage, run="job", **options)


@pytest.fixture
def export(init):
    """The id of files that were stored at step 4, after a `save()` at step 2."""
    with init() as ctx:
        for step in (1, 2, 3, 4):
            ctx.train.report_training_metrics(step, {"loss": 1})
            if step == 2:
                ctx.checkpoint.save({"progress": {}}, step)
        return save(ctx, 4)


def metric_steps(storage):
    return [row["steps_completed"] for row in open_run("job", storage).metrics()]


def test_start_up_and_hooks_announce_the_step_that_resume_returns(init, export, folder_storage, capsys):
    heard = with_long_timeout(Recorder())
    with init(hooks=[heard]) as ctx:
        assert ctx.checkpoint.resume({"progress": {}}) == 2
        assert ctx.info.latest_checkpoint == export
        ctx.train.report_training_metrics(3, {"loss": 1})
    announced = capsys.readouterr().err
    assert "resuming at step 2" in announced and f"the newer {export} (step 4)" in announced
    assert heard.of("start")[0].at.steps_completed == 2
    assert metric_steps(folder_storage) == [1, 2, 3]


def test_a_script_that_restores_the_export_continues_from_there(init, export, folder_storage):
    with init() as ctx:
        assert restore(ctx) == 4
        ctx.train.report_training_metrics(5, {"loss": 1})
    assert metric_steps(folder_storage) == [1, 2, 3, 4, 5]


def test_must_raises_where_resume_has_only_exports(init, folder_storage):
    make_run(folder_storage, [4])
    with pytest.raises(errors.RunNotFound, match="no checkpoint that save"), init(resume="must") as ctx:
        ctx.checkpoint.resume({"progress": {}})
    with init(resume="must") as ctx:
        assert restore(ctx) == 4


def test_a_save_without_a_resume_is_refused_except_at_a_stop_and_never_sets_the_run_back(
    init, folder_storage
):
    state = {"progress": {}}
    with init() as ctx:
        ctx.checkpoint.save(state, 1000)
    with pytest.raises(errors.Error, match="step 1000 that this script has not restored"), init() as ctx:
        ctx.checkpoint.save(state, 10)
    assert saved_steps(folder_storage) == [1000]
    with init() as ctx:
        ctx.preempt.should_preempt()
        os.kill(os.getpid(), signal.SIGTERM)
        assert ctx.preempt.should_preempt()
        ctx.checkpoint.save(state, 20)
    with init() as ctx:
        assert ctx.checkpoint.resume(state) == 1000
    assert saved_steps(folder_storage) == [1000, 20]


def test_files_of_an_attempt_that_started_over_are_resumed_only_once_they_are_as_far(init, folder_storage):
    make_run(folder_storage, [900, 1000])
    for step, resumed in ((10, 1000), (20, 1000), (1100, 1100)):
        with init(keep=core.Keep(latest=2)) as ctx:
            save(ctx, step)
        assert resumed_step(folder_storage) == resumed
    assert saved_steps(folder_storage)[:2] == [900, 1000]


def test_an_export_neither_completes_nor_sets_back_an_unfinished_run(init, folder_storage, caplog):
    state = {"progress": {}}
    with init() as ctx:
        ctx.train.report_training_metrics(3, {"loss": 1})
        ctx.checkpoint.save(state, 3)
        ctx.preempt.acknowledge_preemption_signal()
    for _ in range(2):
        with init() as ctx:
            save(ctx, 3)
        assert open_run("job", folder_storage).state == "preempted" and metric_steps(folder_storage) == [3]
    with init() as ctx:
        assert ctx.checkpoint.resume(state) == 3
    with init() as ctx:
        save(ctx, 3)
    assert open_run("job", folder_storage).state == "completed" and "STARTED OVER" not in caplog.text


def test_a_script_that_called_resume_is_not_told_to_call_it(init, folder_storage, caplog):
    make_run(folder_storage, [4])
    with init() as ctx:
        assert ctx.checkpoint.resume({"progress": {}}) == 0
        ctx.checkpoint.save({"progress": {}}, 1)
    assert "call ctx.checkpoint.resume()" not in caplog.text
    assert not any(checkpoint.pinned for checkpoint in open_run("job", folder_storage).checkpoints())
