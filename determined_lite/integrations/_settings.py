"""Reads the settings that shape a trainer's result, so that runs can be compared without any hparams."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from determined_lite import core
from determined_lite._internal.record.runs import trainer as stored
from determined_lite._internal.state.training import wrappers
from determined_lite._internal.util.values import plain

logger = logging.getLogger(__name__)

_LONGEST_VALUE = 500
_OPTIMIZER = ("weight_decay", "momentum", "betas", "eps")
_ADAPTER = ("peft_type", "r", "lora_alpha", "lora_dropout")  # recorded even at their defaults
_LIGHTNING = (
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "precision",
)
_TRANSFORMERS = (
    "num_train_epochs",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_grad_norm",
    "warmup_steps",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "gradient_checkpointing",
    "bf16",
    "fp16",
    "seed",
    "data_seed",
)

Settings = Iterator[tuple[str, Any]]


def record(context: core.Context, settings: Settings) -> None:
    """A setting that cannot be read or stored is no reason to stop training."""
    if context.distributed.rank or context._backend.info.master_url:
        return
    found = {}
    try:
        for name, value in settings:
            with contextlib.suppress(TypeError, ValueError):
                value = plain(sorted(value) if isinstance(value, set) else value, name)
                if value is not None and len(json.dumps(value)) <= _LONGEST_VALUE:
                    found[name] = value
        stored.record(context._backend.open_log(), context.info.attempt, found)
    except Exception as error:
        logger.warning("The trainer's settings could not be recorded: %r", error)


def of_optimizers(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> dict[str, Any]:
    """Call it before anything is loaded into them. A value that differs among groups becomes a list."""
    found: dict[str, Any] = {}
    for number, optimizer in enumerate(map(wrappers.inner_optimizer, optimizers), 1):
        prefix = f"optimizer_{number}." if number > 1 else ""
        found[prefix + "name" if prefix else "optimizer"] = type(optimizer).__name__
        groups = getattr(optimizer, "param_groups", ())
        # A scheduler has already replaced "lr" with the rate of its first step.
        rates = [it.get("max_lr", it.get("initial_lr", it.get("lr"))) for it in groups]
        columns = {"learning_rate": rates, **{key: [it.get(key) for it in groups] for key in _OPTIMIZER}}
        for name, values in columns.items():
            with contextlib.suppress(TypeError, ValueError):
                each = plain(values, name)
                if name == "weight_decay":  # Biases usually have a group without any.
                    each = [*filter(None, each)] or each
                found[prefix + name] = each[0] if each and each.count(each[0]) == len(each) else each
    names = [type(wrappers.inner_scheduler(it)).__name__ for it in schedulers if it is not None]
    return {**found, "scheduler": ", ".join(names) or None}


def of_transformers(trainer: Any, built: Mapping[str, Any]) -> Settings:
    args = trainer.args
    yield from built.items()
    if getattr(trainer, "_created_lr_scheduler", False):
        yield "scheduler", args.lr_scheduler_type
        yield "lr_scheduler_kwargs", args.lr_scheduler_kwargs or None
    yield "batch_size", trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
    yield from ((name, getattr(args, name, None)) for name in _TRANSFORMERS)
    # A subclass of the arguments, such as one of TRL's, adds the settings of its method.
    stock = next(it for it in type(args).__mro__ if it.__module__ == "transformers.training_args")
    added = {it.name for it in dataclasses.fields(args)} - {it.name for it in dataclasses.fields(stock)}
    yield from ((name, getattr(args, name)) for name in sorted(added))
    yield "model", getattr(getattr(trainer.model, "config", None), "name_or_path", None) or None
    yield from _of_adapters(trainer.model)


def of_lightning(trainer: Any, built: Mapping[str, Any]) -> Settings:
    yield from built.items()
    loader = trainer.train_dataloader
    # A batch sampler knows the size if its loader does not, and so does the order of a ResumableLoader.
    owners = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "_order", None))
    size = next(filter(None, (getattr(it, "batch_size", None) for it in owners)), None)
    if isinstance(size, int):
        yield "batch_size", size * trainer.accumulate_grad_batches * trainer.world_size
    yield from ((name, getattr(trainer, name, None)) for name in _LIGHTNING)
    for prefix, owner in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
        saved = getattr(owner, "hparams", None) or {}  # by save_hyperparameters()
        for name, value in (saved if isinstance(saved, Mapping) else vars(saved)).items():
            if not str(name).startswith("_"):
                yield f"{prefix}.{name}", value
    yield from _of_adapters(trainer.lightning_module)


def _of_adapters(model: Any) -> Settings:
    """The settings of PEFT's adapters, apart from those that are at their defaults."""
    each = (getattr(module, "peft_config", None) for module in model.modules())
    configs: dict[str, Any] = next((it for it in each if isinstance(it, dict)), {})
    for adapter, config in configs.items():
        prefix = "peft" if len(configs) == 1 else f"peft.{adapter}"
        for field in dataclasses.fields(config):
            value = getattr(config, field.name)
            is_set = value != field.default and value != {} and field.name != "peft_version"
            if field.name in _ADAPTER or is_set:
                yield f"{prefix}.{field.name}", value
