"""The search's rules, driven through its log with no processes."""

import collections
import json
import math
import random
import statistics
import sys

import pytest

from determined_lite import errors
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.search import names, retention
from determined_lite._internal.search.errors import ExperimentChanged
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.log.state import ExperimentState
from determined_lite._internal.search.searchers import asha
from determined_lite._internal.search.trial import TrialLog, TrialSpec
from tests.search.support import X_RANGE, begin, worker

WORKER = worker("worker")
HALVING = {"name": "async_halving", "time_metric": "batches", "num_rungs": 3, "divisor": 3, "max_time": 900}


def trial_log(experiment, trial):
    spec = TrialSpec(experiment.name, trial.number, trial.claims, 0, {}, {}, None, None, [], True)
    return TrialLog(experiment.store, spec)


def train(experiment, trial, value, outcome="completed"):
    """Returns the time at which the search stopped it."""
    log = trial_log(experiment, trial)
    for time in log.rungs:
        log.enter_rungs(time, time, value, value)
    log.note_best(value)
    experiment.end(trial, outcome)
    return log.trial.stopped_at


def trials(experiment):
    return iter(lambda: experiment.take(WORKER), None)


def all_hparams(experiment):
    found = []
    for trial in trials(experiment):
        found.append(experiment.file.space.hparams(trial.point))
        experiment.end(trial, "completed")
    return found


def test_rung_times():
    assert asha.rung_times(3, 3, 900) == [100, 300, 900]
    assert asha.rung_times(4, 2, 10) == [1, 2, 5, 10]
    assert asha.rung_times(3, 4, 2) == [1, 1, 2]


def test_trials_are_split_among_brackets():
    assert asha.split_trials([4, 3, 2], 4, 100) == [70, 22, 8]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"mode": "standard", "max_time": 100, "max_concurrent_trials": 2}, [(2, 7, 1), (1, 3, 1)]),
        (
            {"mode": "conservative", "max_time": 1000, "divisor": 3, "max_concurrent_trials": 5},
            [(3, 7, 2), (2, 2, 2), (1, 1, 1)],
        ),
        ({"mode": "aggressive", "max_time": 100}, [(2, 10, 16)]),
        ({"bracket_rungs": [1, 2], "max_time": 100, "max_concurrent_trials": 0}, [(2, 7, 4), (1, 3, 4)]),
    ],
)
def test_brackets(tmp_path, keys, expected):
    plan = begin(tmp_path, {"name": "adaptive_asha", "time_metric": "t", "max_trials": 10, **keys}).state.plan
    assert [(len(rungs), trials, concurrency) for rungs, trials, concurrency in plan.brackets] == expected


@pytest.mark.parametrize("sign", [1, -1])
def test_of_ten_ever_worse_trials_one_reaches_the_top(tmp_path, sign):
    experiment = begin(tmp_path, {**HALVING, "max_trials": 10, "smaller_is_better": sign == 1})
    assert [train(experiment, trial, sign * trial.number) for trial in trials(experiment)] == [900] + [
        100
    ] * 9
    assert (experiment.state.ended["stopped"], experiment.state.leaders[0].number) == (9, 1)


def test_a_score_goes_ahead_of_equals_and_nan_never_goes_on(tmp_path):
    experiment = begin(tmp_path, {**HALVING, "max_trials": 5})
    values = iter([math.nan, 1.0, 1.0, None, 2.0])
    assert [train(experiment, trial, next(values)) for trial in trials(experiment)] == [
        100,
        900,
        900,
        100,
        100,
    ]
    assert [result.number for result in experiment.state.leaders] == [2, 3, 5]


def test_one_report_crosses_several_rungs_once(tmp_path):
    experiment = begin(tmp_path, {**HALVING, "max_trials": 2})
    trial = experiment.take(WORKER)
    for value in (1.0, 5.0):  # the second as after a restart
        trial_log(experiment, trial).enter_rungs(450, 450, value, value)
    experiment.log.refresh()
    assert [list(scores) for scores in experiment.state.rungs[0]] == [[1.0], [1.0], []]


def test_a_failure_ranks_last_and_an_invalid_trial_leaves_no_score(tmp_path):
    experiment = begin(tmp_path, {**HALVING, "max_trials": 2})
    experiment.end(experiment.take(WORKER), "failed")
    train(experiment, experiment.take(WORKER), 0.0, "invalid")
    assert [list(scores) for scores in experiment.state.rungs[0]] == [[math.inf], [], []]
    assert [train(experiment, trial, 3.0) for trial in trials(experiment)] == [900]


def test_invalid_trials_are_replaced_up_to_a_bound(tmp_path):
    experiment = begin(tmp_path, {"name": "random", "max_trials": 2})
    assert len([experiment.end(trial, "invalid") for trial in trials(experiment)]) == 22
    assert experiment.state.has_failed


@pytest.mark.parametrize(
    ("keys", "most"),
    [
        ({"name": "random", "max_concurrent_trials": 3}, 3),
        ({"name": "random", "max_concurrent_trials": 0}, 20),
        ({**HALVING, "max_concurrent_trials": 0}, 9),
    ],
)
def test_concurrency_is_limited(tmp_path, keys, most):
    assert len(list(trials(begin(tmp_path, {**keys, "max_trials": 20})))) == most


@pytest.mark.parametrize(
    ("leaf", "values"),
    [
        ({"type": "int", "minval": 0, "maxval": 5, "count": 3}, [0, 3, 5]),
        ({"type": "int", "minval": -5, "maxval": 0, "count": 3}, [-5, -3, 0]),
        ({"type": "int", "minval": 1, "maxval": 3, "count": 9}, [1, 2, 3]),
        ({"type": "int", "minval": 1, "maxval": 4, "count": 1}, [3]),
        ({"type": "double", "minval": -0.1, "maxval": 0.3, "count": 5}, [-0.1, 0.0, 0.1, 0.2, 0.3]),
        ({"type": "double", "minval": 0, "maxval": 1, "count": 1}, [0.5]),
        ({"type": "log", "base": 10, "minval": -3, "maxval": -1, "count": 3}, [0.001, 0.01, 0.1]),
        ({"type": "categorical", "vals": ["a", None, {"type": "b"}]}, ["a", None, {"type": "b"}]),
        ({"type": "const", "val": {"type": "adam"}}, [{"type": "adam"}]),
        ({"type": "const", "val": [1, 2]}, [[1, 2]]),
    ],
)
def test_grid_values(tmp_path, leaf, values):
    experiment = begin(tmp_path, {"name": "grid"}, hyperparameters={"x": leaf})
    assert repr([hparams["x"] for hparams in all_hparams(experiment)]) == repr(values[::-1])


def test_a_grid_is_nested_and_starts_from_the_end(tmp_path):
    two = {"type": "categorical", "vals": [1, 2]}
    experiment = begin(tmp_path, {"name": "grid"}, hyperparameters={"b": {"c": two, "d": {}}, "a": two})
    assert all_hparams(experiment) == [{"a": a, "b": {"c": c, "d": {}}} for a in (2, 1) for c in (2, 1)]


def test_random_draws_are_uniform_seeded_and_leave_the_global_generator_alone(tmp_path):
    ranges = {
        **X_RANGE,
        "n": {"type": "int", "minval": -1, "maxval": 1},
        "lr": {"type": "log", "base": 10, "minval": -4, "maxval": 0},
    }
    space = begin(tmp_path, {"name": "single"}, hyperparameters=ranges).file.space
    before = random.getstate()
    draws = [space.hparams(space.random_point(7, trial)) for trial in range(3000)]
    assert random.getstate() == before
    counts = collections.Counter(draw["n"] for draw in draws)
    assert counts.keys() == {-1, 0, 1} and all(900 < count < 1100 for count in counts.values())
    exponents, xs = [math.log10(draw["lr"]) for draw in draws], [draw["x"] for draw in draws]
    assert statistics.quantiles(exponents) == pytest.approx([-3, -2, -1], abs=0.15)
    assert abs(statistics.correlation(exponents, xs)) < 0.06
    assert space.random_point(7, 1) == space.random_point(7, 1) != space.random_point(8, 1)


@pytest.mark.slow
def test_tpe_closes_in_where_random_search_does_not(tmp_path):
    ranges = {
        **X_RANGE,
        "n": {"type": "int", "minval": 1, "maxval": 3},
        "kind": {"type": "categorical", "vals": [["bad"], ["good"]]},
    }
    late = {}
    for sampler in ("random", "tpe"):
        searcher = {"name": "random", "sampler": sampler, "max_trials": 60, "smaller_is_better": False}
        experiment = begin(tmp_path, searcher, name=sampler, hyperparameters=ranges)
        running, losses = experiment.take(WORKER), []
        for trial in trials(experiment):
            hparams = experiment.file.space.hparams(trial.point)
            assert type(hparams["n"]) is int
            losses.append(abs(hparams["x"] - 0.3) + (hparams["kind"] != ["good"]))
            train(experiment, trial, math.nan if trial.number % 9 == 0 else -losses[-1])
        assert list(experiment.state.open) == [running.number]
        late[sampler] = statistics.median(losses[30:])
    assert late["tpe"] < late["random"] / 3


def test_tpe_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(errors.MissingExtra, match=r"determined-lite\[optuna\]"):
        begin(tmp_path, {"name": "random", "max_trials": 1, "sampler": "tpe"})


def test_a_changed_config_is_refused_with_the_difference(tmp_path):
    begin(tmp_path, {"name": "random", "max_trials": 4}, environment={"environment_variables": ["A=1"]})
    with pytest.raises(ExperimentChanged) as caught:
        begin(
            tmp_path,
            {"name": "random", "max_trials": 8},
            hyperparameters={"x": {**X_RANGE["x"], "maxval": 2}},
            environment={"environment_variables": ["A=2"]},
        )
    assert "hyperparameters.x.maxval: 1.0 -> 2.0" in str(caught.value)
    assert "environment.environment_variables.A: " in str(caught.value)
    with pytest.raises(ExperimentChanged, match="max_trials: 4 -> 3"):
        begin(tmp_path, {"name": "random", "max_trials": 3}, environment={"environment_variables": ["A=1"]})


def test_what_does_not_shape_the_search_may_change(tmp_path):
    first = begin(tmp_path, {"name": "single"}, environment={"environment_variables": ["HF_TOKEN=old"]})
    again = begin(
        tmp_path,
        {"name": "single", "smaller_is_better": True},
        environment={"environment_variables": ["HF_TOKEN=new"]},
        description="new",
        hooks={"slack": None},
    )
    assert again.log.length == first.log.length == 1


def test_raising_max_trials_keeps_the_brackets_and_their_scores(tmp_path):
    searcher = {"name": "adaptive_asha", "time_metric": "t", "max_time": 64, "mode": "aggressive"}
    experiment = begin(tmp_path, {**searcher, "max_trials": 4})
    assert [train(experiment, trial, trial.number) for trial in trials(experiment)] == [64, 16, 16, 16]
    experiment.finish()
    assert experiment.state.finish
    experiment = begin(tmp_path, {**searcher, "max_trials": 20})
    assert experiment.state.finish is None
    assert [train(experiment, trial, trial.number) for trial in trials(experiment)] == [16] * 16


def test_a_trial_that_was_taken_over_is_fenced(tmp_path):
    experiment = begin(tmp_path, {**HALVING, "max_trials": 1})
    old = experiment.take(WORKER)
    log = trial_log(experiment, old)
    assert experiment.take(worker("other")) is None
    new = experiment.take(worker("other"), gone={"worker"})
    assert (new.number, new.point) == (old.number, old.point)
    with pytest.raises(errors.Superseded):
        log.enter_rungs(100, 100, 1.0, 1.0)
    assert experiment.end(old, "failed") is None
    assert train(experiment, new, 1.0) == 900


@pytest.mark.slow
def test_snapshots_equal_the_replay_and_stay_small(tmp_path):
    searcher = {"name": "adaptive_asha", "time_metric": "t", "max_time": 64, "max_trials": 200}
    experiment, generator, sizes, running = begin(tmp_path, searcher), random.Random(0), [], []
    while running := running + list(trials(experiment)):
        trial = running.pop(generator.randrange(len(running)))
        outcome = generator.choices(["completed", "failed", "invalid"], [8, 1, 1])[0]
        train(experiment, trial, generator.choice([math.nan, *[generator.random()] * 9]), outcome)
        sizes.append(len(json.dumps(experiment.state.to_snapshot())))
    assert experiment.state.counted == [bracket.trials for bracket in experiment.state.plan.brackets]
    assert (sizes[-30] - sizes[100]) / (len(sizes) - 130) < 25
    restored = ExperimentLog(experiment.store, "exp").state
    experiment.store.delete(f"{names.prefix('exp')}/snapshot.json")
    replayed: ExperimentState = ExperimentLog(experiment.store, "exp").state
    assert vars(restored) == vars(replayed)


def _trial(name, losses, *, completed=True, start=0):
    state = RunState()
    state.apply({"type": "attempt", "base": None, "time": 0, "holder": {}, "lease": 1, "about": {"trial": 1}})
    state.apply(
        {"type": "end", "attempt": 1, "time": 0, "end": {"outcome": "completed" if completed else "failed"}}
    )
    for step, loss in enumerate(losses, 1):
        scores = {} if loss is None else {"loss": loss}
        state.checkpoints[f"{name}{step}"] = Commit(
            f"{name}{step}", 1, 0, step, step, "files", 1, start + step, scores
        )
    return state


@pytest.mark.parametrize(
    ("saves", "kept"),
    [
        ((0, 1, 1), "a2 a3 b2 b4 c2 d2"),
        ((0, 0, 1), "a3 b4 c2 d2"),
        ((0, 0, 0), "d2"),
        ((1, 0, 0), "a2 d2"),
        ((3, 0, 0), "a2 b2 a3 d2"),
        ((0, 2, 0), "a2 a3 b2 b3 c1 c2 d1 d2"),
    ],
)
def test_retention_judges_each_trial_on_its_own(saves, kept):
    runs = {
        "b": _trial("b", [math.nan, 1, 4, None], start=10),
        "a": _trial("a", [3, 1, 2]),
        "c": _trial("c", [None, None]),
        "d": _trial("d", [9, 8], completed=False),
    }
    assert retention.wanted(runs, retention.Saves(*saves), "loss", True) == set(kept.split())


@pytest.mark.parametrize(
    ("saves", "kept"),
    [((0, 0, 1), "a3 ema3 export1"), ((0, 1, 0), "a2 ema2"), ((1, 0, 0), "a2 ema2")],
)
def test_retention_goes_by_steps_and_keeps_all_of_a_step(saves, kept):
    state = _trial("a", [3, 1, 2])
    for name, step in [("ema", 1), ("ema", 2), ("ema", 3), ("export", 1)]:
        state.checkpoints[f"{name}{step}"] = state.checkpoints[f"a{step}"]._replace(uuid=f"{name}{step}")
    assert retention.wanted({"a": state}, retention.Saves(*saves), "loss", True) == set(kept.split())


def test_a_lost_entry_is_refused_and_never_written_over(tmp_path):
    experiment = begin(tmp_path, {"name": "random", "max_trials": 6})
    all_hparams(experiment)
    for number in range(3, 9):
        experiment.store.delete(f"{names.prefix('exp')}/log/{number:010d}.json")
        experiment.store.delete(f"{names.prefix('exp')}/log-copy/{number:010d}.json")
    with pytest.raises(errors.RecordCorrupt, match="missing"):
        begin(tmp_path, {"name": "random", "max_trials": 6})
