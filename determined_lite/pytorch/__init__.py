"""Determined's `PyTorchTrial`, and the `Trainer` that runs it. This package needs the `torch` extra."""

from determined_lite._internal.util.extras import missing_extra as _missing_extra

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _missing_extra("determined_lite.pytorch", "torch") from _error

from determined_lite.pytorch import samplers as samplers
from determined_lite.pytorch._callback import PyTorchCallback as PyTorchCallback
from determined_lite.pytorch._context import (
    PyTorchExperimentalContext as PyTorchExperimentalContext,
    PyTorchTrialContext as PyTorchTrialContext,
)
from determined_lite.pytorch._data import (
    DataLoader as DataLoader,
    TorchData as TorchData,
    adapt_batch_sampler as adapt_batch_sampler,
    data_length as data_length,
    to_device as to_device,
)
from determined_lite.pytorch._init import init as init
from determined_lite.pytorch._load import (
    CheckpointLoadContext as CheckpointLoadContext,
    load_trial_from_checkpoint_path as load_trial_from_checkpoint_path,
)
from determined_lite.pytorch._lr_scheduler import LRScheduler as LRScheduler
from determined_lite.pytorch._reducers import MetricReducer as MetricReducer, Reducer as Reducer
from determined_lite.pytorch._trainer import Trainer as Trainer
from determined_lite.pytorch._trial import PyTorchTrial as PyTorchTrial
from determined_lite.pytorch._units import Batch as Batch, Epoch as Epoch, TrainUnit as TrainUnit
