"""Determined's Core API with no master needed: stop a job anywhere, run it again, and it continues."""

from typing import TYPE_CHECKING

from determined_lite import _lazy, errors
from determined_lite.constants import LOG_FORMAT
from determined_lite.constants import VERSION as __version__
from determined_lite.errors import InvalidHP

if TYPE_CHECKING:
    from determined_lite._env_context import EnvContext
    from determined_lite.info import ClusterInfo, TrialInfo, get_cluster_info
    from determined_lite.record._runs import Run, list_runs, open_run
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            ".info": ["ClusterInfo", "TrialInfo", "get_cluster_info"],
            "._env_context": ["EnvContext"],
            ".record._runs": ["Run", "list_runs", "open_run"],
        },
        submodules=[
            "common",
            "core",
            "data",
            "hooks",
            "integrations",
            "launch",
            "storage",
            "tensorboard",
            "testing",
        ],
    )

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
