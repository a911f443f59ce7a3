"""When the trainer steps a learning rate scheduler."""

import enum
from typing import Any


class LRScheduler:
    """A scheduler, with the rule by which it is stepped. `wrap_lr_scheduler()` makes one.

    Args:
        scheduler: One of torch's schedulers, or an object with the same methods.
        step_mode: What counts as a step.
        frequency: The scheduler steps when this divides the count of batches or epochs.
    """

    class StepMode(enum.Enum):
        """With gradient aggregation, a scheduler is stepped only right after the optimizer.

        Attributes:
            STEP_EVERY_EPOCH: Once for each epoch.
            STEP_EVERY_BATCH: Once for each batch, including those that were only aggregated.
            MANUAL_STEP: Never. The trial calls `step()` itself.
            STEP_EVERY_OPTIMIZER_STEP: Once for each step of the optimizer.
        """

        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        if not isinstance(step_mode, LRScheduler.StepMode):
            raise TypeError(f"step_mode must be a member of LRScheduler.StepMode, not {step_mode!r}")
        if not frequency >= 1:
            raise ValueError(f"frequency must be 1 or more, not {frequency!r}")
        self._scheduler, self._step_mode, self._frequency = scheduler, step_mode, frequency

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Step the scheduler."""
        self._scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> Any:
        """The rate of each parameter group."""
        return self._scheduler.get_last_lr()

    def state_dict(self) -> Any:
        """The scheduler's state."""
        return self._scheduler.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        """Restore the scheduler's state."""
        self._scheduler.load_state_dict(state_dict)

    def _advance(self, batches: int, aggregated: int, epoch_length: int) -> None:
        """Follow an optimizer step that used the last `aggregated` of the `batches` trained so far."""
        match self._step_mode:
            case LRScheduler.StepMode.STEP_EVERY_BATCH:
                before, after = batches - aggregated, batches
            case LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP:
                before, after = batches - 1, batches
            case LRScheduler.StepMode.STEP_EVERY_EPOCH:  # These epochs end before the next optimizer step.
                before, after = (batches - 1) // epoch_length, (batches - 1 + aggregated) // epoch_length
            case _:
                return
        for _ in range(after // self._frequency - before // self._frequency):
            self.step()
