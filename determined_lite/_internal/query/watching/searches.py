"""A search's plan and progress, as plain data."""

from collections.abc import Iterator
from typing import Any

from determined_lite._internal.query.experiments import Experiment
from determined_lite._internal.search import management, names
from determined_lite._internal.search.searchers.asha import STEP_NAMES


def describe(experiment: Experiment) -> dict[str, Any]:
    state = experiment._state()
    plan, config = state.plan, state.about["config"]
    has_winner = state.leaders and not state.faults
    has_workers = management.live_workers(experiment._store, experiment.name, state)
    return {
        "state": "running" if has_workers else experiment.state,
        "searcher": config["searcher"]["name"],
        "metric": plan.metric,
        "smaller_is_better": plan.smaller_is_better,
        "planned": plan.trials,
        "skipped": state.skipped,
        "time_metric": None if plan.time_metric in STEP_NAMES else plan.time_metric,
        "rungs": sorted({time for bracket in plan.brackets for time in bracket.rungs}),
        "searched": dict(_searched(config["hyperparameters"])),
        "best": names.run_name(experiment.name, state.leaders[0].number) if has_winner else None,
        "faults": [*state.faults.values()],
    }


def _searched(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name and the type of each hparam that is no constant."""
    for name, node in tree.items():
        if isinstance(node, dict) and node.get("type") in ("int", "double", "log", "categorical"):
            yield prefix + name, node["type"]
        elif isinstance(node, dict):
            yield from _searched(node, f"{prefix}{name}.")
