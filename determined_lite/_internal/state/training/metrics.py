"""The running values of torchmetrics objects, which their `state_dict()` leaves out by default."""

import sys
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import kinds
from determined_lite._internal.state.training import wrappers

# The wrappers `Running` and `MinMaxMetric` keep the last three outside their declared state.
_ATTRIBUTES = ("_update_count", "_num_vals_seen", "min_val", "max_val")


def running_values(root: Any) -> dict[str, dict[str, Any]]:
    found = {}
    for prefix, metric in _metrics(root).items():
        if metric._update_count or getattr(metric, "_num_vals_seen", 0):
            names = [name for name in metric._defaults if not metric._persistent[name]]
            names += [name for name in _ATTRIBUTES if name in vars(metric)]
            found[prefix] = {name: getattr(metric, name) for name in names}
    return found


def restore(root: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    for prefix, metric in _metrics(root).items():
        for name, value in saved.get(prefix, {}).items():
            if name in metric._defaults or name in _ATTRIBUTES:
                setattr(metric, name, value)
                metric._computed = None


def _metrics(root: Any) -> dict[str, Any]:
    if "torchmetrics" not in sys.modules:
        return {}
    found = {}
    for module, prefix, _ in wrappers.submodules(root):
        if kinds.is_instance(module, "torchmetrics", "MetricCollection"):
            module.values(copy_state=False)  # A collection updates only one of the metrics with equal state.
        elif kinds.is_instance(module, "torchmetrics", "Metric"):
            found[prefix] = module
    return found
