"""Saves what a Lightning checkpoint leaves out: each rank's generators and its position in the epoch.

Lightning's own resume restarts an unfinished epoch in a new order, and guesses from its counters which parts
of the last iteration are still to run. We save only between whole iterations, so none are.
"""

import contextlib
import copy
import logging
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch

from determined_lite import data
from determined_lite._internal.state import generators
from determined_lite.integrations._stock_loaders import PersistentWorkers, held_by, without_arrays
from determined_lite.integrations._wrapping import wrapped

logger = logging.getLogger(__name__)

_OURS = (data.ResumableLoader, data.ResumableStream)  # They count their position in samples.


class Position:
    def __init__(self, trainer: Any, *, replay: bool) -> None:
        self._trainer = trainer
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._replay = replay
        # The epoch's order is drawn at one of these moments, depending on whether a loader has workers.
        self._before_iter: dict[str, Any] | None = None
        self._before_first_batch: dict[str, Any] | None = None
        self._unfinished_epoch: dict[str, Any] | None = None
        self._before_loaders: dict[str, Any] | None = None
        self._before_read_ahead: list[Any] | None = None
        self._repeats_loaders = False
        self._workers = PersistentWorkers()

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with (
            contextlib.closing(self._workers),
            wrapped(self._fit_loop, "setup_data", self._make_loaders),
            wrapped(self._epoch_loop.val_loop, "reset", self._begin_validation),
            wrapped(self._fit_loop, "_load_combined_loader_states", self._note_new_loaders),
            wrapped(self._epoch_loop, "reset", self._reset_counters),
            wrapped(self._epoch_loop, "on_run_start", self._begin_epoch),
            wrapped(self._epoch_loop, "advance", self._take_batch),
        ):
            yield

    def state_dict(self, *, mid_epoch: bool) -> dict[str, Any]:
        stateful = self._loaders_are_stateful()
        loaders = self._fit_loop._combined_loader._state_dicts() if stateful else None
        # Lightning reads one batch ahead of a loader that has no length.
        read_ahead = list(getattr(self._fit_loop._data_fetcher, "batches", ()))
        # Another number of ranks cannot use those batches, so it reads their samples again.
        unseen = self._before_read_ahead if mid_epoch and read_ahead else loaders
        return {
            "world_size": self._trainer.world_size,
            "layout": self._layout(),
            "mid_epoch": mid_epoch,
            "loaders_made_in_epoch": self._fit_loop._last_train_dl_reload_epoch,
            "generators": self._capture(),
            "has_validation_loaders": bool(self._validation_loaders()),
            "before_loaders": self._before_loaders,
            "workers": self._workers.starts,
            "before_iter": self._before_iter,
            "before_first_batch": self._before_first_batch,
            "loaders": loaders,
            "read_ahead": read_ahead,
            "shared_position": unseen if self._ranks_share_position() else None,
        }

    def layouts(self, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings that the saved position depends on, as they were and as they are."""
        then, now = {}, {}
        if state["world_size"] != self._trainer.world_size and self._shared_position(state) is None:
            then["number of ranks"], now["number of ranks"] = state["world_size"], self._trainer.world_size
        if state["mid_epoch"]:
            then |= state.get("layout", {})
            now |= {name: value for name, value in self._layout().items() if name in then}
        is_needed = any(then[name] != now[name] for name in now) and not self._fit_loop.done
        return (then, now) if is_needed else ({}, {})

    def before_loading(self, checkpoint: dict[str, Any], state: dict[str, Any]) -> None:
        """Call it before Lightning makes its loaders."""
        if state["world_size"] == self._trainer.world_size:
            self._workers.starts = state.get("workers", {})
            self._before_loaders, self._repeats_loaders = state.get("before_loaders"), True
            if state["loaders"] is not None:
                # Lightning would give every rank the state of rank 0's loaders, which they may refuse.
                loop = checkpoint["loops"]["fit_loop"]["state_dict"]
                loop["combined_loader"] = copy.deepcopy(state["loaders"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it once Lightning has restored its loops, before the first epoch."""
        self._fit_loop._restarting = self._fit_loop._resuming_from_checkpoint = False
        self._epoch_loop.restarting = False
        self._epoch_loop.reset_restart_stage()
        self._fit_loop._last_train_dl_reload_epoch = state["loaders_made_in_epoch"]
        if state.get("has_validation_loaders") and not self._validation_loaders():
            # Lightning would make them only in an epoch that validates, after their generators are restored.
            self._trainer.validating = True
            self._epoch_loop.val_loop.setup_data()
            self._trainer.training = True
        if state["world_size"] != self._trainer.world_size:
            loaders = self._shared_position(state)
            state = {**state, "generators": None, "before_iter": None, "loaders": loaders, "read_ahead": []}
        if state["mid_epoch"]:
            self._unfinished_epoch = state
            return
        if state["loaders"] is not None:
            self._fit_loop._combined_loader._load_state_dicts(state["loaders"])
            for loader in self._loaders():
                iter(loader)  # Recreate the finished epoch's iterator, which the next epoch replaces.
        self._restore(state["generators"])

    def _layout(self) -> dict[str, Any]:
        layout, loaders = {}, self._loaders()
        for number, loader in enumerate(loaders, 1):
            if not isinstance(loader, _OURS):
                which = f" in loader {number}" if len(loaders) > 1 else ""
                batches = getattr(loader, "batch_sampler", None)
                layout[f"batch size{which}"] = _integer(getattr(batches, "batch_size", None))
                layout[f"dataset's length{which}"] = _length(getattr(loader, "dataset", loader))
        return layout

    def _shared_position(self, state: dict[str, Any]) -> list[Any] | None:
        """The loaders' states from which any number of ranks gets the unseen samples, if there are such."""
        return state.get("shared_position") if self._ranks_share_position() else None

    def _ranks_share_position(self) -> bool:
        size = self._trainer.world_size
        return all(isinstance(each, _OURS) and each._ranks.size == size for each in self._loaders())

    def _take_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        if self._ranks_share_position():
            self._before_read_ahead = self._fit_loop._combined_loader._state_dicts()
        original(fetcher)

    def _make_loaders(self, original: Callable[[], None]) -> None:
        """`train_dataloader()` may draw random numbers, as it does when it picks a subset."""
        if self._repeats_loaders and self._before_loaders is not None:
            generators.restore(self._before_loaders)
        before, loaders, self._repeats_loaders = generators.capture(), self._fit_loop._combined_loader, False
        original()
        if self._fit_loop._combined_loader is not loaders:
            self._before_loaders = before

    def _begin_validation(self, original: Callable[[], None]) -> None:
        for index, loader in enumerate(self._validation_loaders()):
            self._workers.prepare(f"validation {index}", loader, self._trainer.global_step)
        original()

    def _prepare_workers(self, *, from_start: bool = False) -> None:
        for index, loader in enumerate(self._loaders()):
            self._workers.prepare(f"training {index}", loader, self._trainer.current_epoch)
            if from_start:
                self._workers.begin_again(f"training {index}", loader)

    def _note_new_loaders(self, original: Callable[[], None]) -> None:
        """Lightning calls this between making its loaders and its first `iter()` of them."""
        if any(map(_is_stateful, self._loaders())) and not self._loaders_are_stateful():
            raise ValueError(
                "Some of the training loaders have state_dict() and some do not, so a resume could not keep "
                "them in step. Make all of them ResumableLoader, or all of them DataLoader."
            )
        original()
        self._prepare_workers()
        self._before_iter = self._capture()

    def _reset_counters(self, original: Callable[[], None]) -> None:
        if self._unfinished_epoch is None:
            original()

    def _begin_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        state, self._unfinished_epoch = self._unfinished_epoch, None
        self._prepare_workers(from_start=state is not None and not self._trainer.current_epoch)
        before, iterator = self._capture(), fetcher.combined_loader._iterator
        if state is None:
            original(fetcher)
            if fetcher.combined_loader._iterator is not iterator:
                self._before_iter = before
            self._before_first_batch = self._capture()
            return
        self._restore(state["before_iter"])
        self._before_iter = self._capture()
        if state["loaders"] is not None:
            fetcher.combined_loader._load_state_dicts(state["loaders"])
            fetcher.iterator = iter(fetcher.combined_loader)
            fetcher.reset()
            fetcher.batches = state["read_ahead"]
        elif not self._loaders_are_stateful():
            iter(fetcher)
            self._restore(state["before_iter"] and state["before_first_batch"])
            self._before_first_batch = self._capture()
            self._skip(fetcher, self._epoch_loop.batch_progress.current.ready if self._replay else 0)
            if state["read_ahead"] and self._replay:
                fetcher.batches = state["read_ahead"]
        # With `restarting` set, the original only adds the finished batches to the fetcher's count.
        self._epoch_loop._restarting = True
        original(fetcher)
        self._epoch_loop._restarting = False
        self._restore(state["generators"])

    def _skip(self, fetcher: Any, count: int) -> None:
        if count and self._trainer.is_global_zero:
            logger.info("Reading past the %d batches of this epoch that were trained on.", count)
        fetched = fetcher.fetched
        for _ in range(count):
            next(fetcher if hasattr(fetcher, "batches") else fetcher.iterator, None)
        fetcher.fetched = fetched

    def _loaders(self) -> list[Any]:
        return list(self._fit_loop._combined_loader.flattened)

    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._epoch_loop.val_loop._combined_loader, "flattened", ()))

    def _all_loaders(self) -> list[Any]:
        return self._loaders() + self._validation_loaders()

    def _loaders_are_stateful(self) -> bool:
        return all(map(_is_stateful, self._loaders()))

    def _own_generators(self) -> list[torch.Generator]:
        owners = [
            owner for loader in self._all_loaders() for owner in (loader, getattr(loader, "sampler", None))
        ]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _capture(self) -> dict[str, Any]:
        return {
            "global": generators.capture(),
            "own": [each.get_state() for each in self._own_generators()],
            "held": [without_arrays(held_by(loader).state_dict()) for loader in self._all_loaders()],
        }

    def _restore(self, states: dict[str, Any] | None) -> None:
        if states is not None:
            generators.restore(states["global"])
            for generator, state in zip(self._own_generators(), states["own"], strict=False):
                generator.set_state(state)
            for loader, held in zip(self._all_loaders(), states.get("held", ()), strict=False):
                held_by(loader).load_state_dict(held)


def _integer(value: Any) -> int | None:
    return int(value) if isinstance(value, numbers.Integral) else None


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
