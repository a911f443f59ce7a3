"""The training loop of a trial.

Batches are trained in workloads, as Determined calls them. A workload ends when any period is due, and its
metrics are reported together. A stop request is heard after every batch, and leaves the workload open.
"""

import contextlib
import inspect
import logging
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from determined_lite import core, errors
from determined_lite._internal.state.loading.randomness import Generators
from determined_lite._internal.stopping.permanent import permanent
from determined_lite.pytorch._batches import open_batches
from determined_lite.pytorch._checkpoints import Checkpoints
from determined_lite.pytorch._context import PyTorchTrialContext
from determined_lite.pytorch._generators import Sources, States
from determined_lite.pytorch._models import distributed_models
from determined_lite.pytorch._reducers import Metrics, with_numbers
from determined_lite.pytorch._start import Start, find_start
from determined_lite.pytorch._trial import PyTorchTrial
from determined_lite.pytorch._units import Epoch, TrainUnit, is_due
from determined_lite.pytorch._validation import Validation
from determined_lite.pytorch._workers import load_batch
from determined_lite.pytorch._workload import Workload

logger = logging.getLogger(__name__)

_NO_PROFILER = contextlib.nullcontext()


class Settings(NamedTuple):
    checkpoint_period: TrainUnit | None
    validation_period: TrainUnit | None
    reporting_period: TrainUnit | None
    policy: str
    metric: str | None  # the searcher's
    smaller_is_better: bool
    save_seconds: float | None
    step_zero_validation: bool
    test_mode: bool


class Goal(NamedTuple):
    """A length to train up to. It ends with a validation and a save."""

    length: TrainUnit
    operation: core.SearcherOperation | None = None


class Loop:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext, settings: Settings) -> None:
        self._trial, self._context, self._settings = trial, context, settings
        self._run = context._core
        self._is_chief = context.distributed.rank == 0
        self._reports = self._is_chief and not settings.test_mode
        self._named_callbacks = trial.build_callbacks()
        self._callbacks = list(self._named_callbacks.values())
        self._checkpoints = Checkpoints(trial, context, self._named_callbacks)
        self._workload = Workload(context)
        periods = settings.checkpoint_period, settings.validation_period, settings.reporting_period
        self._periods = [period for period in periods if period is not None]
        self._batches = 0
        self._end = 0  # of the current goal, in batches
        self._earlier_end: int | None = None  # that of the attempt that saved
        self._validated_at: int | None = None
        self._score = self._best_score = math.nan  # the searcher's metric
        self._is_saved = True

    def run(self, goals: Iterable[Goal], latest_checkpoint: str | None) -> None:
        context = self._context
        start = Start() if self._settings.test_mode else find_start(self._run, latest_checkpoint)
        context._initial_batch = start.batches
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                callback.on_trial_startup(start.batches, start.checkpoint)
                stack.callback(callback.on_trial_shutdown)
            self._data = open_batches(self._trial.build_training_data_loader(), context)
            stack.callback(self._data.close)
            context._epoch_length = context.distributed.broadcast(self._data.epoch_length)
            self._validation = Validation(self._trial, context, self._callbacks)
            saved = self._load(start)
            with self._checkpoints.undisturbed() if saved else contextlib.nullcontext():
                for callback in self._callbacks:
                    callback.on_training_start()
            if saved:  # This comes last, because a callback may have made a generator just now.
                self._restore_generators(saved["generators"])
            try:
                self._reach(goals)
            except errors.InvalidHP:
                if context.distributed.size == 1:  # Other ranks may not have raised, and all must save.
                    self._save()
                raise

    def _reach(self, goals: Iterable[Goal]) -> None:
        if self._settings.step_zero_validation and self._batches == 0:
            self._validate()
        for goal in goals:
            self._set_end(goal.length)
            if not self._train(goal):
                self._save(is_scheduled=False)
                return
            if goal.operation and self._is_chief:
                goal.operation.report_completed(self._score)

    def _set_end(self, length: TrainUnit) -> None:
        context = self._context
        if context._epoch_length == sys.maxsize and Epoch in map(type, (length, *self._periods)):
            raise permanent(
                ValueError("The training loader has no length, so give lengths and periods in batches.")
            )
        assert isinstance(length.value, int)
        self._end = length.value * (context._epoch_length if isinstance(length, Epoch) else 1)
        earlier_end, self._earlier_end = self._earlier_end, None
        if earlier_end is None or not context._stop_requested:
            return
        if self._end > earlier_end or self._run._backend.changed_hparams:
            context._stop_requested = False
        elif self._is_chief and not self._workload:
            logger.warning("The trial had asked to stop. To train on, raise its length or change an hparam.")

    def _train(self, goal: Goal) -> bool:
        """Train up to the goal. Return False if a stop comes first."""
        should_preempt = self._run.preempt.should_preempt
        # The last attempt may have left work at this batch, such as a validation.
        is_between = self._batches >= self._end or (self._batches > 0 and not self._workload)
        goes_on = self._end_workload(goal) if is_between else not should_preempt()
        while goes_on and self._batches < self._end:
            self._train_batch()
            is_between = self._batches == self._end or any(map(self._is_due, self._periods))
            goes_on = self._end_workload(goal) if is_between else not should_preempt()
        return goes_on

    def _train_batch(self) -> None:
        context, index = self._context, self._batches
        if not self._workload:
            self._set_status("training")
            for model in context.models:
                model.train()
            context.reset_reducers()
        batch = next(self._data)
        epoch, place = divmod(index, context._epoch_length)
        context._batch_idx, self._is_saved = index, False
        if place == 0:
            for callback in self._callbacks:
                takes_epoch = inspect.signature(callback.on_training_epoch_start).parameters
                callback.on_training_epoch_start(*[epoch] if takes_epoch else [])
        if context.experimental._moves_batches:
            batch = context.to_device(batch)
        with context.profiler or _NO_PROFILER:
            metrics = self._trial.train_batch(batch=batch, epoch_idx=epoch, batch_idx=index)
            if context.profiler:
                context.profiler.step()
        self._batches += 1
        if context._should_communicate_and_update():
            if context.experimental._uses_amp:
                context._scaler.update()
            for scheduler in context.lr_schedulers:
                scheduler._advance(self._batches, context._aggregation_frequency, context._epoch_length)
        self._workload.add(metrics)
        if place + 1 == context._epoch_length:
            for callback in self._callbacks:
                callback.on_training_epoch_end(epoch)

    def _end_workload(self, goal: Goal) -> bool:
        """Do what is due at this batch and has not been done yet. Return False to stop."""
        settings, should_preempt = self._settings, self._run.preempt.should_preempt
        if self._workload:
            self._report_training(goal)
        is_end = self._batches >= self._end
        if is_end and self._was_asked_to_stop():
            return False
        if (is_end or self._is_due(settings.validation_period)) and self._validated_at != self._batches:
            if should_preempt():  # A validation can take longer than a stop may.
                return False
            self._validate()
        if is_end or self._is_due(settings.checkpoint_period):
            self._save()
        elif settings.save_seconds is not None and self._run.checkpoint.is_due(settings.save_seconds):
            self._save(is_scheduled=False)
        return is_end or not (self._was_asked_to_stop() or should_preempt())

    def _is_due(self, period: TrainUnit | None) -> bool:
        return is_due(period, self._batches, self._context._epoch_length)

    def _was_asked_to_stop(self) -> bool:
        context = self._context
        context._stop_requested = any(context.distributed.allgather(context._stop_requested))
        return context._stop_requested

    def _set_status(self, status: str) -> None:
        if self._reports:
            self._run.train.set_status(status)

    def _with_time(self, metrics: Metrics) -> Metrics:
        """Add the counts that a searcher's `time_metric` may name."""
        metrics.setdefault("batches", self._batches)
        metrics.setdefault("epochs", self._batches // self._context._epoch_length)
        return metrics

    def _report_training(self, goal: Goal) -> None:
        averages, of_batches = self._workload.close()
        self._with_time(averages)
        if self._reports:
            self._run.train.report_training_metrics(self._batches, averages, map(with_numbers, of_batches))
            done = min(self._batches / self._end, 1.0)
            if goal.operation:
                goal.operation.report_progress(done * goal.operation.length)
            else:
                self._run.train.report_progress(done, epoch=self._batches / self._context._epoch_length)
        for callback in self._callbacks:
            callback.on_training_workload_end(avg_metrics=averages, batch_metrics=of_batches)

    def _validate(self) -> None:
        settings = self._settings
        self._set_status("validating")
        metrics = self._validation.run(one_batch=settings.test_mode)
        self._validated_at, self._is_saved = self._batches, self._batches == 0
        is_best = False
        if self._reports:
            if settings.metric:
                self._score = _score_in(metrics, settings.metric)
            is_best = settings.policy == "best" and self._note_if_best()
            self._run.train.report_validation_metrics(self._batches, self._with_time(metrics))
        if settings.policy == "all" or self._context.distributed.broadcast(is_best):
            self._save()

    def _note_if_best(self) -> bool:
        sign = 1 if self._settings.smaller_is_better else -1
        best = self._run.train.get_experiment_best_validation()
        is_own_best = not sign * self._score >= sign * self._best_score
        if is_own_best and not math.isnan(self._score):
            self._best_score = self._score
        # An attempt that was killed may have reported this very score, and not have saved its weights.
        is_repeated = is_own_best and self._score == best and self._run.info.attempt > 1
        return best is None or sign * self._score < sign * best or is_repeated

    def _save(self, *, is_scheduled: bool = True) -> None:
        """A save is scheduled if every run makes it, however often that run is stopped."""
        if self._is_saved or self._settings.test_mode:
            return
        self._set_status("checkpointing")
        trains_on = self._batches < self._end and not self._context._stop_requested
        self._checkpoints.save(self._batches, self._state, is_scheduled=is_scheduled, trains_on=trains_on)
        self._is_saved = True

    def _state(self) -> dict[str, Any]:
        context = self._context
        return {
            "end": self._end,
            "validated_at": self._validated_at,
            "scores": [self._score, self._best_score],
            "stop_requested": context._stop_requested,
            "syncs_buffers": [
                model.require_forward_param_sync for model in distributed_models(context.models)
            ],
            "workload": self._workload.state(),
            "data": self._data.state(),
            "generators": self._owned_generators().read(),
        }

    def _load(self, start: Start) -> dict[str, Any]:
        """Restore the trial, and start the data. Return the loop's saved state, if it continues from one."""
        context, checkpoints = self._context, self._checkpoints
        if self._settings.test_mode:
            checkpoints.check()
            self._data.start(0)
            return {}
        self._batches, saved = checkpoints.resume(start, self._data.stateful_loader)
        if not saved:
            self._batches, self._validated_at = start.batches, start.validated_at
            self._data.start(start.batches)
            checkpoints.load_contents(start)
        else:
            self._earlier_end, self._validated_at = saved["end"], saved["validated_at"]
            self._score, self._best_score = saved["scores"]
            context._stop_requested = saved["stop_requested"]
            for model, syncs in zip(distributed_models(context.models), saved["syncs_buffers"], strict=False):
                model.require_forward_param_sync = syncs
            self._workload.restore(saved["workload"])
            with Generators().kept():
                self._data.resume(saved["data"], self._batches)
                if self._validated_at is not None:
                    self._validation.start_persistent_workers()
        context._initial_batch = self._batches
        context._batch_idx = self._batches - 1 if self._batches else None
        return saved

    def _restore_generators(self, states: States) -> None:
        missing = states.keys() - self._owned_generators().found.keys()
        for name, loader in (("training", self._data.loader), ("validation", self._validation.loader)):
            if any(each.startswith(name) for each in missing):  # The dataset makes one on first use.
                with Generators().kept(), contextlib.suppress(Exception):  # Its indices need not be numbers.
                    load_batch(loader.dataset, loader.collate_fn, [0])
        self._owned_generators().write(states)

    def _owned_generators(self) -> Sources:
        owned = Sources()
        owned.add("trial", self._trial)
        owned.add("callbacks", self._named_callbacks)
        owned.add_loader("training", self._data.loader)
        owned.add_loader("validation", self._validation.loader)
        return owned


def _score_in(metrics: Metrics, name: str) -> float:
    try:
        return float(metrics[name])
    except KeyError:
        raise permanent(
            ValueError(
                f"The searcher's metric is {name!r}, but the trial's validation has only {list(metrics)}."
            )
        ) from None
    except (TypeError, ValueError):
        raise permanent(
            ValueError(f"The searcher's metric {name!r} must be a number, not {metrics[name]!r}.")
        ) from None
