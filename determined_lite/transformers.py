"""Determined's `DetCallback` for Hugging Face Transformers, on top of `integrations.transformers`."""

import functools
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite import core
from determined_lite.constants import TRAINING
from determined_lite.integrations import transformers as _exact

import transformers  # isort: skip  # The import above explains a missing extra.

__all__ = ["DetCallback"]

_SPEEDS = ("_runtime", "_per_second", "_compilation_time")
_LENGTHS = ("batches", "epochs")


class DetCallback(_exact.DetCallback):
    """Resumes `trainer.train()` exactly, with Determined's arguments, metric names and checkpoint layout.

    Give it to the trainer in `callbacks=`, or with `trainer.add_callback()`.

    Args:
        core_context: An open `core.init()` context.
        args: The trainer's `TrainingArguments`.
        filter_metrics: Report only the metrics whose names contain one of these, and those of the searcher.
        user_data: Anything that JSON can hold. Each checkpoint gets it as `my_data.json`.
        **options: `save_seconds`, `replay_epoch` or `reshard`, as in `integrations.transformers`.

    Attributes:
        core_context: The context that it was given.
    """

    _nests = True
    _trainer: Any = None

    def __init__(
        self,
        core_context: core.Context,
        args: Any,
        filter_metrics: list[str] | None = None,
        user_data: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(core_context, core.Context):
            raise TypeError(
                f"core_context is what core.init() returned, not a {type(core_context).__name__}."
            )
        super().__init__(core_context, **options)
        json.dumps(user_data)  # Fail now, and not at the first save.
        self.core_context, self.user_data = core_context, user_data
        self._wanted = _wanted_metrics(core_context, filter_metrics)
        self._evaluated_step: int | None = None
        self._run.adapt = self._as_determined
        # Scripts refuse a used output_dir without this setting, which Transformers 5 no longer has.
        args.overwrite_output_dir = getattr(args, "overwrite_output_dir", True)

    def _as_determined(self, group: str, step: int, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        if group == TRAINING:
            metrics = {"batches": step, "epochs": metrics.get("epoch"), **metrics}
        return {
            name: value
            for name, value in metrics.items()
            if name != "epoch" and not name.endswith(_SPEEDS) and any(part in name for part in self._wanted)
        }

    def attach(self, trainer: Any) -> None:
        if not self._is_attached:
            self._trainer = trainer  # This comes first, because attaching may call `add_callback()`.
        super().attach(trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_train_begin(args, state, control)
        if state.global_step:  # If training is already over, an earlier attempt has evaluated its end.
            self._evaluated_step = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.eval_strategy != "epoch":  # An evaluation after the last save would call for another.
            self._evaluate_at_end(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluate_at_end(state, control)

    def _evaluate_at_end(self, state: Any, control: Any) -> None:
        """A search needs the last step's score, whatever `eval_strategy` says."""
        is_unscored = control.should_training_stop and self._evaluated_step != state.global_step
        if is_unscored and self._trainer.eval_dataset is not None:
            control.should_evaluate = True

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        step, resumed = state.global_step, self.core_context.info.trial._steps_completed
        is_first, self._evaluated_step = self._evaluated_step != step, step
        if self._training is None and not self._is_searching and is_first and step >= resumed:
            self._run.report_validation(step, state.epoch or 0, metrics or {})
        else:
            super().on_evaluate(args, state, control, metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.user_data is not None and state.is_world_process_zero:
            file = pathlib.Path(args.output_dir, f"checkpoint-{state.global_step}", "my_data.json")
            file.write_text(json.dumps(self.user_data))
        super().on_save(args, state, control)


def _wanted_metrics(context: core.Context, given: Sequence[str] | None) -> list[str]:
    if not given:
        return [""]
    # A plain read would tell the search that the script takes its length from the config.
    searcher = object.__getattribute__(context.info.trial, "_config").get("searcher", {})
    return [*given, *_LENGTHS, *filter(None, map(searcher.get, ("metric", "time_metric")))]


def _attach_when_added(trainer_class: Any) -> None:
    """The Trainer sends no event between `add_callback()` and choosing where to resume."""
    add_callback = trainer_class.add_callback

    @functools.wraps(add_callback)
    def add_and_attach(trainer: Any, callback: Any) -> None:
        add_callback(trainer, callback)
        if isinstance(callback, DetCallback) and callback._trainer is not trainer:
            callback.attach(trainer)

    trainer_class.add_callback = add_and_attach


_attach_when_added(transformers.Trainer)
