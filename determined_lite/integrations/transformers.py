"""`DetCallback` for the `Trainer` of Hugging Face Transformers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from determined_lite import core
from determined_lite._internal.util.extras import missing_extra
from determined_lite.constants import TRAINING
from determined_lite.integrations._trainer_run import EVALUATION, TEST, TrainerRun
from determined_lite.integrations._wrapping import require_release

try:
    import transformers

    require_release("transformers", transformers.__version__, oldest=(5, 3), newest=(5, 27))
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise missing_extra("integrations.transformers", "transformers") from error

from determined_lite.integrations._transformers_training import PROGRESS, Training

__all__ = ["DetCallback"]


class DetCallback(TrainerCallback):
    """Makes `trainer.train()` a run: it resumes, reports what is logged, saves, and exits when preempted.

    Every checkpoint that the trainer writes is stored. Beyond those that its arguments ask for, it is made
    to write one at the end of training, and before it exits.

    Args:
        context: An open `core.init()` context. By default the callback has its own during `train()`.
        save_seconds: Also save when this long has passed since the last save. None turns that off.
        replay_epoch: On resuming within an epoch, load its finished batches again if the loader's workers
            draw random numbers. False saves that time, and the workers then draw other numbers.
        reshard: Continue although the number of ranks, the batch size, the gradient accumulation or the
            dataset's length has changed. Samples may then be repeated or left out. By default `train()`
            raises `StateMismatch`, unless each step keeps its samples.
        **options: Arguments for `core.init()`, such as `checkpoint_storage`, `run`, `hparams` and `keep`.

    Example:
        ```python
        trainer = transformers.Trainer(model, arguments, callbacks=[DetCallback(checkpoint_storage="runs")])
        ```
    """

    _nests = False

    def __init__(
        self,
        context: core.Context | None = None,
        *,
        save_seconds: float | None = 600,
        replay_epoch: bool = True,
        reshard: bool = False,
        **options: Any,
    ) -> None:
        self._run = TrainerRun(context, options, save_seconds, reshard=reshard)
        self._replay_epoch = replay_epoch
        self._is_attached = self._is_searching = False
        self._training: Training | None = None

    @property
    def context(self) -> core.Context:
        """The run's context. The callback's own is there only during `train()`."""
        return self._run.context

    def attach(self, trainer: Any) -> None:
        """Join a trainer that was built without this callback. Use it in place of `add_callback`."""
        if self._is_attached:
            raise ValueError("This DetCallback already belongs to a trainer. Make one for each.")
        if trainer.args.save_only_model:
            raise ValueError("With save_only_model=True a checkpoint cannot be resumed from. Turn it off.")
        if trainer.args.enable_jit_checkpoint:
            raise ValueError(
                "With enable_jit_checkpoint=True, SIGTERM ends training as if it were finished. Turn it off: "
                "DetCallback saves on SIGTERM itself."
            )
        self._is_attached = True
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        # Wrap train(), because it chooses where to resume before it sends any event.
        trainer.train = functools.partial(self._train, trainer, trainer.train)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Events carry no reference to their trainer, but its __init__ is among our callers.
        frame = inspect.currentframe()
        while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
            frame = frame.f_back
        if frame is not None:
            self.attach(frame.f_locals["self"])

    def _train(
        self,
        trainer: Any,
        original: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *arguments: Any,
        **named: Any,
    ) -> Any:
        try:
            if named.get("trial", arguments[0] if arguments else None) is not None:
                self._is_searching = True  # hyperparameter_search()
                return original(resume_from_checkpoint, *arguments, **named)
            with self._run.training(trainer.args.world_size):
                self._training = Training(trainer, self._run, replay=self._replay_epoch, nests=self._nests)
                with self._training.attached(resume_from_checkpoint) as start:
                    return original(start, *arguments, **named)
        finally:
            self._training, self._is_searching = None, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_attached:
            raise RuntimeError(
                "DetCallback was added too late to resume. Pass it as Trainer(callbacks=[callback]), or call "
                "callback.attach(trainer) in place of trainer.add_callback(callback)."
            )
        if self._training is not None:
            self._training.begin()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training is not None:
            self._training.store()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # Skip evaluations and the final summary. Only they have a runtime and no "loss".
        if self._training and ("loss" in logs or not any(name.endswith("_runtime") for name in logs)):
            self._run.report(TRAINING, state.global_step, logs)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if self._training is not None:
            self._training.note_evaluation(metrics or {})
        elif not self._is_searching:
            # Each dataset would repeat these, and a master refuses a name that is repeated within a step.
            own = {name: value for name, value in (metrics or {}).items() if name not in PROGRESS}
            self._run.report(EVALUATION, state.global_step, own)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if not self._is_searching:
            self._run.report(TEST, state.global_step, metrics or {})
