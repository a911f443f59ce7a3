"""Saves what Lightning's stock callbacks leave out of their own state, or restore wrongly."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import prune

from determined_lite.integrations._wrapping import wrapped


class Mend:
    """What one class of callback needs. The steps of a resume come in the order of these methods."""

    def __init__(self, trainer: Any, callback: Any) -> None:
        self.trainer, self.callback, self.model = trainer, callback, trainer.lightning_module

    def state_dict(self) -> dict[str, Any]:
        return {}

    def before_loading(self, checkpoint: dict[str, Any], state: Any, stack: contextlib.ExitStack) -> None:
        """`checkpoint` may be edited. `state` is None if an earlier release saved it."""

    def before_training(self, state: Any, *, mid_epoch: bool) -> None:
        """Lightning has restored everything by now."""

    def own_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return checkpoint.get("callbacks", {}).get(self.callback.state_key) or {}


class _Accumulation(Mend):
    def before_training(self, state: Any, *, mid_epoch: bool) -> None:
        if mid_epoch:  # Lightning calls no on_train_epoch_start now.
            self.callback.on_train_epoch_start(self.trainer, self.model)


class _EarlyStopping(Mend):
    def before_loading(self, checkpoint: dict[str, Any], state: Any, stack: contextlib.ExitStack) -> None:
        if own := self.own_state(checkpoint):
            if self.callback.patience > own["patience"]:
                own["stopping_reason"] = 0
            own["patience"] = self.callback.patience


class _ModelCheckpoint(Mend):
    def state_dict(self) -> dict[str, Any]:
        names = ("_last_global_step_saved", "_defer_save_until_validation", "current_score")
        return {name: getattr(self.callback, name) for name in names if hasattr(self.callback, name)}

    def before_loading(self, checkpoint: dict[str, Any], state: Any, stack: contextlib.ExitStack) -> None:
        # It forgets its best files if its folder has changed, and a logger changes that at every start.
        if own := self.own_state(checkpoint):
            own["dirpath"] = self.callback.dirpath
        vars(self.callback).update(state or {})


class _Finder(Mend):
    """A finder's result is kept, because a second search would start from trained weights."""

    def state_dict(self) -> dict[str, Any]:
        name = getattr(self.callback, "_batch_arg_name", None) or self.callback._attr_name
        if not getattr(self.callback, "_update_attr", True):
            return {}
        names = [name] if name else ["lr", "learning_rate"]
        return {
            place: {name: getattr(owner, name) for name in names if hasattr(owner, name)}
            for place, owner in self._owners().items()
        }

    def before_loading(self, checkpoint: dict[str, Any], state: Any, stack: contextlib.ExitStack) -> None:
        def set_result(original: Callable[..., None], *_: Any) -> None:
            for place, owner in self._owners().items():
                for name, value in state.get(place, {}).items():
                    setattr(owner, name, value)

        if state is not None:
            stack.enter_context(wrapped(self.callback, "on_fit_start", set_result))

    def _owners(self) -> dict[str, Any]:
        owners = {"model": self.model, "data": self.trainer.datamodule}
        return owners | {f"{place}.hparams": getattr(each, "hparams", None) for place, each in owners.items()}


class _Finetuning(Mend):
    def state_dict(self) -> dict[str, Any]:
        return {
            name: module.track_running_stats
            for name, module in self.model.named_modules()
            if hasattr(module, "track_running_stats")
        }

    def before_training(self, state: Any, *, mid_epoch: bool) -> None:
        for name, module in self.model.named_modules():
            if name in (state or {}):
                module.track_running_stats = state[name]


class _SpikeDetection(Mend):
    def before_loading(self, checkpoint: dict[str, Any], state: Any, stack: contextlib.ExitStack) -> None:
        self.callback.running = self.callback.running_mean  # Its load_state_dict() uses this wrong name.
        stack.callback(delattr, self.callback, "running")


class _WeightAveraging(Mend):
    def before_training(self, state: Any, *, mid_epoch: bool) -> None:
        swa, trainer = self.callback, self.trainer
        swa._accumulate_grad_batches = trainer.accumulate_grad_batches  # on_train_end() needs it.
        if swa._scheduler_state is None or trainer.current_epoch > swa.swa_end:
            return
        # It makes its scheduler only when an epoch starts, and that resets the learning rates.
        groups = trainer.optimizers[0].param_groups
        settings, updated = [dict(group) for group in groups], swa._latest_update_epoch
        swa._latest_update_epoch = trainer.current_epoch
        swa.on_train_epoch_start(trainer, self.model)
        swa._latest_update_epoch = updated
        for group, saved in zip(groups, settings, strict=True):
            group.update(saved)


class _Pruning(Mend):
    def state_dict(self) -> dict[str, Any]:
        masks = [
            (name, hook._tensor_name, *(getattr(module, hook._tensor_name + end).data for end in _PARTS))
            for name, module in self.model.named_modules()
            for hook in module._forward_pre_hooks.values()
            if isinstance(hook, prune.BasePruningMethod)
        ]
        tickets = [(first.data, first.data_ptr() == live.data_ptr()) for first, live in self._tickets()]
        return {"masks": masks, "tickets": tickets}

    def before_loading(self, checkpoint: dict[str, Any], state: Any, stack: contextlib.ExitStack) -> None:
        weights = checkpoint["state_dict"] = copy.copy(checkpoint["state_dict"])
        for module, name, values, _ in (state or {}).get("masks", ()):
            key = f"{module}.{name}".lstrip(".")
            weights[key] = values
            for end in _PARTS:
                weights.pop(key + end, None)

    def before_training(self, state: Any, *, mid_epoch: bool) -> None:
        if state is None:
            return
        for module, name, _, mask in state["masks"]:
            owner = self.model.get_submodule(module)
            mask = mask.to(getattr(owner, name).device)
            prune.custom_from_mask(owner, name, mask)  # type: ignore[no-untyped-call]
        for (first, live), (values, is_shared) in zip(self._tickets(), state["tickets"], strict=False):
            first.data = live.data if is_shared else values.to(first.device)

    def _tickets(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each initial weight that the lottery ticket hypothesis goes back to, and its live parameter."""
        pairs = []
        for layer in (self.callback._original_layers or {}).values():
            for index, name in layer["names"]:
                module = self.callback._parameters_to_prune[index][0]
                pairs.append(
                    (getattr(layer["data"], name), getattr(module, f"{name}_orig", getattr(module, name)))
                )
        return pairs


_PARTS = ("_orig", "_mask")

# By name, because the classes may come from lightning or from pytorch_lightning.
_MENDS: dict[str, type[Mend]] = {
    "BaseFinetuning": _Finetuning,
    "BatchSizeFinder": _Finder,
    "EarlyStopping": _EarlyStopping,
    "GradientAccumulationScheduler": _Accumulation,
    "LearningRateFinder": _Finder,
    "ModelCheckpoint": _ModelCheckpoint,
    "ModelPruning": _Pruning,
    "SpikeDetection": _SpikeDetection,
    "StochasticWeightAveraging": _WeightAveraging,
}


def mends(trainer: Any) -> dict[str, Mend]:
    """The mends that this trainer's callbacks need, by their state keys."""
    return {
        callback.state_key: mend(trainer, callback)
        for callback in trainer.callbacks
        for name, mend in _MENDS.items()
        if is_stock(callback, name)
    }


def is_stock(callback: object, name: str) -> bool:
    """Whether the callback is of Lightning's class of that name, or of a subclass."""
    return any(
        base.__name__ == name and base.__module__.startswith(("lightning.", "pytorch_lightning."))
        for base in type(callback).__mro__
    )
