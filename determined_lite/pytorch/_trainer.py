"""`Trainer`: checking the arguments of `fit()`, and finding out how long to train."""

import logging
import math
from collections.abc import Iterator

from determined_lite._internal.stopping.permanent import permanent
from determined_lite.pytorch._callback import overrides
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._loop import Goal, Loop, Settings
from determined_lite.pytorch._trial import PyTorchTrial
from determined_lite.pytorch._units import Batch, Epoch, TrainUnit

logger = logging.getLogger(__name__)

_POLICIES = ("best", "all", "none")
_REPORTING_PERIOD = Batch(100)


class Trainer:
    """Trains a trial, and validates, reports and saves as it goes.

    Args:
        trial: The trial.
        context: The context that it was built with.
    """

    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext) -> None:
        if not isinstance(trial, PyTorchTrial):
            raise TypeError(f"Trainer takes an instance of a determined_lite PyTorchTrial, not {trial!r}.")
        self._trial, self._context = trial, context

    def configure_profiler(self, *_: object, **__: object) -> None:
        """Kept for Determined's scripts, and only logs a warning. Use `fit(profiling_enabled=True)`."""
        logger.warning("configure_profiler() has no effect. Use fit(profiling_enabled=True).")

    def fit(
        self,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        max_length: TrainUnit | None = None,
        reporting_period: TrainUnit | None = _REPORTING_PERIOD,
        checkpoint_policy: str = "best",
        latest_checkpoint: str | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
        *,
        save_seconds: float | None = 600,
    ) -> None:
        """Continue the run from its newest checkpoint, until it ends or is asked to stop.

        It validates and saves at the end. After a stop request it saves and returns, and the process will
        exit with 75. Every rank calls this, once for each `pytorch.init()`.

        Args:
            checkpoint_period: How often to save.
            validation_period: How often to validate.
            max_length: How long to train, in all attempts together. The default is the searcher's length.
            reporting_period: How often to report training metrics, besides when another period is due.
            checkpoint_policy: Which validations are followed by a save: "all", "none", or the "best" of
                the experiment so far. Outside an experiment, "best" means "all".
            latest_checkpoint: A checkpoint's name or folder, to start from while the run has none of its own.
            step_zero_validation: Validate before the first batch.
            test_mode: Train and validate one batch, and neither resume, report nor save.
            profiling_enabled: Report the machine's load.
            save_seconds: Also save at a report if this long has passed since the last save.

        Raises:
            StateMismatch: The checkpoint does not fit the trial, or the data cannot continue exactly.
            TypeError: An argument is wrong, or a callback's state cannot be saved.
            ValueError: An argument or the trial is incomplete.
        """
        context = self._context
        self._check_trial()
        periods = {
            "checkpoint_period": checkpoint_period,
            "validation_period": validation_period,
            "reporting_period": reporting_period,
        }
        for name, unit in {**periods, "max_length": max_length}.items():
            if unit is not None and not isinstance(unit, Batch | Epoch):
                raise TypeError(f"{name} must be a pytorch.Batch or a pytorch.Epoch, not {unit!r}")
        if max_length is not None and not (isinstance(max_length.value, int) and max_length.value > 0):
            raise ValueError(f"max_length must be a whole number of 1 or more, not {max_length.value!r}")
        if checkpoint_policy not in _POLICIES:
            raise ValueError(f"checkpoint_policy must be one of {_POLICIES}, not {checkpoint_policy!r}")
        if save_seconds is not None and not 0 <= save_seconds < math.inf:
            raise ValueError(f"save_seconds must be 0 or more, or None, not {save_seconds!r}")
        searcher = context._core.info.trial._config.get("searcher") or {}
        if test_mode and searcher:
            raise ValueError("test_mode would end this experiment's trial after one batch. Remove it.")
        if context._has_fitted:
            raise RuntimeError(
                "fit() has already trained this run, and a restart could not tell two calls apart. Give each "
                "call its own pytorch.init(run=...), and connect them with warm_start=."
            )
        goals = self._goals(Batch(1) if test_mode else max_length, searcher)
        settings = Settings(
            checkpoint_period=checkpoint_period,
            validation_period=validation_period,
            reporting_period=reporting_period,
            policy="all" if checkpoint_policy == "best" and not searcher.get("metric") else checkpoint_policy,
            metric=searcher.get("metric"),
            smaller_is_better=searcher.get("smaller_is_better", True),
            save_seconds=save_seconds,
            step_zero_validation=step_zero_validation,
            test_mode=test_mode,
        )
        context._has_fitted = not test_mode
        if profiling_enabled:
            context._core.profiler.on()
        Loop(self._trial, context, settings).run(goals, latest_checkpoint)

    def _check_trial(self) -> None:
        trial, name = self._trial, type(self._trial).__name__
        if not self._context.models or not self._context.optimizers:
            raise permanent(ValueError(f"{name} must call the context's wrap_model() and wrap_optimizer()."))
        by_batch = overrides(trial, PyTorchTrial, "evaluate_batch")
        if by_batch == overrides(trial, PyTorchTrial, "evaluate_full_dataset"):
            raise permanent(
                ValueError(f"{name} must define exactly one of evaluate_batch and evaluate_full_dataset.")
            )

    def _goals(self, max_length: TrainUnit | None, searcher: dict[str, object]) -> Iterator[Goal]:
        run = self._context._core
        if max_length is not None:
            return iter([Goal(max_length)])
        if searcher.get("max_length"):
            return self._operations()
        unit, time = searcher.get("time_metric"), searcher.get("max_time")
        if not time or unit not in ("batches", "epochs"):
            raise ValueError(
                "The trial has no length. Pass fit(max_length=pytorch.Epoch(1)), or give the experiment a "
                "searcher.max_length such as {epochs: 1}."
            )
        if run.info.master_url:  # Such a master hands out no operations.
            return iter([Goal(self._length({unit: time}))])
        return self._operations()

    def _operations(self) -> Iterator[Goal]:
        searcher = self._context._core.searcher
        configured = searcher.get_configured_units()
        unit = self._context.distributed.broadcast(configured.name.lower() if configured else "batches")
        for operation in searcher.operations():
            yield Goal(self._length({unit: operation.length}), operation)

    def _length(self, length: object) -> TrainUnit:
        found = TrainUnit._configured(length, "searcher.max_length", self._context._global_batch_size)
        assert found is not None
        return found
