"""Saves what a Transformers checkpoint leaves out: each rank's position in the epoch.

The Trainer works out its position from the step. That is wrong for a dataset with no length, passes over the
end of an epoch whose last step was saved, and gives a dataset or a collator other random numbers.
"""

import contextlib
import functools
import itertools
import logging
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from accelerate import skip_first_batches  # type: ignore[import-untyped]
from transformers import Trainer
from transformers.trainer_utils import has_length

from determined_lite.integrations._stock_loaders import HeldGenerators, PersistentWorkers, without_arrays
from determined_lite.integrations._trainer_run import TrainerRun
from determined_lite.integrations._wrapping import wrapped

logger = logging.getLogger(__name__)


class Position:
    def __init__(self, trainer: Any, run: TrainerRun, *, replay: bool) -> None:
        self._trainer, self._run, self._replay = trainer, run, replay
        self._epoch = self._batches = self._last_fetch = 0
        self._batches_in_epoch: int | None = None
        self._before_epoch: dict[str, Any] | None = None
        self._before_last_fetch: dict[str, Any] | None = None
        self.epoch_has_ended = False
        self._saved: dict[str, Any] | None = None
        self._restore_generators: Callable[[], None] | None = None
        self._resumed_loader: Any = None
        self._resumed_batches: Iterator[Any] | None = None
        self.stays_stopped = False
        self._workers, self._held = PersistentWorkers(), HeldGenerators()

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            contextlib.closing(self._workers),
            wrapped(trainer, "get_eval_dataloader", self._begin_evaluation),
            wrapped(trainer, "_init_training_state", self._begin_training),
            wrapped(trainer, "_load_rng_state", self._skip_trainers_generators),
            wrapped(trainer.callback_handler, "on_epoch_begin", self._begin_epoch),
            wrapped(trainer, "_run_epoch", self._run_epoch),
            wrapped(trainer, "get_batch_samples", self._fetch),
            wrapped(trainer.callback_handler, "on_epoch_end", self._end_epoch),
        ):
            yield

    @property
    def is_at_last_batch(self) -> bool:
        return self._batches == self._batches_in_epoch

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        is_cut_short = trainer.control.should_training_stop and not self.is_at_last_batch
        is_between_epochs = self.epoch_has_ended and not is_cut_short
        return {
            "layout": self._layout(),
            "epoch": self._epoch + is_between_epochs,
            "batches": 0 if is_between_epochs else self._batches,
            "last_fetch": self._last_fetch,
            "has_ended": self.epoch_has_ended,
            "before_epoch": without_arrays(self._before_epoch),
            "before_last_fetch": without_arrays(self._before_last_fetch),
            "now": without_arrays(self._capture()),
            "workers": self._workers.starts,
            "unlogged_loss": trainer._tr_loss.item(),
            "last_logged_step": trainer._globalstep_last_logged,
        }

    def load_state_dict(self, state: dict[str, Any], folder: str) -> None:
        """Call it before `followed()`. The Trainer has saved each device's generator in `folder`."""
        self._saved = state
        self._restore_generators = functools.partial(self._trainer._load_rng_state, folder)

    def restore_loss(self) -> None:
        """Call it at `on_train_begin`, so that the next logged loss is the mean of its whole interval."""
        if (saved := self._saved) is not None:
            self._trainer._tr_loss += saved["unlogged_loss"]
            self._trainer._total_loss_scalar -= saved["unlogged_loss"]  # It covers only this start's steps.
            self._trainer._globalstep_last_logged = saved["last_logged_step"]

    def _layout(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "number of ranks": trainer.args.world_size,
            "batch size": trainer._train_batch_size,
            "gradient accumulation": trainer.args.gradient_accumulation_steps,
            "dataset's length": len(trainer.train_dataset) if has_length(trainer.train_dataset) else None,
        }

    def _begin_training(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        start, saved, trainer = original(*arguments, **named), self._saved, self._trainer
        # The Trainer has just replaced the script's intervals with the checkpoint's.
        trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
        self._held = HeldGenerators(trainer.train_dataset, trainer.data_collator)
        if saved is None:
            return start
        layout = self._layout()
        if saved["layout"] != layout and self._steps_keep_their_samples(saved["layout"], layout):
            self._saved = saved = self._in_new_batches(saved, layout)
        is_over = self.stays_stopped or self._has_reached_limit()
        self._run.require_reshard(layout if is_over else saved["layout"], layout)
        if saved["layout"] != layout:
            self._saved, self.stays_stopped = None, is_over
            return start
        self._workers.starts = saved.get("workers", {})
        return saved["epoch"], 0 if trainer.args.ignore_data_skip else saved["batches"]

    def _has_reached_limit(self) -> bool:
        args, state = self._trainer.args, self._trainer.state
        if args.max_steps > 0:
            return bool(state.global_step >= args.max_steps)
        return bool((state.epoch or 0) >= args.num_train_epochs)

    def _steps_keep_their_samples(self, then: dict[str, Any], now: dict[str, Any]) -> bool:
        """They do if only their division into batches has changed, and the order takes no notice of that."""
        trainer, length = self._trainer, now["dataset's length"]
        kept = [
            (
                each["number of ranks"],
                each["dataset's length"],
                each["batch size"] * each["gradient accumulation"],
            )
            for each in (then, now)
        ]
        if kept[0] != kept[1]:
            return False
        if trainer.args.dataloader_drop_last:
            sizes = (each["batch size"] * each["number of ranks"] for each in (then, now))
            if length is None or len({length % size for size in sizes}) > 1:
                return False
        return trainer.args.train_sampling_strategy in ("random", "sequential", "group_by_length") and all(
            getattr(getattr(trainer, name), "__func__", None) is getattr(Trainer, name)
            for name in ("get_train_dataloader", "_get_train_sampler")
        )

    def _in_new_batches(self, saved: dict[str, Any], layout: dict[str, Any]) -> dict[str, Any]:
        steps = math.ceil(saved["batches"] / saved["layout"]["gradient accumulation"])
        batches = steps * layout["gradient accumulation"]
        earlier = max(batches - layout["gradient accumulation"], 0)
        if (length := layout["dataset's length"]) is not None:  # An epoch's last step may have fewer batches.
            whole = math.floor if self._trainer.args.dataloader_drop_last else math.ceil
            batches = min(batches, whole(length / (layout["batch size"] * layout["number of ranks"])))
        return {**saved, "layout": layout, "batches": batches, "last_fetch": batches - earlier}

    def _skip_trainers_generators(self, original: Callable[[Any], None], checkpoint: Any) -> None:
        """The Trainer restores them after its first fetch, which may itself draw random numbers."""
        if self._saved is None:
            original(checkpoint)

    def _continue_generators(self) -> None:
        restore, self._restore_generators = self._restore_generators, None
        if restore is not None and self._saved is not None:
            restore()
            self._restore(self._saved["now"])

    def _begin_epoch(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if self._saved is not None and (not self._saved["batches"] or self._trainer.args.ignore_data_skip):
            self._continue_generators()
        return original(*arguments, **named)

    def _begin_evaluation(self, original: Callable[[Any], Any], eval_dataset: Any = None) -> Any:
        loader, name = original(eval_dataset), eval_dataset if isinstance(eval_dataset, str) else ""
        self._workers.prepare(f"validation {name}", loader, self._trainer.state.global_step)
        return loader

    def _run_epoch(self, original: Callable[..., None], **named: Any) -> None:
        trainer, saved, loader = self._trainer, self._saved, named["train_dataloader"]
        self._epoch, self.epoch_has_ended = named["epoch"], False
        self._workers.prepare("training", loader, self._epoch)
        self._batches_in_epoch = named["steps_in_epoch"] if has_length(loader) else None
        self._batches = named["steps_trained_in_current_epoch"] * (self._epoch == named["epochs_trained"])
        self._before_epoch, self._before_last_fetch = self._capture(), None
        self._resumed_loader = self._resumed_batches = None
        if saved is not None and self._restore_generators is not None:
            self._resumed_loader, self._last_fetch = loader, saved["last_fetch"]
            self._before_epoch, self._before_last_fetch = saved["before_epoch"], saved["before_last_fetch"]
        if self.stays_stopped or trainer.state.global_step >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
            if saved is None or saved["has_ended"] or not self._batches:
                self.epoch_has_ended = True
                return
            named["num_update_steps_per_epoch"] = 0  # Only the end of the epoch is still to run.
        original(**named)

    def _fetch(self, original: Callable[..., Any], batches: Iterator[Any], *rest: Any, **named: Any) -> Any:
        if self._resumed_loader is not None and self._resumed_batches is None:
            self._resumed_batches = self._read_to_position(self._resumed_loader)
            self._continue_generators()
        before = self._capture()
        result = original(self._resumed_batches or batches, *rest, **named)
        if count := len(result[0]):
            self._batches, self._last_fetch, self._before_last_fetch = self._batches + count, count, before
        return result

    def _read_to_position(self, loader: Any) -> Iterator[Any]:
        """Accelerate reads one batch ahead, so the last fetch is repeated with its own random numbers."""
        sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for each in (loader, sampler):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(self._epoch)
        earlier = self._batches - self._last_fetch
        if earlier > 1 and self._before_last_fetch is not None and self._may_skip(loader):
            loader, earlier = skip_first_batches(loader, earlier - 1), 1
        elif self._trainer.is_world_process_zero():
            logger.info("Reading past the %d batches of this epoch that were trained on.", self._batches)
        self._workers.prepare("training", loader, self._epoch)
        if not self._epoch:
            self._workers.begin_again("training", loader)
        self._restore(self._before_epoch)
        batches: Iterator[Any] = iter(loader)
        _discard(batches, earlier)
        self._restore(self._before_last_fetch)
        _discard(batches, self._last_fetch)
        return batches

    def _may_skip(self, loader: Any) -> bool:
        """Whether the finished batches can be passed over without loading them."""
        if not hasattr(loader, "dataset") or isinstance(loader.dataset, torch.utils.data.IterableDataset):
            return False
        if not loader.num_workers or not self._replay:
            return True
        probe = torch.utils.data.DataLoader(
            _DrawsRandomNumbers(loader.dataset, loader.collate_fn),
            batch_size=None,
            num_workers=1,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return not any(probe)

    def _end_epoch(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._continue_generators()  # The resumed epoch may have had no batch left.
        self.epoch_has_ended = True
        return original(*arguments, **named)

    def _capture(self) -> dict[str, Any]:
        return _capture(self._trainer.data_collator, self._held)

    def _restore(self, states: dict[str, Any] | None) -> None:
        if states is None:
            return
        random.setstate(states["python"])
        numpy.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"])
        self._held.load_state_dict(states.get("held", {}))
        if states["collator"] is not None:
            self._trainer.data_collator.generator = torch.Generator().set_state(states["collator"])


class _DrawsRandomNumbers(torch.utils.data.Dataset[bool]):
    """Loads one batch in a worker, and says whether that moved a generator."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> bool:
        collator = getattr(self._collate, "data_collator", self._collate)
        held = HeldGenerators(self._dataset, collator)
        before = _capture(collator, held)
        self._collate([self._dataset[index] for index in range(min(len(self._dataset), 8))])
        after = _capture(collator, held)
        return (
            after["collator"] is not None
            or bool(after["held"])
            or not torch.equal(before.pop("torch"), after.pop("torch"))
            or without_arrays(before) != without_arrays(after)
        )


def _capture(collator: Any, held: HeldGenerators) -> dict[str, Any]:
    """The generators that loading may use. This runs at every step, so it converts nothing."""
    own = getattr(collator, "generator", None)
    return {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "collator": own.get_state() if isinstance(own, torch.Generator) else None,
        "held": held.state_dict(),
    }


def _discard(batches: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(batches, count):
        pass
