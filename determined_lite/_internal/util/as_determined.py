"""Where a job finds us under the name `determined`, and what to say about the parts that we lack."""

import os
import sys
from collections.abc import Mapping

# It holds a module named `determined`, which is found before an installed package.
FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "launch", "alias")

_OWN_LOOP = "write the loop in a script that calls core.init(), and make that script the entrypoint."
_DEEPSPEED = (
    "DeepSpeedTrial is not supported: write the loop in a script that calls core.init(), and start it with "
    "`python -m determined.launch.deepspeed python train.py`."
)
_KERAS = (
    "Determined's Keras classes are not supported: call model.fit() in a script that reports and saves "
    "through core.init(), and make that script the entrypoint."
)
_ESTIMATOR = f"EstimatorTrial is not supported: {_OWN_LOOP}"
_LIGHTNING = (
    "Determined's Lightning classes are not supported: give Lightning's own Trainer the callback in "
    "determined_lite.integrations.lightning, and make that script the entrypoint."
)
CUSTOM_SEARCHERS = (
    "Custom searchers are not supported: use random with `sampler: tpe`, or have your own program start "
    "each trial with `det-lite run`."
)
ADVICE_BY_CLASS = {
    "DeepSpeedTrial": _DEEPSPEED,
    "TFKerasTrial": _KERAS,
    "EstimatorTrial": _ESTIMATOR,
    "LightningAdapter": _LIGHTNING,
}
ADVICE_BY_MODULE = {
    "determined.pytorch.deepspeed": _DEEPSPEED,
    "determined.keras": _KERAS,
    "determined.launch.tensorflow": _KERAS,
    "determined.estimator": _ESTIMATOR,
    "determined.lightning": _LIGHTNING,
    "determined.pytorch.lightning": _LIGHTNING,
    "determined.searcher": CUSTOM_SEARCHERS,
    "determined.pytorch.dsat": CUSTOM_SEARCHERS,
}


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environment`, so that its processes and all their children get us as `determined`."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [FOLDER, environment.get("PYTHONPATH")]))}


def is_on() -> bool:
    """Whether this process was started with those variables."""
    return FOLDER in sys.path
