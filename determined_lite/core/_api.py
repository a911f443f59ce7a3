"""The names of `core`, which are imported on first use."""

from determined_lite._internal.checkpoint.async_save import SaveHandle as SaveHandle
from determined_lite._internal.checkpoint.retention import Keep as Keep
from determined_lite._internal.health.guard import Guard as Guard
from determined_lite._internal.tensorboard.session import TensorboardMode as TensorboardMode
from determined_lite.core._checkpoint import (
    CheckpointContext as CheckpointContext,
    DownloadMode as DownloadMode,
)
from determined_lite.core._context import Context as Context
from determined_lite.core._distributed import (
    DistributedContext as DistributedContext,
    DummyDistributedContext as DummyDistributedContext,
)
from determined_lite.core._dummies import (
    DummyCheckpointContext as DummyCheckpointContext,
    DummyExperimentalCoreContext as DummyExperimentalCoreContext,
    DummyPreemptContext as DummyPreemptContext,
    DummyProfilerContext as DummyProfilerContext,
    DummySearcherContext as DummySearcherContext,
    DummySearcherOperation as DummySearcherOperation,
    DummyTrainContext as DummyTrainContext,
    SearcherContextMissing as SearcherContextMissing,
)
from determined_lite.core._experimental import ExperimentalCoreContext as ExperimentalCoreContext
from determined_lite.core._init import init as init
from determined_lite.core._preempt import PreemptContext as PreemptContext, PreemptMode as PreemptMode
from determined_lite.core._profiler import ProfilerContext as ProfilerContext
from determined_lite.core._searcher import (
    SearcherContext as SearcherContext,
    SearcherMode as SearcherMode,
    SearcherOperation as SearcherOperation,
    Unit as Unit,
)
from determined_lite.core._train import EarlyExitReason as EarlyExitReason, TrainContext as TrainContext
