"""`pytorch.init()`: the run, the process group and the seeds."""

import atexit
import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from determined_lite import core
from determined_lite.pytorch._context import PyTorchTrialContext

_SEED_AT_IMPORT = torch.initial_seed()


@contextlib.contextmanager
def init(
    *,
    hparams: Any = None,
    exp_conf: dict[str, Any] | None = None,
    distributed: core.DistributedContext | None = None,
    aggregation_frequency: int = 1,
    enable_tensorboard_logging: bool = True,
    **options: Any,
) -> Iterator[PyTorchTrialContext]:
    """Begin an attempt of a run, and yield the context to build a trial with. Every rank calls this.

    With several ranks it starts torch's process group, unless the script has. It seeds Python, NumPy and
    torch with the trial's seed. Outside an experiment it leaves them alone if the script has seeded torch.

    Args:
        hparams: As for `core.init()`.
        exp_conf: What `get_experiment_config()` returns outside an experiment.
        distributed: As for `core.init()`.
        aggregation_frequency: How many batches' gradients go into one optimizer step.
        enable_tensorboard_logging: Whether reported metrics are written for TensorBoard.
        **options: Other arguments of `core.init()`, such as `checkpoint_storage`, `run`, `keep` and
            `warm_start`.

    Example:
        ```python
        with pytorch.init(hparams={"lr": 0.1}, checkpoint_storage="runs") as context:
            pytorch.Trainer(MyTrial(context), context).fit(max_length=pytorch.Epoch(3))
        ```
    """
    if not isinstance(aggregation_frequency, int) or aggregation_frequency < 1:
        raise ValueError(f"aggregation_frequency must be 1 or more, not {aggregation_frequency!r}")
    if "max_length" in options:
        raise TypeError("max_length is an argument of Trainer.fit(), not of pytorch.init().")
    if getattr(options.get("guard"), "retries", 0):
        raise ValueError(
            "A trial's loader cannot skip the batches that made a run diverge. Use core.Guard(retries=0), "
            "which stops the run and goes back to a healthy checkpoint."
        )
    with core.init(distributed=distributed, hparams=hparams, **options) as run:
        config = run.info.trial._config
        merged = run.hparams if run.hparams or hparams is not None else None
        context = PyTorchTrialContext(run, merged, config or exp_conf, aggregation_frequency)
        context.set_enable_tensorboard_logging(enable_tensorboard_logging)
        if context.device.type == "cuda":
            torch.cuda.set_device(context.device)
        if run.distributed.size > 1 and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("nccl" if context.device.type == "cuda" else "gloo")
            atexit.register(_end_process_group)  # The script may use its models after the block.
        if config or not _is_seeded():
            _seed(context.get_trial_seed())
        try:
            yield context
        finally:
            if context._writer is not None:
                context._writer.close()


def _is_seeded() -> bool:
    """torch starts with a random seed of 64 bits, and people choose shorter ones."""
    return torch.initial_seed() != _SEED_AT_IMPORT or _SEED_AT_IMPORT < 2**32


def _seed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _end_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
