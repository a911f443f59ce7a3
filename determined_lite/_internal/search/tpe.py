"""Points from Optuna's TPE sampler. For each, a study is rebuilt in memory from the log."""

import importlib.util
import warnings
from typing import Any

from determined_lite._internal.search import names
from determined_lite._internal.search.log.state import ExperimentState
from determined_lite._internal.search.searchers.space import Dimension, Point, Space
from determined_lite._internal.util.extras import missing_extra

# Until this many trials have a result, points are the random search's.
STARTUP_TRIALS = 10


def require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("sampler: tpe", "optuna")


def suggest(space: Space, state: ExperimentState, trial: int) -> Point:
    if len(state.leaders) < STARTUP_TRIALS:
        return space.random_point(state.about["seed"], trial)
    import optuna

    ranges = {str(index): _distribution(dimension) for index, dimension in enumerate(space.dimensions)}

    def known(point: Point, **outcome: Any) -> optuna.trial.FrozenTrial:
        params = dict(zip(ranges, point, strict=True))
        return optuna.trial.create_trial(params=params, distributions=ranges, **outcome)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # The sampler also sees the running trials, so that workers do not all try the same region.
        seed = names.trial_seed(state.about["seed"], trial)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=True)
    study = optuna.create_study(sampler=sampler)
    results = {result.number: result for result in (*state.leaders, *state.recent)}
    for _, result in sorted(results.items()):
        study.add_trial(known(result.point, value=state.plan.score(result.best)))
    for running in state.open.values():
        study.add_trial(known(running.point, state=optuna.trial.TrialState.RUNNING))
    params = study.ask(ranges).params
    return [params[name] for name in ranges]


def _distribution(dimension: Dimension) -> Any:
    from optuna import distributions

    if dimension.kind == "categorical":
        return distributions.CategoricalDistribution(range(len(dimension.values)))
    if dimension.kind == "int":
        return distributions.IntDistribution(int(dimension.low), int(dimension.high))
    return distributions.FloatDistribution(dimension.low, dimension.high)
