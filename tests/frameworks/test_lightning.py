import json
import pathlib
import re
import shutil
import signal

import pytest

from tests.cli.support import det_lite
from tests.frameworks.forking import EXAMPLES
from tests.frameworks.support import KILLED, check_kill_and_resume, only_run, series, steps, weights

pytestmark = pytest.mark.xdist_group("frameworks")

SCRIPT = pathlib.Path(__file__).with_name("lightning_script.py")


@pytest.fixture
def fit(server, tmp_path):
    def fit(folder="job", *, stop_at=None, kill_at=None, expect=0, ranks=1, **settings):
        signal_at = (stop_at, signal.SIGTERM) if stop_at else (kill_at, signal.SIGKILL) if kill_at else None
        options = {"signal_at": signal_at, "expect": KILLED if kill_at else expect, "ranks": ranks}
        return server.run(tmp_path / folder, SCRIPT, json.dumps(settings), **options)

    return fit


@pytest.mark.slow
def test_the_example_survives_a_kill_and_a_preemption(server, tmp_path, setting):
    ranks = setting[0]
    command = [EXAMPLES / "lightning_trainer.py", "--epochs", 2 * ranks]
    run, twin = check_kill_and_resume(server, tmp_path, command, setting, kill_at=29, stop_at=41, last=64)
    assert series(run, "val_loss", "validation") == series(twin, "val_loss", "validation")
    assert len(run.metrics("validation")) == 2 * ranks


@pytest.mark.parametrize(
    ("loader", "trainer", "stops"),
    [
        ("shuffled", {}, [2, 6, 8, 17]),
        ("shuffled", {"reload_dataloaders_every_n_epochs": 2}, [8, 12]),
        ("workers", {"max_epochs": -1, "max_steps": 16}, [2, 6, 8]),
        ("generator", {"accumulate_grad_batches": 4}, [2, 5]),
        ("stateful", {}, [2, 6, 8]),
        ("stream", {"val_check_interval": 2}, [2, 6, 9]),
        ("resumable", {"limit_train_batches": 5}, [2, 5, 7]),
        ("resumable", {"max_steps": 14, "val_check_interval": 4}, [4, 7]),
    ],
)
@pytest.mark.slow
def test_stopping_anywhere_changes_nothing_from_plain_lightning(fit, tmp_path, loader, trainer, stops):
    for step in stops:
        fit(loader=loader, trainer=trainer, stop_at=step)
        assert steps(only_run(tmp_path / "job"))[-1] == step
    output = fit(loader=loader, trainer=trainer)
    assert weights(output) == weights(fit("bare", bare=True, loader=loader, trainer=trainer))
    assert "not resumable" not in output


@pytest.mark.slow
def test_ranks_that_lightning_starts_itself_join_the_run(fit, tmp_path):
    fit(ranks=2, stop_at=4)
    output = fit(trainer={"devices": 2, "strategy": "ddp"})
    assert weights(output) == weights(fit("plain", ranks=2))
    assert only_run(tmp_path / "job").state == "completed"


@pytest.mark.slow
def test_a_damaged_checkpoint_is_skipped_and_ckpt_path_counts_only_once(fit, tmp_path):
    expected = weights(fit("source"))
    first = only_run(tmp_path / "source").checkpoints()[0].download(tmp_path / "first") / "trainer.ckpt"
    settings = {"fit": {"ckpt_path": str(first)}, "callback": {"save_steps": 2}}
    fit(kill_at=15, **settings)
    run = only_run(tmp_path / "job")
    assert steps(run) == [8, 10, 12, 14]
    (tmp_path / "job/storage" / run.checkpoints()[-1].uuid / "trainer.ckpt").write_bytes(b"")

    output = fit(**settings)
    assert "IS DAMAGED" in output and "is not loaded" in output and "resuming at step 12" in output
    assert "at step 18" in output and weights(output) != expected  # A foreign checkpoint has no generators.


@pytest.mark.slow
def test_the_scripts_own_context_gets_test_metrics_and_may_store_other_things(fit, tmp_path):
    fit(own_context=True, stop_at=4)
    assert only_run(tmp_path / "job").state == "preempted"
    fit(own_context=True)
    assert list(series(only_run(tmp_path / "job"), "test_loss", "test")) == [18]
    assert "STARTED OVER" not in fit(own_context=True, trainer={"max_epochs": 4})
    run = only_run(tmp_path / "job")
    assert steps(run) == [4, 6, 12, 18, None, 24, None]
    assert list(series(run, "loss")) == list(range(1, 25))


def test_a_warm_start_takes_only_the_weights(fit, tmp_path):
    fit("source")
    last = only_run(tmp_path / "source").checkpoints()[-1].download(tmp_path / "last")
    fit(callback={"warm_start": str(last / "trainer.ckpt")}, trainer={"max_epochs": 1})
    warm, cold = (series(only_run(tmp_path / name), "loss") for name in ("job", "source"))
    assert list(warm) == [1, 2, 3, 4, 5, 6] and warm[1] < cold[1] / 2


def test_a_tuner_a_logger_and_background_writes_work_with_the_callback(fit, tmp_path):
    usual = {"logger": True, "enable_checkpointing": True, "enable_progress_bar": True}
    fit(tune=True, async_writes=True, trainer=usual, stop_at=8)
    assert "at step 18" in fit(tune=True, async_writes=True, trainer=usual)
    run = only_run(tmp_path / "job")
    assert (len(run.attempts), steps(run)) == (2, [6, 8, 12, 18])
    assert list(series(run, "loss")) == list(range(1, 19))
    assert list(tmp_path.glob("job/lightning_logs/*/checkpoints/*.ckpt"))


@pytest.mark.parametrize("other", ["LearningRateFinder", "BatchSizeFinder", "GradientAccumulationScheduler"])
def test_callbacks_that_steer_the_loop_do_as_in_plain_lightning(fit, tmp_path, other):
    fit(other=other, stop_at=7)
    output = fit(other=other)
    run = only_run(tmp_path / "job")
    assert steps(run) == ([6, 7, 9, 12] if "Accumulation" in other else [6, 7, 12, 18])
    assert list(series(run, "loss")) == list(range(1, steps(run)[-1] + 1))
    assert weights(output) == weights(fit("bare", other=other, bare=True))


@pytest.mark.slow
def test_other_ranks_need_reshard_unless_the_run_is_over(fit):
    fit(stop_at=4)
    assert "StateMismatch: This job changes the number of ranks from 1 to 2" in fit(ranks=2, expect=1)
    output = fit(ranks=2, callback={"reshard": True})
    assert "resuming at step 4" in output and "because of reshard=True" in output
    assert weights(fit()) == weights(output)


@pytest.mark.slow
def test_other_batches_are_refused_only_within_an_epoch(fit, tmp_path):
    fit(stop_at=4)
    output = fit(batch_size=2, length=20, expect=1)
    assert "the batch size from 4 to 2 and the dataset's length from 24 to 20" in output
    assert only_run(tmp_path / "job").summary()["trainer.batch_size"] == 4
    assert weights(fit()) == weights(fit("bare", bare=True))
    assert "at step 21" in fit(batch_size=8, trainer={"max_epochs": 4})


@pytest.mark.parametrize(
    ("loader", "ranks", "last"), [("numbered", 1, 9), ("numbered stream", 1, 9), ("numbered shards", 2, 6)]
)
def test_our_loaders_give_the_new_ranks_the_unseen_samples(fit, loader, ranks, last):
    settings = {"loader": loader, "trainer": {"max_steps": last}}
    output = fit(ranks=2, stop_at=3, **settings) + fit(ranks=ranks, **settings)
    batches = map(json.loads, re.findall(r"samples: (\[.*?\])", output))
    assert sorted(sample for batch in batches for sample in batch) == list(range(24))


def test_an_imported_checkpoint_is_resumed_with_the_scripts_hparams(fit, tmp_path):
    fit("old", bare=True, trainer={"max_epochs": 2, "enable_checkpointing": True})
    (real,) = (tmp_path / "old/checkpoints").glob("*.ckpt")
    shutil.copy(real, real.with_name("last.ckpt"))
    real.with_name("step=99.ckpt").write_bytes(real.read_bytes()[:-40])
    det_lite("import", tmp_path / "old", "--run", "job", "--storage", tmp_path / "job/storage")

    assert "resuming at step 12" in fit(callback={"hparams": {"lr": 0.01}})
    run = only_run(tmp_path / "job")
    assert (steps(run), run.hparams) == ([12, 18], {"lr": 0.01})
    assert list(series(run, "loss")) == list(range(13, 19))


def test_evaluations_after_fit_are_kept_apart_from_validation(fit, tmp_path):
    fit(evaluate=True, trainer={"max_epochs": 1, "val_check_interval": 3})
    run = only_run(tmp_path / "job")
    assert [(row["batches"], row["epochs"]) for row in run.metrics("validation")] == [(3, 0.5), (6, 1)]
    assert list(series(run, "val_loss", "evaluation")) == list(series(run, "test_loss", "test")) == [6]
    assert run.state == "completed"


def test_more_patience_continues_a_run_that_stopped_early(fit):
    settings = {"other": "EarlyStopping", "trainer": {"max_epochs": 5}}
    assert "at step 12" in fit(patience=1, **settings)
    assert "stopped early at step 12" in fit(patience=1, **settings)
    assert weights(fit(patience=2, **settings)) == weights(fit("bare", bare=True, patience=2, **settings))


def test_a_changed_rate_takes_effect_and_keeps_the_schedulers_reductions(fit):
    assert "final rate: 0.005" in fit(trainer={"max_epochs": 2})
    output = fit(lr=0.001)
    assert "Changed settings take effect" in output and "final rate: 0.00025" in output
    assert "Changed settings" not in fit(lr=0.001)


def test_optimizer_state_follows_its_parameters_to_another_order(fit):
    fit(stop_at=4)
    assert weights(fit(order=-1)) == weights(fit("bare", bare=True))


@pytest.mark.slow
def test_three_ranks_resume_exactly(fit):
    fit(ranks=3, stop_at=3)
    assert weights(fit(ranks=3, evaluate=True)) == weights(fit("bare", bare=True, ranks=3))


def test_what_could_not_be_resumed_is_refused(fit):
    assert "Make all of them ResumableLoader" in fit("mixed", loader="mixed", expect=1)
    assert "its own core.init(run=...)" in fit(two_trainers=True, trainer={"max_epochs": 1}, expect=1)


def test_mistakes_are_named_and_a_dry_run_leaves_nothing(fit, tmp_path):
    assert "'save_step' is an argument of neither" in fit(callback={"save_step": 1}, expect=1)
    assert "save_steps must be a whole number" in fit(callback={"save_steps": 0}, expect=1)
    assert "reshard is True or False" in fit(callback={"reshard": ["model"]}, expect=1)
    assert "at step 1" in fit(trainer={"fast_dev_run": True})
    assert 'Use strategy="ddp"' in fit(trainer={"devices": 2, "strategy": "ddp_fork"}, expect=1)
    assert not (tmp_path / "job/storage").exists()
    assert "The trainer has 1 rank(s)" in fit(ranks=2, trainer={"devices": 1}, expect=1)
