import math
import random

import pytest

from determined_lite import core, data, errors, hooks, open_run
from determined_lite._internal.health.guard import Detector
from determined_lite._internal.stopping.permanent import is_permanent
from tests.health.support import marks, recover, train


def loader():
    return data.ResumableLoader(range(1000), shuffle=False)


def stream():
    return data.ResumableStream(["shard"], lambda _: range(1000), shuffle_buffer=0)


def first_alarm(values, **options):
    detector = Detector(core.Guard(**options))
    return next((step for step, value in enumerate(values, 1) if detector.add(step, value)), None)


@pytest.mark.usefixtures("no_scaler")
def test_the_detector_tells_lasting_trouble_from_noise():
    draw = random.Random(0)
    calm = [2 + draw.gauss(0, 0.1) for _ in range(100)]
    assert first_alarm([*calm, *[8.0] * 30]) == 110
    assert first_alarm([*calm, *[8.0] * 30], spike=None) is None
    assert first_alarm([*calm, *[math.nan] * 5]) == 103
    assert 110 < first_alarm([*calm, *(2 * 1.05**n for n in range(60))]) < 140
    for healthy in (
        [*calm, *[8.0] * 9, *calm, math.nan, *calm],
        [draw.lognormvariate(0, 2) for _ in range(5000)],
        [draw.choice([1, 1, 10]) + draw.random() for _ in range(5000)],
        [0.9**n + (1e-3 if n > 300 else 0) for n in range(400)],
        [-5 - n / 100 + draw.gauss(0, 1) for n in range(2000)],
    ):
        assert first_alarm(healthy) is None


@pytest.mark.usefixtures("no_scaler")
@pytest.mark.parametrize("make_batches", [loader, stream])
@pytest.mark.parametrize(("ruin", "accumulate"), [(math.nan, 1), (50.0, 1), (math.nan, 4)])
@pytest.mark.slow
def test_the_next_attempt_goes_back_and_skips_the_batches_that_did_it(
    tmp_path, make_batches, ruin, accumulate
):
    options = {"poison": {34 * accumulate}, "ruin": ruin, "accumulate": accumulate}
    seen, [message] = recover(tmp_path / "whole", make_batches, **options)

    assert "checkpoint of step 30" in message
    assert len(seen) == 60 * accumulate and seen[: 33 * accumulate] == list(range(33 * accumulate))
    assert 34 * accumulate not in seen and seen[-1] < 75 * accumulate
    run = open_run("job", tmp_path / "whole")
    assert [attempt.state for attempt in run.attempts] == ["failed", "completed"]
    assert [row["steps_completed"] for row in run.metrics() if row["loss"] < 2] == list(range(1, 61))

    # The skips hold for resumes before and after them, with a guard or without.
    with pytest.raises(errors.Diverged):
        train(tmp_path / "broken", make_batches(), **options)
    for until in (32, 45):
        train(tmp_path / "broken", make_batches(), until=until, guard=None, **options)
    assert train(tmp_path / "broken", make_batches(), **options) == seen


def test_a_checkpoint_with_ruined_but_finite_weights_is_passed_over(tmp_path):
    seen, messages = recover(tmp_path, loader, poison={29}, ruin=50.0)
    assert 29 not in seen and "checkpoint of step 20" in messages[-1]


@pytest.mark.usefixtures("no_scaler")
@pytest.mark.parametrize("sample", [2, 9, 58, 59])
def test_divergence_before_the_first_checkpoint_or_in_the_last_steps(tmp_path, sample):
    seen, messages = recover(tmp_path, loader, poison={sample})
    assert sample not in seen and len(seen) == 60 and len(messages) == 1
    assert all(healthy for _, healthy in marks(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("ruin", [math.nan, 50.0])
def test_rare_reports_and_frequent_saves_leave_a_checkpoint_to_go_back_to(tmp_path, ruin):
    options = {"steps": 90, "reports": 3, "every": 2, "guard": core.Guard(patience=3)}
    seen, [message] = recover(tmp_path, loader, poison={69}, ruin=ruin, **options)
    assert 69 not in seen and "checkpoint of step 68" in message


def test_a_fork_skips_what_its_parent_skipped(tmp_path):
    seen, _ = recover(tmp_path, loader, poison={34}, keep=None)
    assert train(tmp_path, loader(), poison={34}, run="child", fork="job@30") == seen


def test_the_history_survives_a_resume(tmp_path):
    for until in (10, 20, 30):
        train(tmp_path, loader(), until=until)
    train(tmp_path, loader(), poison={33}, ruin=50.0, until=40)
    with pytest.raises(errors.Diverged, match=r"has spiked since step 35.*checkpoint of step 30"):
        train(tmp_path, loader())


def test_it_gives_up_after_its_retries_and_tells_the_hooks(tmp_path):
    class Listener(hooks.Hook):
        def on_alert(self, alert):
            told.append(alert.description)

    told, outcomes = [], []
    for _ in range(3):
        with pytest.raises(errors.Diverged) as caught:
            train(tmp_path, loader(), poison=range(34, 1000), guard=core.Guard(retries=2), hooks=[Listener()])
        outcomes.append(is_permanent(caught.value))
    assert outcomes == [False, False, True]
    assert "retry 2 of 2" in told[1] and "gives up after 2 retries" in told[2]
    assert marks(tmp_path)[-1] == (30, True)


def test_a_guard_that_is_added_later_goes_back_too(tmp_path):
    train(tmp_path, loader(), poison={34}, guard=None)
    seen, messages = recover(tmp_path, loader, poison={34})
    assert "checkpoint of step 30" in messages[0] and 34 not in seen


def test_a_misspelt_metric_is_pointed_out_once(tmp_path, caplog):
    train(tmp_path, loader(), guard=core.Guard(metric="los"), steps=20)
    assert caplog.text.count("The guard watches 'los', but") == 1


@pytest.mark.parametrize("options", [{"metric": 1}, {"spike": 1}, {"patience": 0}, {"retries": -1}])
def test_wrong_settings_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=f"Guard.{min(options)}"):
        core.Guard(**options)


class Mixture:
    """It saves two of its loaders, of which it trains on the second."""

    def __init__(self):
        self.unsaved, self.sources = loader(), {"other": loader(), "main": stream()}

    def __next__(self):
        assert int(next(self.unsaved)[0]) == self.unsaved.batches_consumed - 1
        next(self.sources["other"])
        return next(self.sources["main"])

    def state_dict(self):
        return {name: source.state_dict() for name, source in self.sources.items()}

    def load_state_dict(self, state):
        for name, source in self.sources.items():
            source.load_state_dict(state[name])


@pytest.mark.usefixtures("no_scaler")
@pytest.mark.slow
def test_the_loaders_inside_an_entry_skip_too(tmp_path):
    seen, [message] = recover(tmp_path, Mixture, poison={34}, keep=None)
    assert 34 not in seen and "of data and" in message and "of data (loader 2)" in message
    assert train(tmp_path, Mixture(), poison={34}, run="child", fork="job@30", guard=None) == seen


@pytest.mark.usefixtures("no_scaler")
def test_a_fork_never_goes_back_to_step_0(tmp_path):
    train(tmp_path, loader(), poison={34}, guard=None, steps=40)
    for _ in range(2):
        with pytest.raises(errors.Diverged, match=r"fork of job@40.*Fork an earlier one") as caught:
            train(tmp_path, loader(), run="child", fork="job@40")
        assert is_permanent(caught.value)
