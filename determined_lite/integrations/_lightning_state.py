"""All that the callback saves for one rank beside Lightning's checkpoint, and when each part is restored."""

import contextlib
from collections.abc import Callable
from typing import Any

from determined_lite.integrations import _lightning_stock as stock, _settings
from determined_lite.integrations._lightning_metrics import Metrics
from determined_lite.integrations._lightning_position import Position
from determined_lite.integrations._model_state import ModelState
from determined_lite.integrations._optimizers import Optimizers
from determined_lite.integrations._trainer_run import TrainerRun
from determined_lite.integrations._wrapping import wrapped


class RankState:
    def __init__(self, trainer: Any, run: TrainerRun, stack: contextlib.ExitStack, *, replay: bool) -> None:
        self._trainer, self._run, self._stack = trainer, run, stack
        self._position, self.metrics = Position(trainer, replay=replay), Metrics(trainer)
        self._mends = stock.mends(trainer)
        self._saved: dict[str, Any] | None = None
        stack.enter_context(self._position.followed())
        stack.enter_context(self.metrics.followed())
        stack.enter_context(wrapped(trainer.strategy, "setup", self._build_optimizers))
        connector = trainer._checkpoint_connector
        stack.enter_context(wrapped(connector, "restore_optimizers_and_schedulers", self._load_optimizers))

    @property
    def is_pending(self) -> bool:
        """Whether a state has been read, and training has not yet begun from it."""
        return self._saved is not None

    def state_dict(self, *, mid_epoch: bool) -> dict[str, Any]:
        trainer = self._trainer
        timers = [each for each in trainer.callbacks if stock.is_stock(each, "Timer") and each._duration]
        return {
            **self._position.state_dict(mid_epoch=mid_epoch),
            "optimizers": self._optimizers.state_dict(),
            "metrics": self.metrics.state_dict(),
            "callbacks": {key: mend.state_dict() for key, mend in self._mends.items()},
            **self._model.state_dict(),
            # A Timer looks at the time again when fit() starts.
            "should_stop": trainer.should_stop and not any(each.time_remaining() <= 0 for each in timers),
        }

    def before_loading(self, checkpoint: dict[str, Any], saved: dict[str, Any]) -> None:
        """Call it when Lightning has read `checkpoint`, and has restored nothing yet."""
        self._saved = saved
        self._position.before_loading(checkpoint, saved)
        states = checkpoint.get("callbacks", {})
        stoppers = [
            key for key, own in states.items() if isinstance(own, dict) and own.get("stopping_reason")
        ]
        for key, mend in self._mends.items():
            mend.before_loading(checkpoint, saved.get("callbacks", {}).get(key), self._stack)
        if saved.get("should_stop", bool(stoppers)):
            still = any(key in self._mends and states[key]["stopping_reason"] for key in stoppers)
            self._trainer.should_stop = self._run.stays_stopped(
                checkpoint["global_step"], by_stock_rule=still if stoppers else None
            )

    def _build_optimizers(self, original: Callable[[Any], None], trainer: Any) -> None:
        original(trainer)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._scheduler_count = len(schedulers)
        model = trainer.lightning_module
        self._optimizers = Optimizers(self._run.context, model, trainer.optimizers, schedulers)
        self._model = ModelState(model, self._optimizers.parameters)
        if not model.automatic_optimization:
            self._model.follow_gradients(trainer.optimizers, self._stack)

    def _load_optimizers(self, original: Callable[[], None]) -> None:
        if self._saved is None:
            original()
            return
        saved = self._saved.get("optimizers", {})
        states = self._trainer._checkpoint_connector._loaded_checkpoint.get("optimizer_states", [])
        states[:] = [self._optimizers.reordered(index, state, saved) for index, state in enumerate(states)]
        original()
        has_schedulers = len(self._trainer.lr_scheduler_configs) == self._scheduler_count
        self._optimizers.after_loading(saved, has_schedulers=has_schedulers)

    def record_settings(self) -> None:
        _settings.record(self._run.context, _settings.of_lightning(self._trainer, self._optimizers.described))

    def before_training(self) -> None:
        """Call it after `on_train_start`."""
        saved, self._saved = self._saved, None
        if saved is None:
            return
        self._run.require_reshard(*self._position.layouts(saved))
        self._model.load_state_dict(saved)
        for key, mend in self._mends.items():
            mend.before_training(saved.get("callbacks", {}).get(key), mid_epoch=saved["mid_epoch"])
        if "metrics" in saved and saved["world_size"] == self._trainer.world_size:
            self.metrics.load_state_dict(saved["metrics"])
        elif "metrics" in saved:
            self.metrics.load_state_dict({**saved["metrics"], "sums": {}, "objects": {}})
        self._position.load_state_dict(saved)
