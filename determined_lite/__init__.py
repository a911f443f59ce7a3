"""Determined's Core API with no master needed: stop a job anywhere, run it again, and it continues."""

import importlib
from typing import TYPE_CHECKING, Any

from determined_lite import errors
from determined_lite.constants import LOG_FORMAT
from determined_lite.constants import VERSION as __version__
from determined_lite.errors import InvalidHP
from determined_lite.info import ClusterInfo, TrialInfo, get_cluster_info

if TYPE_CHECKING:
    from determined_lite._env_context import EnvContext
    from determined_lite.record._runs import Run, list_runs, open_run

__all__ = [
    "LOG_FORMAT",
    "ClusterInfo",
    "EnvContext",
    "InvalidHP",
    "Run",
    "TrialInfo",
    "__version__",
    "errors",
    "get_cluster_info",
    "list_runs",
    "open_run",
]

# Imported on first use, so that a script pays only for what it touches.
_SUBPACKAGES = ("common", "core", "data", "hooks", "launch", "storage", "tensorboard", "testing")
_HOMES = {
    "EnvContext": "_env_context",
    "Run": "record._runs",
    "list_runs": "record._runs",
    "open_run": "record._runs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
