"""`PyTorchTrialContext`: what a trial reads its settings from, and hands its objects to."""

import logging
import pathlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from determined_lite import core
from determined_lite._internal.stopping.permanent import permanent
from determined_lite.pytorch._data import to_device
from determined_lite.pytorch._lr_scheduler import LRScheduler
from determined_lite.pytorch._models import DistributedModel, use_autocast
from determined_lite.pytorch._reducers import FunctionReducer, MetricReducer, WrappedReducer, reduce_custom

logger = logging.getLogger(__name__)

T = TypeVar("T")
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


class PyTorchExperimentalContext:
    """The switches under `context.experimental`. Set them in the trial's constructor."""

    def __init__(self, context: "PyTorchTrialContext") -> None:
        self._context = context
        self._uses_amp = False
        self._moves_batches = self._checks_data = self._overlaps_saves = True
        self._earlier_threads = set(threading.enumerate())

    def use_amp(self) -> None:
        """On a GPU, run forward passes in mixed precision and scale the loss. Call it before `wrap_model`."""
        self._context.wrap_scaler(torch.amp.GradScaler("cuda"))
        self._uses_amp = True

    def disable_auto_to_device(self) -> None:
        """Pass batches to the trial as the loader made them."""
        self._moves_batches = False

    def disable_dataset_reproducibility_checks(self) -> None:
        """Accept loaders other than `pytorch.DataLoader`, and resume even if the data's order has changed."""
        self._checks_data = False

    def disable_overlapped_saves(self) -> None:
        """Copy all weights before training goes on. Call it if you keep their addresses or resize them."""
        self._overlaps_saves = False


class PyTorchTrialContext:
    """What `pytorch.init()` yields, and a trial's constructor takes.

    Attributes:
        device: This rank's GPU, or else the CPU.
        distributed: This process's rank, and collectives.
        experimental: Switches for mixed precision, data loading and saving.
        models: The models that have been wrapped, in that order.
        optimizers: The optimizers that have been wrapped.
        lr_schedulers: An `LRScheduler` for each scheduler that has been wrapped.
    """

    def __init__(
        self,
        run: core.Context | None,
        hparams: dict[str, Any] | None,
        exp_conf: dict[str, Any] | None,
        aggregation_frequency: int = 1,
    ) -> None:
        self._run, self._hparams, self._exp_conf = run, hparams, exp_conf
        self.distributed = run.distributed if run else core.DummyDistributedContext()
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", self.distributed.local_rank)
        self.experimental = PyTorchExperimentalContext(self)
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_schedulers: list[LRScheduler] = []
        self.profiler: torch.profiler.profile | None = None
        self._global_batch_size = _global_batch_size(hparams or {}, self.distributed)
        self._aggregation_frequency = aggregation_frequency
        self._averages_by_default = True
        self._averages: dict[torch.optim.Optimizer, bool] = {}
        self._reducers: list[WrappedReducer] = []
        self._scaler: Any = None
        self._writer: Any = None
        self._stop_requested = self._has_fitted = self._gave_initial_batch = False
        # The trainer keeps these up to date.
        self._initial_batch = run.info.trial._steps_completed if run else 0
        self._batch_idx: int | None = None
        self._epoch_length = 1

    @property
    def _core(self) -> core.Context:
        """Trials written for Determined read this, private as it is."""
        if self._run is None:
            raise RuntimeError("This context belongs to no run. To train, take one from pytorch.init().")
        return self._run

    def wrap_model(self, model: torch.nn.Module) -> Any:
        """Move a model to `device`, and have it saved. Use the result, which with several ranks is a DDP."""
        if self.experimental._uses_amp:
            use_autocast(model)
        if self._run is not None:
            model = model.to(self.device)
        self.models.append(DistributedModel(model) if self.distributed.size > 1 else model)
        return self.models[-1]

    def wrap_optimizer(
        self,
        optimizer: Optimizer,
        backward_passes_per_step: int = 1,
        fp16_compression: bool | None = None,
        average_aggregated_gradients: bool | None = None,
    ) -> Optimizer:
        """Have an optimizer saved, and return it.

        Args:
            optimizer: The optimizer.
            backward_passes_per_step: Accepted for Determined's scripts, and ignored.
            fp16_compression: Accepted for Determined's scripts, and ignored.
            average_aggregated_gradients: Whether aggregated gradients are divided by their number. By
                default they are.
        """
        averages = average_aggregated_gradients
        self._averages[optimizer] = self._averages_by_default if averages is None else averages
        self.optimizers.append(optimizer)
        return optimizer

    def wrap_lr_scheduler(self, lr_scheduler: T, step_mode: LRScheduler.StepMode, frequency: int = 1) -> T:
        """Have a scheduler stepped and saved, and return it. `LRScheduler` describes the arguments."""
        needs_metric = isinstance(lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if needs_metric and step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise ValueError(
                "ReduceLROnPlateau needs a metric for each step. Wrap it with MANUAL_STEP, and call its "
                "step() in a callback's on_validation_end()."
            )
        optimizer = getattr(lr_scheduler, "optimizer", None)
        if optimizer is not None and optimizer not in self.optimizers:
            raise ValueError("Pass the scheduler's optimizer to wrap_optimizer() first.")
        self.lr_schedulers.append(LRScheduler(lr_scheduler, step_mode, frequency))
        return lr_scheduler

    def wrap_scaler(self, scaler: T) -> T:
        """Have a `GradScaler` saved, and return it. The trial scales its losses and calls `update()`."""
        if self._scaler is not None or self.models:
            raise RuntimeError("Call wrap_scaler() or use_amp() only once, and before wrap_model().")
        self._scaler = scaler
        return scaler

    def wrap_reducer(
        self,
        reducer: MetricReducer | Callable[[list[Any]], Any],
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        """Add a reducer's result to the reported metrics, and return the reducer.

        Args:
            reducer: A `MetricReducer`, or a function. For a function, call `update(value)` on the object
                that you get back, and the function will be given all ranks' values.
            name: The metric's name. Without one, the reducer must return a dict of metrics.
            for_training: Whether reports of training get the result.
            for_validation: Whether validations get it.
        """
        if any(reducer is each.reducer for each in self._reducers):
            raise ValueError(f"This {type(reducer).__name__} has been passed to wrap_reducer() already.")
        if not isinstance(reducer, MetricReducer):
            if not callable(reducer):
                raise TypeError(f"wrap_reducer() takes a function or a MetricReducer, not {reducer!r}")
            reducer = FunctionReducer(reducer)
        self._reducers.append(WrappedReducer(reducer, name, for_training, for_validation))
        return reducer

    def reset_reducers(self) -> None:
        """Reset every wrapped reducer."""
        for each in self._reducers:
            each.reducer.reset()

    def reduce_metrics(self, for_training: bool) -> dict[str, Any]:
        """The results of the reducers for training, or else of those for validation. All ranks call this."""
        reducers = [it for it in self._reducers if (it.for_training if for_training else it.for_validation)]
        return reduce_custom(reducers, self.distributed.allgather)

    def configure_apex_amp(self, models: Any, optimizers: Any, enabled: bool = True, **_: Any) -> Any:
        """Raises `NotImplementedError` unless `enabled` is false. Use `experimental.use_amp()`."""
        if enabled and self._run is not None:
            raise permanent(
                NotImplementedError(
                    "Apex is not supported. Call context.experimental.use_amp() before wrap_model() instead."
                )
            )
        return models, optimizers

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        """Do as `loss.backward()`. After `use_amp()`, the loss is scaled first."""
        scaled: Any = self._scaler.scale(loss) if self.experimental._uses_amp else loss
        scaled.backward(gradient, retain_graph, create_graph)

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[list[Any]], Any] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
    ) -> None:
        """Step the optimizer, unless this batch's gradients are to be aggregated with the next one's.

        Args:
            optimizer: One that has been wrapped.
            clip_grads: Called with the optimizer's parameters before the step.
            auto_zero_grads: Whether to clear the gradients after the step. Aggregation needs that.
            scaler: The `GradScaler` that takes the step, if the trial has wrapped its own.
        """
        aggregated = self._aggregation_frequency
        if optimizer not in self._averages:
            raise ValueError("step_optimizer() takes an optimizer that has been passed to wrap_optimizer().")
        if aggregated > 1 and not auto_zero_grads:
            raise ValueError("With an aggregation_frequency above 1, auto_zero_grads must stay True.")
        if not self._should_communicate_and_update():
            return
        if aggregated > 1 and self._averages[optimizer]:
            for parameter in _parameters(optimizer):
                if parameter.grad is not None:
                    parameter.grad.data.div_(float(aggregated))
        automatic = self._scaler if self.experimental._uses_amp else None
        if clip_grads is not None:
            if automatic:
                automatic.unscale_(optimizer)
            clip_grads(_parameters(optimizer))
        if scaler := scaler or automatic:
            scaler.step(optimizer)
        else:
            optimizer.step()
        if auto_zero_grads:
            optimizer.zero_grad()

    def _should_communicate_and_update(self) -> bool:
        """Whether the optimizers step at this batch. Trials written for Determined use this name."""
        return self._aggregation_frequency == 1 or (
            (self.current_train_batch() + 1) % self._aggregation_frequency == 0
        )

    def to_device(self, data: Any) -> Any:
        """Move a batch to `device`, as the trainer does before it calls the trial."""
        return to_device(data, self.device)

    def current_train_batch(self) -> int:
        """The index of the batch that is being trained, or was trained last."""
        if self._batch_idx is None:
            raise RuntimeError("There is no current batch before training has begun.")
        return self._batch_idx

    def current_train_epoch(self) -> int:
        """The index of that batch's epoch."""
        return self.current_train_batch() // self._epoch_length

    def is_epoch_start(self) -> bool:
        """Whether that batch is the first of its epoch."""
        return self.current_train_batch() % self._epoch_length == 0

    def is_epoch_end(self) -> bool:
        """Whether that batch is the last of its epoch."""
        return (self.current_train_batch() + 1) % self._epoch_length == 0

    def get_initial_batch(self) -> int:
        """The number of batches that earlier attempts have trained."""
        self._gave_initial_batch = True
        return self._initial_batch

    def get_hparams(self) -> dict[str, Any]:
        """The hyperparameters, with a search's values merged in."""
        if self._hparams is None:
            raise ValueError("This trial has no hyperparameters. Pass them as pytorch.init(hparams=...).")
        return self._hparams

    def get_hparam(self, name: str) -> Any:
        """One hyperparameter. It raises `ValueError` if there is none of that name."""
        if name not in (hparams := self.get_hparams()):
            raise permanent(
                ValueError(f"There is no hyperparameter {name!r}. The trial has {list(hparams)}.")
            )
        return hparams[name]

    def get_global_batch_size(self) -> int:
        """The hyperparameter `global_batch_size`, rounded down to a multiple of the number of ranks."""
        return self.get_per_slot_batch_size() * self.distributed.size

    def get_per_slot_batch_size(self) -> int:
        """One rank's share of the hyperparameter `global_batch_size`."""
        if self._global_batch_size is None:
            raise permanent(
                ValueError("The batch size comes from the hyperparameter global_batch_size. Set that.")
            )
        return self._global_batch_size // self.distributed.size

    def get_experiment_config(self) -> dict[str, Any]:
        """The experiment's config, or else the `exp_conf` that `pytorch.init()` was given."""
        if self._exp_conf is None:
            raise ValueError("This trial has no experiment config. Pass one as pytorch.init(exp_conf=...).")
        return self._exp_conf

    def get_data_config(self) -> Any:
        """That config's `data`."""
        return self.get_experiment_config().get("data") or {}

    def get_trial_seed(self) -> int:
        """A seed that is the same in every attempt, and on every rank."""
        return self._run.info.trial.trial_seed if self._run else 0

    def get_trial_id(self) -> int:
        """The trial's number."""
        return self._run.info.trial.trial_id if self._run else 0

    def get_experiment_id(self) -> int:
        """The experiment's number."""
        return self._run.info.trial.experiment_id if self._run else 0

    def get_stop_requested(self) -> bool:
        """What `set_stop_requested()` was last given."""
        return self._stop_requested

    def set_stop_requested(self, stop_requested: bool) -> None:
        """End training early, when the next of `fit()`'s periods is due. The run then counts as completed."""
        self._stop_requested = bool(stop_requested)

    def get_tensorboard_path(self) -> pathlib.Path:
        """A local folder for your own TensorBoard files. They are synced to storage."""
        return (self._run.train if self._run else core.DummyTrainContext()).get_tensorboard_path()

    def get_tensorboard_writer(self) -> Any:
        """A `SummaryWriter` for that folder."""
        if self._writer is None:
            from torch.utils import tensorboard

            self._writer = tensorboard.SummaryWriter(self.get_tensorboard_path())
        return self._writer

    def get_enable_tensorboard_logging(self) -> bool:
        """Whether reported metrics are written for TensorBoard."""
        return self._run is not None and self._run._backend.events.shows_reports

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        """Say whether reported metrics are written for TensorBoard. The run records them either way."""
        if self._run is not None:
            self._run._backend.events.shows_reports = bool(enable_tensorboard_logging)

    def set_profiler(self, *args: Any, **kwargs: Any) -> None:
        """Run `train_batch()` under `torch.profiler.profile(...)`, with the traces going to TensorBoard."""
        if self._run is not None:
            handler = torch.profiler.tensorboard_trace_handler(str(self.get_tensorboard_path()))
            self.profiler = torch.profiler.profile(*args, on_trace_ready=handler, **kwargs)


def _parameters(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _global_batch_size(hparams: dict[str, Any], distributed: core.DistributedContext) -> int | None:
    if (size := hparams.get("global_batch_size")) is None:
        return None
    if not isinstance(size, int) or size < distributed.size:
        raise permanent(
            ValueError(
                f"global_batch_size must be a whole number with at least one record for each of the "
                f"{distributed.size} rank(s), not {size!r}."
            )
        )
    if (left_over := size % distributed.size) and distributed.rank == 0:
        logger.warning(
            "%d ranks cannot share a global_batch_size of %d evenly, so they train on %d records at a time.",
            distributed.size,
            size,
            size - left_over,
        )
    return size
