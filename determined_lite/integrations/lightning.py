"""`DetCallback` for Lightning's `Trainer`."""

import contextlib
import logging
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from determined_lite import core, errors
from determined_lite._internal.util.extras import missing_extra
from determined_lite.constants import TRAINING
from determined_lite.integrations._trainer_run import EVALUATION, TEST, Start, TrainerRun
from determined_lite.integrations._wrapping import require_release, wrapped

try:
    import torch

    # A trainer accepts only the callbacks of the package that it came from.
    if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
        from pytorch_lightning import Callback, __version__
    else:
        from lightning.pytorch import Callback, __version__  # type: ignore[attr-defined]
except ImportError as error:
    raise missing_extra("integrations.lightning", "lightning") from error

from determined_lite.integrations._lightning_state import RankState

require_release("lightning", __version__, oldest=(2, 6), newest=(2, 6))

__all__ = ["DetCallback"]

logger = logging.getLogger(__name__)

_CHECKPOINT = "trainer.ckpt"
_POSITION = "position-{rank}.pt"


class DetCallback(Callback):
    """Makes `trainer.fit()` a run: it resumes, reports what is logged, saves, and exits when preempted.

    It also saves at the end of training, and before it exits.

    Args:
        context: An open `core.init()` context. By default the callback has its own during `fit()`.
        save_steps: Save after every so many steps. None turns that off.
        save_epochs: Save after every so many epochs. None turns that off.
        save_seconds: Save when this long has passed since the last save. None turns that off.
        replay_epoch: On resuming within an epoch, read past its finished batches, unless the loaders have
            `state_dict`. False saves that time, and trains on the epoch's first batches again.
        reshard: Continue although the number of ranks has changed or, within an epoch, a loader's batch size
            or its dataset's length. Samples may then be repeated or left out. By default `fit()` raises
            `StateMismatch`, unless the loaders are `ResumableLoader` or `ResumableStream`.
        **options: Arguments for `core.init()`, such as `checkpoint_storage`, `run`, `hparams` and `keep`.

    Example:
        ```python
        trainer = lightning.Trainer(max_epochs=10, callbacks=[DetCallback(checkpoint_storage="runs")])
        ```
    """

    def __init__(
        self,
        context: core.Context | None = None,
        *,
        save_steps: int | None = None,
        save_epochs: int | None = 1,
        save_seconds: float | None = 600,
        replay_epoch: bool = True,
        reshard: bool = False,
        **options: Any,
    ) -> None:
        for name, count in (("save_steps", save_steps), ("save_epochs", save_epochs)):
            if count is not None and (type(count) is not int or count < 1):
                raise ValueError(f"{name} must be a whole number from 1, or None, not {count!r}")
        self._run = TrainerRun(context, options, save_seconds, reshard=reshard)
        self._save_steps, self._save_epochs = save_steps, save_epochs
        self._replay_epoch = replay_epoch
        self._stage: contextlib.ExitStack | None = None

    @property
    def context(self) -> core.Context:
        """The run's context. The callback's own is there from `setup` until `fit()` returns."""
        return self._run.context

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A tuner's fit() and a fast_dev_run are not recorded as training.
        if trainer.fast_dev_run or any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
            return
        self._stage = stack = contextlib.ExitStack()
        if stage == "fit":
            _refuse_spawned_ranks(trainer)
            ranks = (lambda: _ranks(trainer)) if trainer.world_size > 1 else None
            stack.enter_context(self._run.training(trainer.world_size, ranks))
            state = RankState(trainer, self._run, stack, replay=self._replay_epoch)
            _Fit(trainer, self._run, state, self._save_steps, self._save_epochs).attach(stack)

        def log_metrics(
            original: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None
        ) -> None:
            # Lightning passes a step only for a single evaluation batch, which is not reported.
            if step is None and not trainer.sanity_checking and not _is_tuning(trainer):
                if stage != "fit":
                    self._run.report(TEST if trainer.testing else EVALUATION, trainer.global_step, metrics)
                elif trainer.validating:
                    self._run.report_validation(trainer.global_step, _epochs(trainer), metrics)
                else:
                    self._run.report(TRAINING, trainer.global_step, metrics)
            original(metrics, step)

        stack.enter_context(wrapped(trainer._logger_connector, "log_metrics", log_metrics))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._leave(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave(exception)

    def _leave(self, error: BaseException | None) -> None:
        stack, self._stage = self._stage, None
        if stack is not None:
            stack.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)


class _Fit:
    """One call of `fit()`.

    Lightning's public hooks come too late to choose a checkpoint, and each comes before some part of its
    iteration: other callbacks, validation or a scheduler. So this wraps the loops' own methods.
    """

    def __init__(
        self, trainer: Any, run: TrainerRun, state: RankState, save_steps: int | None, save_epochs: int | None
    ) -> None:
        self._trainer, self._run = trainer, run
        self._save_steps, self._save_epochs = save_steps, save_epochs
        self._state = state
        self._restored_files = contextlib.ExitStack()
        self._start: Start | None = None
        self._step = self._saved_step = 0

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer = self._trainer
        self._start = self._run.find_start(_is_checkpoint, "a .ckpt file")
        stack.enter_context(self._restored_files)
        for owner, name, wrapper in (
            (trainer._checkpoint_connector, "resume_start", self._load),
            (trainer._checkpoint_connector, "restore", self._undo_tuning),
            # Lightning's handlers would end the loop, or requeue the job, without our last save.
            (trainer._signal_connector, "register_signal_handlers", lambda original: None),
            (trainer.fit_loop, "run", self._run_loop),
            (trainer.fit_loop, "on_run_start", self._begin),
            (trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch),
            (trainer.fit_loop, "on_advance_end", self._after_epoch),
        ):
            stack.enter_context(wrapped(owner, name, wrapper))

    def _load(
        self, original: Callable[..., None], path: Any = None, weights_only: bool | None = None
    ) -> None:
        start, self._start = self._start, None  # A learning-rate finder loads its own checkpoints later.
        if start is None or (start.is_warm and path):
            original(path, weights_only=weights_only)
            return
        if path and self._trainer.is_global_zero:
            logger.warning("The run has a checkpoint of its own, so ckpt_path=%r is not loaded.", str(path))
        folder = self._restored_files.enter_context(
            self._run.context.checkpoint.restore_path(start.checkpoint)
        )
        is_ours = (folder / _POSITION.format(rank=0)).exists() and not start.is_warm
        if is_ours and weights_only is None:
            weights_only = False  # The script's own hyperparameters and states may be any objects.
        original(_checkpoint_in(folder, start), weights_only=weights_only)
        connector = self._trainer._checkpoint_connector
        if start.is_warm:
            connector.restore_model()
            connector._loaded_checkpoint, connector._ckpt_path = {}, None
        elif is_ours:
            own = folder / _POSITION.format(rank=self._trainer.global_rank)
            file = own if own.exists() else folder / _POSITION.format(rank=0)
            device = self._trainer.strategy.root_device
            saved = torch.load(file, _on_cpu_or(device), weights_only=weights_only)
            self._state.before_loading(connector._loaded_checkpoint, saved)

    def _undo_tuning(self, original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        """Preserve our half-restored checkpoint while a tuner restores its own."""
        connector = self._trainer._checkpoint_connector
        ours = connector._loaded_checkpoint, connector._ckpt_path
        original(*arguments, **named)
        connector._loaded_checkpoint, connector._ckpt_path = ours

    def _run_loop(self, original: Callable[[], None]) -> None:
        original()
        if self._state.is_pending and not _is_tuning(self._trainer):
            # Lightning skips a finished loop's hooks, but averaging callbacks set the final weights there.
            self._trainer.fit_loop.on_run_start()
            self._trainer.fit_loop.on_run_end()

    def _begin(self, original: Callable[[], None]) -> None:
        if _is_tuning(self._trainer):
            original()
            return
        self._restored_files.close()
        self._step = self._saved_step = self._trainer.global_step
        original()
        self._state.before_training()
        self._state.record_settings()

    def _after_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        trainer = self._trainer
        if _is_tuning(trainer):
            return
        previous, self._step = self._step, trainer.global_step
        # Save only after an optimizer step, because checkpoints hold no gradients. The epoch's last step is
        # handled in _after_epoch().
        if self._step != previous and not trainer.fit_loop.epoch_loop.done:
            self._pause(mid_epoch=True, due=False)

    def _after_epoch(self, original: Callable[[], None]) -> None:
        original()
        trainer = self._trainer
        if _is_tuning(trainer):
            return
        self._state.metrics.end_epoch()
        if (
            0 <= trainer.max_steps <= trainer.global_step
            or 0 <= trainer.max_epochs <= trainer.current_epoch
            or (trainer.should_stop and trainer.fit_loop._can_stop_early)
        ):
            self._save(mid_epoch=False)
            self._run.context.train.report_progress(1.0, epoch=trainer.current_epoch)
        else:
            every = self._save_epochs
            self._pause(mid_epoch=False, due=every is not None and trainer.current_epoch % every == 0)

    def _pause(self, *, mid_epoch: bool, due: bool) -> None:
        context, every = self._run.context, self._save_steps
        self._report_progress(mid_epoch)
        stop = context.preempt.should_preempt()
        # With several optimizers a batch makes several steps, and may pass over a multiple.
        due = due or (every is not None and self._step // every > self._saved_step // every)
        if stop or due or self._run.save_is_due():
            self._save(mid_epoch=mid_epoch)
        if stop:
            sys.exit()  # Exit, because the code after fit() expects a trained model.

    def _report_progress(self, mid_epoch: bool) -> None:
        trainer = self._trainer
        epoch = _epochs(trainer) if mid_epoch else float(trainer.current_epoch)
        limits = ((trainer.global_step, trainer.max_steps), (epoch, trainer.max_epochs))
        progress = max((done / limit for done, limit in limits if limit > 0), default=0.0)
        self._run.context.train.report_progress(min(progress, 1.0), epoch=epoch)

    def _save(self, *, mid_epoch: bool) -> None:
        trainer = self._trainer
        metadata = {"steps_completed": trainer.global_step, "epoch": trainer.current_epoch}
        with (
            self._run.checking(trainer.lightning_module),
            self._run.context.checkpoint.store_path(metadata, shard=True) as (folder, _),
        ):
            trainer.save_checkpoint(folder / _CHECKPOINT, weights_only=False)
            _await_background_writes(trainer.strategy.checkpoint_io)
            position = self._state.state_dict(mid_epoch=mid_epoch)
            torch.save(position, folder / _POSITION.format(rank=trainer.global_rank))
        self._saved_step = trainer.global_step
        self._run.note_saved()


def _epochs(trainer: Any) -> float:
    """How many epochs are done, in the middle of one."""
    batches = trainer.fit_loop.epoch_loop.batch_progress
    share = batches.current.ready / trainer.num_training_batches if trainer.num_training_batches else 0
    return float(trainer.current_epoch + (1 if batches.is_last_batch else share))


def _on_cpu_or(device: torch.device) -> Callable[[Any, str], Any]:
    """Load what was on an accelerator to this rank's, which may now be another."""
    return lambda storage, saved_on: (
        storage if "cpu" in (saved_on, device.type) else storage.to(device=device)
    )


def _is_tuning(trainer: Any) -> bool:
    """Detect a learning-rate or batch-size finder, which runs the loops without the callbacks."""
    return not any(isinstance(each, DetCallback) for each in trainer.callbacks)


def _await_background_writes(writer: Any) -> None:
    """Wait for `AsyncCheckpointIO` to write its file, by queueing an empty task on its only thread."""
    if executor := getattr(writer, "_executor", None):
        executor.submit(lambda: None).result()
        if writer._error is not None:
            raise writer._error


def _is_checkpoint(path: str) -> bool:
    return path.partition("/")[0].endswith(".ckpt")


def _checkpoint_in(folder: pathlib.Path, start: Start) -> pathlib.Path:
    given = pathlib.Path(start.checkpoint)
    if given.is_absolute() and given.suffix == ".ckpt":
        return given
    found = sorted(folder.glob("*.ckpt"))
    if len(found) != 1:
        raise errors.StateMismatch(
            f"{start.checkpoint} has {len(found)} .ckpt files, and the trainer needs one. Name that file."
        )
    return found[0]


def _ranks(trainer: Any) -> core.DistributedContext:
    """Lightning's own launcher sets too few variables for `core.init()` to find its peers."""
    local_size = trainer.world_size // trainer.num_nodes
    return core.DistributedContext(
        rank=trainer.global_rank,
        size=trainer.world_size,
        local_rank=trainer.local_rank,
        local_size=local_size,
        cross_rank=trainer.node_rank,
        cross_size=trainer.num_nodes,
    )


def _refuse_spawned_ranks(trainer: Any) -> None:
    if hasattr(trainer.strategy.launcher, "_start_method"):
        raise ValueError(
            "DetCallback cannot stop ranks that the trainer spawns or forks: their parent would miss the "
            'signal, or wait for them for ever. Use strategy="ddp".'
        )
