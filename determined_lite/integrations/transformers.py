"""`DetCallback` for the `Trainer` of Hugging Face Transformers."""

import contextlib
import fcntl
import functools
import inspect
import json
import logging
import os
import pathlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from determined_lite import core, errors
from determined_lite._internal.util.extras import missing_extra
from determined_lite.constants import TRAINING, VALIDATION
from determined_lite.integrations._trainer_run import TrainerRun
from determined_lite.integrations._wrapping import wrapped

try:
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import rotate_checkpoints
except ImportError as error:
    raise missing_extra("integrations.transformers", "transformers") from error

__all__ = ["DetCallback"]

logger = logging.getLogger(__name__)

_STATE_FILE = "trainer_state.json"
_POSITIONS = ("epoch", "num_input_tokens_seen")
_LOCK_FILE = "_det-lite.lock"  # push_to_hub leaves out what begins with an underscore


class DetCallback(TrainerCallback):
    """Makes `trainer.train()` a run: it resumes, reports what is logged, saves, and exits when preempted.

    Every checkpoint that the trainer writes is stored. Beyond those that its arguments ask for, it is made
    to write one at the end of training, and before it exits.

    Args:
        context: An open `core.init()` context. By default the callback has its own during `train()`.
        save_seconds: Also save when this long has passed since the last save. None turns that off.
        **options: Arguments for `core.init()`, such as `checkpoint_storage`, `run`, `hparams` and `keep`.

    Example:
        ```python
        trainer = transformers.Trainer(model, arguments, callbacks=[DetCallback(checkpoint_storage="runs")])
        ```
    """

    def __init__(
        self, context: core.Context | None = None, *, save_seconds: float | None = 600, **options: Any
    ) -> None:
        self._run = TrainerRun(context, options, save_seconds)
        self._is_attached = self._is_training = self._stopping = self._awaits_epoch_end = False
        self._saved_step: int | None = None
        self._restored_files = contextlib.ExitStack()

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
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._is_attached = True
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
        if named.get("trial", arguments[0] if arguments else None) is not None:
            return original(resume_from_checkpoint, *arguments, **named)  # hyperparameter_search()

        def run_epoch(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
            # If it resumes at its last step, the trainer would take one step too many.
            if trainer.state.global_step < trainer.state.max_steps:
                original(*arguments, **named)

        def is_best(original: Callable[..., bool], *arguments: Any, **named: Any) -> bool:
            # After an evaluation, save_strategy="best" saves by this answer alone.
            best, control = original(*arguments, **named), trainer.control
            if control.should_training_stop and self._saved_step != trainer.state.global_step:
                control.should_save = True
            return bool(best or control.should_save)

        def save(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
            # Delay rotation until on_save, or another run's leftover folders could make it delete the new
            # checkpoint.
            limit, trainer.args.save_total_limit = trainer.args.save_total_limit, None
            try:
                original(*arguments, **named)
            finally:
                trainer.args.save_total_limit = limit

        with (
            self._run.training(trainer.args.world_size),
            _output_dir_lock(trainer.args.output_dir)
            if trainer.is_world_process_zero()
            else contextlib.nullcontext(),
            self._restored_files,
            wrapped(trainer, "_run_epoch", run_epoch),
            wrapped(trainer, "_determine_best_metric", is_best),
            wrapped(trainer, "_save_checkpoint", save),
        ):
            self._is_training, self._stopping, self._saved_step = True, False, None
            try:
                return original(self._restore(trainer, resume_from_checkpoint), *arguments, **named)
            finally:
                self._is_training = False

    def _restore(self, trainer: Any, asked_for: Any) -> Any:
        """Returns what the trainer should resume from."""
        start = self._run.find_start(_is_state_file, _STATE_FILE)
        if start is None or (start.is_warm and asked_for):
            return asked_for
        folder = self._restored_files.enter_context(self.context.checkpoint.restore_path(start.checkpoint))
        if start.is_warm:
            if trainer.model_init or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
                raise ValueError(
                    "warm_start cannot load weights under model_init, FSDP or DeepSpeed. "
                    "Build the model with from_pretrained() instead."
                )
            trainer._load_from_checkpoint(str(folder))
            return None
        if isinstance(asked_for, str | os.PathLike) and self.context.distributed.rank == 0:
            logger.warning("The run has a checkpoint of its own, so %s is not loaded.", asked_for)
        if trainer.args.load_best_model_at_end:
            self._download_best(json.loads((folder / _STATE_FILE).read_bytes()), trainer.args)
        return str(folder)

    def _download_best(self, state: dict[str, Any], args: Any) -> None:
        """Download the best checkpoint, which the trainer expects in `output_dir` even after a restart."""
        step = state.get("best_global_step")
        if step and (uuid := self._run.checkpoint_at(step, _is_state_file)):
            try:
                self.context.checkpoint.download(uuid, _folder(args, step))
            except errors.CheckpointCorrupt as error:
                raise errors.CheckpointCorrupt(
                    f"load_best_model_at_end needs the checkpoint of step {step}: {error} "
                    "To go on without it, turn that setting off."
                ) from error
            self.context.distributed.allgather(None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_attached:
            raise RuntimeError(
                "DetCallback was added too late to resume. Pass it as Trainer(callbacks=[callback]), or call "
                "callback.attach(trainer) in place of trainer.add_callback(callback)."
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_training:
            return
        self._restored_files.close()  # The trainer reads its generators' states during the first step.
        tokens = int(state.num_input_tokens_seen) or None
        progress = min(state.global_step / state.max_steps, 1.0)
        self.context.train.report_progress(progress, epoch=state.epoch, tokens=tokens)
        # At an epoch's last step, save only after the evaluation, which a resume would skip.
        self._awaits_epoch_end = float(state.epoch).is_integer()
        if state.global_step >= state.max_steps:
            return
        self._stopping = self._stopping or self.context.preempt.should_preempt()
        if not self._awaits_epoch_end and (self._stopping or self._run.save_is_due()):
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._awaits_epoch_end = False
        is_unsaved = self._is_training and self._saved_step != state.global_step
        # A resume from a save of this same step would pass over the evaluation that follows.
        is_outdated = self._is_training and not is_unsaved and control.should_evaluate
        if (
            self._stopping
            or (is_outdated and not control.should_training_stop)
            or (is_unsaved and (control.should_training_stop or self._run.save_is_due()))
        ):
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_training:
            return
        self._store(
            _folder(args, state.global_step), {"steps_completed": state.global_step, "epoch": state.epoch}
        )
        self._saved_step = state.global_step
        if args.should_save:
            rotate_checkpoints(
                args.output_dir, args.save_total_limit, state.best_model_checkpoint, use_mtime=True
            )
        if self._stopping and not self._awaits_epoch_end:
            sys.exit()  # Exit, because the code after train() expects a trained model.

    def _store(self, folder: pathlib.Path, metadata: dict[str, Any]) -> None:
        """Machines may or may not share `folder`, so each file is stored by the first that has it."""
        ranks = self.context.distributed
        ranks.allgather(None)  # Every rank has written its files.
        has_files = ranks.local_rank == 0 and folder.is_dir()
        mine = {path.relative_to(folder).as_posix() for path in folder.rglob("*")} if has_files else set()
        everyones = ranks.allgather(mine)
        if not any(_STATE_FILE in paths for paths in everyones):
            raise errors.CheckpointNotFound(
                f"The trainer's checkpoint {folder} was removed before it could be stored. "
                "Give each run its own output_dir."
            )
        theirs = set().union(*everyones[: ranks.rank])
        self.context.checkpoint.upload(
            folder if has_files else None, metadata, shard=True, selector=lambda path: path not in theirs
        )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # Skip evaluations and the final summary. Only they have a runtime and no "loss".
        if self._is_training and ("loss" in logs or not any(name.endswith("_runtime") for name in logs)):
            self._run.report(TRAINING, state.global_step, logs)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        # Drop the position keys. Each dataset would repeat them, and a master refuses repeated names.
        own = {name: value for name, value in (metrics or {}).items() if name not in _POSITIONS}
        self._run.report(VALIDATION, state.global_step, own)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        self._run.report("test", state.global_step, metrics or {})


@contextlib.contextmanager
def _output_dir_lock(output_dir: str) -> Iterator[None]:
    """Warn if another live run writes there too, as the trials of a search easily do."""
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(pathlib.Path(output_dir, _LOCK_FILE).open("a"))
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, no forked worker inherits it.
        except BlockingIOError:
            logger.warning(
                "ANOTHER PROCESS IS TRAINING INTO %s, so each may store the other's weights as its own. "
                "Give each run its own output_dir.",
                output_dir,
            )
        except OSError:
            pass  # Not every filesystem has locks.
        yield


def _is_state_file(path: str) -> bool:
    return path == _STATE_FILE


def _folder(args: Any, step: int) -> pathlib.Path:
    return pathlib.Path(args.output_dir, f"checkpoint-{step}")
