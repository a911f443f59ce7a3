"""The trainer's rules, its errors, and the harness on a master."""

from unittest import mock

import pytest
import torch

import determined_lite
from determined_lite import data, errors, pytorch
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.stopping.permanent import is_permanent
from determined_lite.exec import harness
from determined_lite.testing import FakeMaster
from tests.trial import model_def
from tests.trial.support import lasting, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OURS, CLASS = "determined_lite", "tests.trial.model_def:Trial"


def steps(result, group):
    return [step for method, step, *_ in result.reports if group in method]


def replacing(**attributes):
    return lambda trial: vars(trial).update(attributes)


def with_callback(**methods):
    callback = type("Callback", (pytorch.PyTorchCallback,), methods)()

    def adapt(trial):
        callback.trial = trial
        trial.build_callbacks = lambda: {"own": callback}

    return adapt


def test_an_early_stop_waits_for_a_period_and_outlasts_restarts(tmp_path):
    def stop(self, epoch_idx):
        self.trial.context.set_stop_requested(epoch_idx == 1)

    arguments = {"init": {"checkpoint_storage": tmp_path, "run": "early"}, "checkpoint_period": None}
    adapt = with_callback(on_training_epoch_start=stop)
    assert steps(train(OURS, {}, adapt=adapt, signal_at=7, **arguments), "training") == [4, 5]
    assert steps(train(OURS, {}, adapt=adapt, **arguments), "training") == [8]
    assert determined_lite.open_run("early", tmp_path).state == "completed"
    assert train(OURS, {}, adapt=adapt, **arguments).reports == []
    assert (
        steps(train(OURS, {}, adapt=adapt, max_length=pytorch.Batch(14), **arguments), "training")[-1] == 14
    )


def test_saves_by_time_change_nothing(tmp_path):
    init = {"checkpoint_storage": tmp_path, "run": "timed"}
    timed, usual = train(OURS, {}, save_seconds=0, init=init), train(OURS, {})
    assert (timed.weights, lasting(timed.events)) == (usual.weights, lasting(usual.events))
    saves = determined_lite.open_run("timed", tmp_path).checkpoints()
    assert [each.steps_completed for each in saves] == [4, 5, 7, 8, 10, 12, 13]


def test_calls_that_only_a_stopped_run_makes_change_nothing(tmp_path):
    def start(self):
        self.trial.own = torch.Generator().manual_seed(9)
        self.trial.model.eval()

    def export(self, checkpoint_dir):
        torch.rand(1, generator=self.trial.own)
        self.trial.model[2].eval()

    adapt = with_callback(on_training_start=start, on_checkpoint_write_end=export)
    init = {"checkpoint_storage": tmp_path, "run": "disturbed"}
    for stop in (2, 7, -1):
        stopped = train(OURS, {}, adapt=adapt, init=init, signal_at=stop)
    assert stopped.weights == train(OURS, {}, adapt=adapt).weights


def test_a_reducer_that_cannot_be_saved_is_left_out_of_one_report(tmp_path, caplog):
    arguments = {"init": {"checkpoint_storage": tmp_path, "run": "reducer"}}
    train(OURS, {}, adapt=lambda trial: setattr(trial.largest, "meter", object()), signal_at=2, **arguments)
    first, second = [it[2] for it in train(OURS, {}, **arguments).reports if "training" in it[0]][:2]
    assert ("largest" in first, "order" in first, "largest" in second) == (False, True, True)
    assert "reducer Largest" in caplog.text


def test_a_loader_with_a_state_keeps_its_own_position(tmp_path):
    def adapt(trial):
        trial.build_training_data_loader = lambda: data.ResumableLoader(
            model_def.Noisy(18), batch_size=4, seed=0
        )

    features, init = {"data": "iterable"}, {"checkpoint_storage": tmp_path, "run": "stateful"}
    for stop in (3, 5, -1):
        stopped = train(OURS, features, adapt=adapt, init=init, signal_at=stop)
    assert stopped.weights == train(OURS, features, adapt=adapt).weights


def test_test_mode_tries_one_batch_and_records_nothing(tmp_path):
    result = train(OURS, {}, test_mode=True, init={"checkpoint_storage": tmp_path, "run": "tried"})
    assert [len(event[1]) for event in result.events if event[0] == "validation_epoch_end"] == [1]
    assert [event[2] for event in result.events if event[0] == "train"] == [0]
    assert result.reports == determined_lite.open_run("tried", tmp_path).checkpoints() == []


def test_rejected_hparams_are_saved_and_end_the_run(tmp_path):
    def reject(self, metrics):
        raise determined_lite.InvalidHP("too large")

    with pytest.raises(SystemExit):
        train(
            OURS,
            {},
            adapt=with_callback(on_validation_end=reject),
            init={"checkpoint_storage": tmp_path, "run": "x"},
        )
    assert [each.steps_completed for each in determined_lite.open_run("x", tmp_path).checkpoints()] == [5]


PLAIN_LOADER = torch.utils.data.DataLoader([1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_length": None}, "has no length"),
        ({"max_length": 5}, "max_length must be a pytorch.Batch"),
        ({"max_length": pytorch.Epoch([1])}, "max_length must be a whole number"),
        ({"checkpoint_policy": "last"}, "checkpoint_policy must be one of"),
        ({"adapt": replacing(evaluate_full_dataset=print)}, "exactly one of"),
        (
            {"adapt": replacing(build_training_data_loader=lambda: PLAIN_LOADER)},
            "Return a pytorch.DataLoader",
        ),
        ({"adapt": replacing(build_training_data_loader=lambda: pytorch.DataLoader([]))}, "has no batches"),
        (
            {"adapt": replacing(build_validation_data_loader=lambda: pytorch.DataLoader([]))},
            "no batch for rank 0",
        ),
        ({"adapt": with_callback(state_dict=lambda self: {"file": object()})}, r"\['own'\]\['file'\]"),
        ({"latest_checkpoint": "./absent"}, "does not exist"),
    ],
)
def test_a_mistake_is_reported_before_the_first_batch(arguments, message, monkeypatch):
    monkeypatch.setattr(model_def.Base, "train_batch", lambda *_, **__: pytest.fail("It trained."))
    with pytest.raises((TypeError, ValueError, errors.Error), match=message):
        train(OURS, {}, **arguments)


@pytest.mark.parametrize(
    ("entrypoint", "message"),
    [
        ("tests.trial.model_def:Noisy", "no subclass of PyTorchTrial"),
        ("tests.trial.model_def:Trail", "has no Trail"),
        ("tests.trial.absent:Trial", "no module tests.trial.absent"),
        ("train.py", "does not name a class"),
    ],
)
def test_an_entrypoint_must_name_a_trial_class(entrypoint, message):
    with pytest.raises(SystemExit, match=message):
        harness.find_class(entrypoint)


@pytest.mark.parametrize("source", ["import absent_package", "def"])
def test_a_module_that_cannot_be_imported_is_not_restarted(source, tmp_path, monkeypatch):
    (tmp_path / "broken_def.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    supervisor = mock.Mock()
    monkeypatch.setattr(LaunchConfig, "received", lambda: supervisor)
    with pytest.raises((ModuleNotFoundError, SyntaxError)) as raised:
        harness.find_class("broken_def:Trial")
    reason = f"broken_def cannot be imported. {raised.typename}: {raised.value}"
    supervisor.report.assert_called_once_with("permanent error", error=reason)


def test_the_harness_needs_an_experiment():
    with pytest.raises(SystemExit, match="needs an experiment's config"):
        harness.main([CLASS])


def on_master(folder, searcher, *stops, operations=None, **keys):
    config = {"searcher": {"name": "single", "metric": "loss", **searcher}, **keys}
    hparams = {"global_batch_size": 4}
    with FakeMaster(folder, hparams=hparams, config=config, operations=operations) as master:
        for stop in (*stops, -1):
            with master.task(), pytest.MonkeyPatch.context() as patch:
                patch.setenv("SIGNAL_AT", f"{stop}:SIGTERM")
                harness.main([CLASS])
    return master


def steps_of(rows):
    return [row["steps_completed"] for row in rows]


def test_the_harness_follows_the_older_keys_on_a_master(tmp_path):
    keys = {
        "min_validation_period": {"records": 17},
        "min_checkpoint_period": {"batches": 7},
        "scheduling_unit": 6,
        "perform_initial_validation": True,
        "checkpoint_policy": "none",
        "optimizations": {"aggregation_frequency": 2},
    }
    unbroken = on_master(tmp_path / "a", {"max_length": {"epochs": 2}}, **keys)
    assert steps_of(unbroken.metrics()) == [4, 6, 7, 8, 10]
    assert steps_of(unbroken.metrics("validation")) == [0, 4, 8, 10]
    assert steps_of(each["metadata"] for each in unbroken.checkpoints.values()) == [7, 10]
    assert unbroken.progress == 1
    stopped = on_master(tmp_path / "b", {"max_length": {"epochs": 2}}, 3, 8, **keys)
    for group in ("training", "validation"):
        assert stopped.metrics(group) == unbroken.metrics(group)


def test_the_best_policy_saves_only_after_a_better_score(tmp_path):
    searcher = {"metric": "worst", "smaller_is_better": False, "time_metric": "batches", "max_time": 8}
    master = on_master(tmp_path, searcher, min_validation_period={"batches": 1})
    scores = [row["worst"] for row in master.metrics("validation")]
    records = {step for step, score in enumerate(scores, 1) if score > max(scores[: step - 1], default=0)}
    assert len(records) < 7
    assert steps_of(each["metadata"] for each in master.checkpoints.values()) == sorted(records | {8})


def test_a_metric_that_the_trial_lacks_is_named_and_not_restarted(tmp_path):
    with pytest.raises(ValueError, match=r"'accuracy', but .* only \['loss', ") as raised:
        on_master(tmp_path, {"metric": "accuracy", "max_length": {"batches": 1}})
    assert is_permanent(raised.value)


def test_an_older_masters_operations_are_each_validated(tmp_path):
    master = on_master(tmp_path, {"max_length": {"records": 32}}, 2, 5, operations=[8, 32])
    completed = [it.body for it in master.requests if it.path.endswith("completed_operation")]
    assert steps_of(master.metrics("validation")) == [2, 8]
    assert [it["searcherMetric"] for it in completed] == [it["loss"] for it in master.metrics("validation")]
