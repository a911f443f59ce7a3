"""Train the `PyTorchTrial` that an experiment's entrypoint names.

    python -m determined_lite.exec.harness model_def:MyTrial

The experiment's config says how long to train, and how often to validate, save and report.
"""

import argparse
import pkgutil
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from determined_lite import pytorch
from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite.info import get_cluster_info


def _prevent_restart(reason: str) -> None:
    """The trial counts as failed, because only then may its experiment's entrypoint be corrected."""
    if launch_config := LaunchConfig.received():
        launch_config.report("permanent error", error=reason)


def _refuse(message: str) -> NoReturn:
    _prevent_restart(message)
    sys.exit(message)


def find_class(entrypoint: str) -> type[pytorch.PyTorchTrial]:
    module, _, name = entrypoint.partition(":")
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", entrypoint):
        _refuse(
            f"{entrypoint!r} does not name a class. Write the module and the class, as in model_def:MyTrial."
        )
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except (ModuleNotFoundError, SyntaxError) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            _refuse(f"There is no module {module} for {entrypoint}. Put it beside the experiment file.")
        _prevent_restart(f"{module} cannot be imported. {type(error).__name__}: {error}")
        raise  # The traceback shows the line.
    for part in name.split("."):
        if not hasattr(found, part):
            _refuse(f"The module {module} has no {name}. Correct the entrypoint.")
        found = getattr(found, part)
    if isinstance(found, type) and issubclass(found, pytorch.PyTorchTrial):
        return found
    if any(base.__module__.startswith("determined.pytorch._") for base in getattr(found, "__mro__", ())):
        _refuse(
            f"{entrypoint} derives from the PyTorchTrial of the installed determined package. Pass "
            "--as-determined, or import pytorch from determined_lite."
        )
    _refuse(
        f"{entrypoint} is no subclass of PyTorchTrial, and only those can be an entrypoint. For other "
        "training code, write a script that calls core.init(), and make the entrypoint `python train.py`."
    )


def train(trial_class: type[pytorch.PyTorchTrial], config: dict[str, Any]) -> None:
    def setting(*keys: str, default: Any = None) -> Any:
        value: Any = config
        for key in keys:
            value = (value or {}).get(key)
        return default if value is None else value

    aggregation_frequency = setting("optimizations", "aggregation_frequency", default=1)
    with pytorch.init(hparams={}, aggregation_frequency=aggregation_frequency) as context:

        def period(key: str, default: int = 0) -> pytorch.TrainUnit | None:
            return pytorch.TrainUnit._configured(
                setting(key, default=default), key, context._global_batch_size
            )

        context._averages_by_default = setting("optimizations", "average_aggregated_gradients", default=True)
        periods = period("min_checkpoint_period"), period("min_validation_period")
        pytorch.Trainer(trial_class(context), context).fit(
            *periods,
            reporting_period=period("scheduling_unit", 100),
            checkpoint_policy=setting("checkpoint_policy", default="best"),
            step_zero_validation=setting("perform_initial_validation", default=False),
            profiling_enabled=setting("profiling", "enabled", default=False),
        )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("entrypoint", help="the trial's class, as MODULE:CLASS")
    entrypoint = parser.parse_args(arguments).entrypoint
    info = get_cluster_info()
    if info is None or info.task_type != "TRIAL" or not info.trial._config:
        _refuse(
            f"{entrypoint} needs an experiment's config. Make it the entrypoint of an experiment file, or "
            "train it from a script with pytorch.Trainer."
        )
    train(find_class(entrypoint), info.trial._config)


if __name__ == "__main__":
    main()
