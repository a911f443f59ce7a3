"""Rewrites the keys and searchers of Determined's older releases as today's."""

import itertools
from typing import Any

import pydantic

from determined_lite._internal.search.searchers import asha
from determined_lite._internal.search.section import Positive, problem
from determined_lite._internal.util.as_determined import CUSTOM_SEARCHERS

# Up to 0.12, lengths were counted in steps of `batches_per_step` batches.
LENGTHS_IN_STEPS = {"max_steps": "max_length", "target_trial_steps": "max_length", "step_budget": "budget"}
PERIODS = ("min_validation_period", "min_checkpoint_period")
SUCCESSORS = {
    "adaptive_simple": "adaptive_asha",
    "adaptive": "adaptive_asha",
    "sync_halving": "async_halving",
}

_UNITS = ("batches", "epochs", "records")
_UNSUPPORTED = {
    "custom": CUSTOM_SEARCHERS,
    "pbt": "Population-based training is not supported: use adaptive_asha.",
}


def modernized(given: dict[str, Any]) -> dict[str, Any]:
    """Return the file's top level. What is malformed in other ways is left for the usual checks."""
    config = dict(given)
    step = 100
    if config.get("batches_per_step") is not None:
        step = _whole(config, "batches_per_step")
        if config.get("scheduling_unit") is None:
            config["scheduling_unit"] = step
    config.pop("batches_per_step", None)
    for key in PERIODS:
        if not isinstance(config.get(key), dict | None):
            config[key] = {"batches": _whole(config, key) * step if config[key] else 0}
    if isinstance(config.get("searcher"), dict):
        config["searcher"] = _searcher(config["searcher"], step)
    return config


def _searcher(given: dict[str, Any], step: int) -> dict[str, Any]:
    searcher = {key: value for key, value in given.items() if value is not None}
    name = str(searcher.get("name"))
    if name in _UNSUPPORTED:
        raise problem(f"cannot be {name!r}. {_UNSUPPORTED[name]}", "searcher", "name")
    for old, new in LENGTHS_IN_STEPS.items():
        if old in searcher:
            if new in searcher:
                raise problem(f"is an older name for {new}. Keep one of the two.", "searcher", old)
            searcher[new] = {"batches": _whole(searcher, old, "searcher") * step}
            del searcher[old]
    if searcher.get("unit") in _UNITS and type(searcher.get("max_length")) is int:
        searcher["max_length"] = {searcher.pop("unit"): searcher["max_length"]}
    if name in SUCCESSORS and "max_length" in searcher:
        searcher["name"] = SUCCESSORS[name]
        if "budget" in searcher and "max_trials" not in searcher:
            searcher["max_trials"] = _trials_within_budget(searcher)
            del searcher["budget"]
    return searcher


def _whole(section: dict[str, Any], key: str, *path: str) -> int:
    try:
        return pydantic.TypeAdapter[int](Positive).validate_python(section[key])
    except pydantic.ValidationError:
        raise problem("should be a whole number of 1 or more.", *path, key) from None


def _trials_within_budget(searcher: dict[str, Any]) -> int:
    """How many trials the budget pays for, if each bracket gets an equal part of it."""
    try:
        ((unit, length),) = searcher["max_length"].items()
        budget, divisor = searcher["budget"][unit], searcher.get("divisor", 4)
        counts = searcher.get("bracket_rungs") or asha.rung_counts(
            searcher.get("mode", "standard"), min(searcher.get("max_rungs", 5), 32), divisor, length, length
        )
        counts = [searcher["num_rungs"]] if "num_rungs" in searcher else counts
        costs = [_mean_length(asha.rung_times(min(count, 32), divisor, length), divisor) for count in counts]
        return sum(max(int(budget / len(costs) / cost), 1) for cost in costs)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        advice = "Give it in the unit of max_length, or give max_trials instead."
        raise problem(f"cannot be turned into a number of trials. {advice}", "searcher", "budget") from None


def _mean_length(rungs: list[int], divisor: float) -> float:
    stretches = itertools.pairwise([0, *rungs])
    return sum((end - start) / divisor**index for index, (start, end) in enumerate(stretches))
