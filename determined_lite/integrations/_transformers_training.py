"""One call of the Transformers Trainer's `train()`: where it starts, and when and where it saves."""

import contextlib
import json
import logging
import os
import pathlib
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from determined_lite import errors
from determined_lite._internal.checkpoint.fork import BEST_MODEL_STEP
from determined_lite.integrations import _settings
from determined_lite.integrations._model_state import ModelState
from determined_lite.integrations._optimizers import Optimizers
from determined_lite.integrations._trainer_run import TrainerRun
from determined_lite.integrations._transformers_position import Position
from determined_lite.integrations._wrapping import wrapped

logger = logging.getLogger(__name__)

PROGRESS = ("epoch", "num_input_tokens_seen")  # The Trainer adds these to whatever it logs.

_STATE_FILE = "trainer_state.json"
_POSITION = "position-{rank}.pt"


class Training:
    """The Trainer sends each event before some part of its step, so this wraps the Trainer's own methods."""

    def __init__(self, trainer: Any, run: TrainerRun, *, replay: bool, nests: bool = False) -> None:
        """`nests` stores a checkpoint's files in a folder `checkpoint-STEP`, as Determined does."""
        self._nests = nests
        self._trainer, self._run, self._context = trainer, run, run.context
        self._position = Position(trainer, run, replay=replay)
        self._restored_files = contextlib.ExitStack()
        self._is_resumed = self._has_asked = self._wrote_end = False
        self._saved: tuple[int, bool] | None = None  # the step, and whether training was over
        self._saved_optimizers: dict[str, Any] = {}
        self._saved_model: dict[str, Any] = {}
        self._best_step: int | None = None
        self._evaluation: dict[str, Any] | None = None

    @contextlib.contextmanager
    def attached(self, asked_for: Any) -> Iterator[Any]:
        """Yield what the trainer should resume from."""
        trainer, shared = self._trainer, self._trainer.args.output_dir
        with contextlib.ExitStack() as stack:
            # Runs often share an output_dir. push_to_hub leaves out what begins with an underscore.
            trainer.args.output_dir = os.path.join(shared, f"_{self._run.folder_name}")
            stack.callback(setattr, trainer.args, "output_dir", shared)
            os.makedirs(trainer.args.output_dir, exist_ok=True)
            stack.enter_context(self._restored_files)
            start = self._restore(asked_for)
            if start is True:
                start = next(filter(None, map(get_last_checkpoint, (trainer.args.output_dir, shared))), True)
            stack.enter_context(self._position.followed())
            for name, wrapper in (
                ("_load_callback_state", self._load_callbacks),
                ("create_scheduler", self._build_optimizers),
                ("_load_optimizer_and_scheduler", self._load_optimizers),
                ("_evaluate", self._evaluate),
                ("_determine_best_metric", self._is_best),
                ("_maybe_log_save_evaluate", self._after_step_or_epoch),
                ("_save_checkpoint", self._write),
            ):
                stack.enter_context(wrapped(trainer, name, wrapper))
            yield start

    def _restore(self, asked_for: Any) -> Any:
        trainer, rank = self._trainer, self._context.distributed.rank
        start = self._run.find_start(_is_state_file, _STATE_FILE)
        if start is None or (start.is_warm and asked_for):
            return asked_for
        folder = self._restored_files.enter_context(self._context.checkpoint.restore_path(start.checkpoint))
        folder = _trainer_folder(folder)
        if start.is_warm:
            if trainer.model_init or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
                raise ValueError(
                    "warm_start cannot load weights under model_init, FSDP or DeepSpeed. "
                    "Build the model with from_pretrained() instead."
                )
            trainer._load_from_checkpoint(str(folder))
            return None
        if isinstance(asked_for, str | os.PathLike) and rank == 0:
            logger.warning("The run has a checkpoint of its own, so %s is not loaded.", asked_for)
        state = json.loads((folder / _STATE_FILE).read_bytes())
        self._is_resumed = True
        if trainer.args.load_best_model_at_end and (best := state.get("best_model_checkpoint")):
            self._download_best(int(best.rpartition("-")[2]))
        if (file := folder / _POSITION.format(rank=0)).exists():
            own = folder / _POSITION.format(rank=rank)
            saved = torch.load(own if own.exists() else file, "cpu", weights_only=True)
            self._position.load_state_dict(saved, str(folder))
            self._saved_optimizers, self._saved_model = saved["optimizers"], saved.get("model", {})
        self._position.stays_stopped = self._stays_stopped(state)
        self._saved = state["global_step"], _was_over(state)
        return str(folder)

    def _download_best(self, step: int) -> None:
        """Download the best checkpoint, which the trainer expects in `output_dir` even after a restart."""
        try:
            if (uuid := self._run.checkpoint_at(step, _is_state_file)) is None:
                raise errors.CheckpointNotFound("The run does not have it.")
            self._run.protect_best(uuid)
            is_nested = uuid != self._run.checkpoint_at(step, _STATE_FILE.__eq__)
            self._context.checkpoint.download(
                uuid, self._folder(step).parent if is_nested else self._folder(step)
            )
        except (errors.CheckpointCorrupt, errors.CheckpointNotFound) as error:
            raise type(error)(
                f"load_best_model_at_end needs the checkpoint of step {step}: {error} "
                "To go on without it, turn that setting off."
            ) from error
        self._context.distributed.allgather(None)
        self._best_step = step

    def _stays_stopped(self, state: dict[str, Any]) -> bool:
        if not _was_over(state) or state["global_step"] >= state["max_steps"]:
            return False
        by_stock_rule = None
        for saved in _states_of(state["stateful_callbacks"], "EarlyStoppingCallback")[-1:]:
            count = saved["attributes"]["early_stopping_patience_counter"]
            if count >= saved["args"]["early_stopping_patience"]:
                by_stock_rule = any(
                    isinstance(each, EarlyStoppingCallback) and count >= each.early_stopping_patience
                    for each in self._trainer.callback_handler.callbacks
                )
        return self._run.stays_stopped(state["global_step"], by_stock_rule=by_stock_rule)

    def _load_callbacks(self, original: Callable[[], None]) -> None:
        """By default the Trainer restores no callback. Their settings stay as the script gave them."""
        trainer = self._trainer
        saved = trainer.state.stateful_callbacks
        original()
        trainer.control.should_save = False
        by_name: dict[str, list[Any]] = {}
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                by_name.setdefault(type(callback).__name__, []).append(callback)
        for name, callbacks in by_name.items():
            # With several callbacks of one class, the Trainer appends to their list at every save.
            for callback, state in zip(callbacks, _states_of(saved, name)[-len(callbacks) :], strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)
            saved.setdefault(name, [])  # Saving would fail for a callback that the script has added.

    def _build_optimizers(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        result, trainer = original(*arguments, **named), self._trainer
        self._optimizers = Optimizers(
            self._context, trainer.model, [trainer.optimizer], [trainer.lr_scheduler]
        )
        self._model = ModelState(trainer.model, self._optimizers.parameters)
        return result

    def _load_optimizers(self, original: Callable[[Any], None], checkpoint: Any) -> None:
        def load(original: Callable[[Any], None], state: Any) -> None:
            original(self._optimizers.reordered(0, state, self._saved_optimizers))

        with wrapped(self._trainer.optimizer, "load_state_dict", load):
            original(checkpoint)
        if self._is_resumed:
            self._optimizers.after_loading(self._saved_optimizers)

    def begin(self) -> None:
        _settings.record(self._context, _settings.of_transformers(self._trainer, self._optimizers.described))
        self._position.restore_loss()
        self._model.load_state_dict(self._saved_model)
        if self._is_resumed:
            best = None if self._best_step is None else str(self._folder(self._best_step))
            self._trainer.state.best_model_checkpoint = best

    def _evaluate(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if named.get("skip_scheduler") and self._is_resumed:
            return {}  # This is eval_on_start, which the run has behind it.
        self._evaluation, self._saved = {}, None
        try:
            result = original(*arguments, **named)
        finally:
            metrics, self._evaluation = self._evaluation, None
        self.note_evaluation(metrics)
        return result

    def note_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """All datasets of an evaluation make one report, since a search needs its metric in each report."""
        if self._evaluation is not None:
            self._evaluation.update(metrics)
            return
        state = self._trainer.state
        own = {name: value for name, value in metrics.items() if name not in PROGRESS}
        progress = {name: metrics.get(name) for name in PROGRESS}
        self._run.report_validation(state.global_step, state.epoch or 0, own, **progress)

    def _is_best(self, original: Callable[..., bool], *arguments: Any, **named: Any) -> bool:
        is_best = original(*arguments, **named)
        # Otherwise the final model would depend on the steps at which stops happened to save.
        if is_best and self._trainer.args.load_best_model_at_end:
            self._trainer.control.should_save = True
        return is_best

    def _after_step_or_epoch(self, original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        if not self._has_asked and not trainer.control.should_training_stop:
            self._has_asked = True
            self._context.preempt.should_preempt()  # From now on, a signal waits for a save.
        self._restored_files.close()  # The generators' states have been read by now.
        original(*arguments, **named)
        tokens = int(state.num_input_tokens_seen) or None
        progress = min(state.global_step / state.max_steps, 1.0)
        self._context.train.report_progress(progress, epoch=state.epoch, tokens=tokens)
        is_over = trainer.control.should_training_stop
        if not self._position.epoch_has_ended and (is_over or self._position.is_at_last_batch):
            return  # The Trainer ends the epoch next, and may evaluate.
        is_stopping = not is_over and self._context.preempt.should_preempt()
        is_due = is_over or is_stopping or self._run.save_is_due()
        if is_due and self._saved != (state.global_step, is_over):
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.control = trainer.callback_handler.on_save(trainer.args, state, trainer.control)
        if is_stopping:
            sys.exit()  # Exit, because the code after train() expects a trained model.

    def _write(self, original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        args, ranks = self._trainer.args, self._context.distributed
        folder = self._folder(self._trainer.state.global_step)
        if ranks.local_rank == 0:
            shutil.rmtree(folder, ignore_errors=True)  # An earlier attempt may have left other files.
        ranks.allgather(None)
        # Rotate only after storing, or an earlier attempt's folders could make it delete the new checkpoint.
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            original(*arguments, **named)
        finally:
            args.save_total_limit = limit
        own = self._position.state_dict()
        own |= {"optimizers": self._optimizers.state_dict(), "model": self._model.state_dict()}
        torch.save(own, folder / _POSITION.format(rank=ranks.rank))
        self._wrote_end = self._trainer.control.should_training_stop

    def store(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        folder = self._folder(state.global_step)
        metadata = {"steps_completed": state.global_step, "epoch": state.epoch}
        if args.load_best_model_at_end and state.best_global_step is not None:
            metadata[BEST_MODEL_STEP] = state.best_global_step
        with self._run.checking(self._trainer.model):
            uuid = self._upload(folder, metadata)
        self._saved = state.global_step, self._wrote_end
        self._run.note_saved()
        if args.load_best_model_at_end and state.best_global_step == state.global_step:
            self._run.protect_best(uuid)
        if args.should_save:
            rotate_checkpoints(
                args.output_dir, args.save_total_limit, state.best_model_checkpoint, use_mtime=True
            )

    def _upload(self, folder: pathlib.Path, metadata: dict[str, Any]) -> str:
        """Machines may or may not share `folder`, so each file is stored by the first that has it."""
        ranks = self._context.distributed
        ranks.allgather(None)  # Every rank has written its files.
        has_files = ranks.local_rank == 0 and folder.is_dir()
        mine = {path.relative_to(folder).as_posix() for path in folder.rglob("*")} if has_files else set()
        everyones = ranks.allgather(mine)
        if not any(_STATE_FILE in paths for paths in everyones):
            raise errors.CheckpointNotFound(
                f"The trainer's checkpoint {folder} was removed before it could be stored. "
                "Choose an output_dir that nothing else empties."
            )
        theirs = set().union(*everyones[: ranks.rank])
        root, prefix = (folder.parent, f"{folder.name}/") if self._nests else (folder, "")
        return self._context.checkpoint.upload(
            root if has_files else None,
            metadata,
            shard=True,
            selector=lambda path: path.startswith(prefix) and path.removeprefix(prefix) not in theirs,
        )

    def _folder(self, step: int) -> pathlib.Path:
        return pathlib.Path(self._trainer.args.output_dir, f"checkpoint-{step}")


def _is_state_file(path: str) -> bool:
    return re.fullmatch(rf"(checkpoint-\d+/)?{re.escape(_STATE_FILE)}", path) is not None


def _trainer_folder(checkpoint: pathlib.Path) -> pathlib.Path:
    states = [*checkpoint.glob(_STATE_FILE), *checkpoint.glob(f"checkpoint-*/{_STATE_FILE}")]
    return states[0].parent if states else checkpoint


def _states_of(saved: Mapping[str, Any], name: str) -> list[Any]:
    states = saved.get(name, [])
    return states if isinstance(states, list) else [states]


def _was_over(state: Mapping[str, Any]) -> bool:
    controls = _states_of(state.get("stateful_callbacks") or {}, "TrainerControl")
    return any(control["args"]["should_training_stop"] for control in controls[-1:])
