"""Matches an optimizer's saved state to its parameters by name, where torch matches by position."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite._internal.state import kinds
from determined_lite._internal.state.training import wrappers

Names = Sequence[Sequence[str | None]]  # for each group. None stands for a parameter without a name.


def parameters_in(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of the modules among `objects`, and the tensors that are trained without a module."""
    found: dict[str, Any] = {}
    for entry, value in objects.items():
        if kinds.is_module(value):
            found |= wrappers.named_parameters(value, f"{entry}.")
        elif kinds.is_tensor(value):
            found[entry] = value
        elif isinstance(value, dict):
            found |= {f"{entry}.{key}": each for key, each in value.items() if kinds.is_tensor(each)}
    return found


def of_optimizer(optimizer: Any, parameters: Mapping[str, Any]) -> list[list[str | None]]:
    """Name each parameter as `parameters` does, or else as the script named it for the optimizer."""
    # A tied parameter gets the first of its names in the alphabet, whatever their order in the model.
    known = {id(parameters[name]): name for name in sorted(parameters, reverse=True)}
    return [
        [
            known.get(id(parameter), given)
            for parameter, given in itertools.zip_longest(
                group["params"], group.get("param_names", ())[: len(group["params"])]
            )
        ]
        for group in optimizer.param_groups
    ]


def match(saved: Names, live: Names) -> list[int] | None:
    """For each live parameter, its place among the saved ones. None means that the names do not pair up."""
    then, now = _numbered(saved), _numbered(live)
    places = {name: place for place, name in enumerate(then)}
    return [places[name] for name in now] if places.keys() == set(now) else None


def reordered(state: Mapping[str, Any], saved: Names, live: Names) -> dict[str, Any]:
    """An optimizer's `state_dict()`, changed to list its parameters in the order of `live` if it can be."""
    places = match(saved, live)
    if places is None or len(saved) != len(live):
        return dict(state)
    keys = [key for group in state["param_groups"] for key in group["params"]]
    ordered = (keys[place] for place in places)
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": list(itertools.islice(ordered, len(names)))}
        for group, names in zip(state["param_groups"], live, strict=True)
    ]
    return {**state, "param_groups": groups}


def _numbered(names: Names) -> list[tuple[str | None, int]]:
    """Parameters with the same name, or with none, are told apart by their order."""
    counters: dict[str | None, itertools.count[int]] = {}
    return [(name, next(counters.setdefault(name, itertools.count()))) for group in names for name in group]
