"""The Core API: `with core.init() as ctx:`."""

from typing import TYPE_CHECKING

from determined_lite import _lazy

if TYPE_CHECKING:
    from determined_lite.core._checkpoint import CheckpointContext, DownloadMode
    from determined_lite.core._context import Context
    from determined_lite.core._distributed import DistributedContext, DummyDistributedContext
    from determined_lite.core._dummies import (
        DummyCheckpointContext,
        DummyExperimentalCoreContext,
        DummyPreemptContext,
        DummyProfilerContext,
        DummySearcherContext,
        DummySearcherOperation,
        DummyTrainContext,
        SearcherContextMissing,
    )
    from determined_lite.core._experimental import ExperimentalCoreContext
    from determined_lite.core._init import init
    from determined_lite.core._preempt import PreemptContext, PreemptMode
    from determined_lite.core._profiler import ProfilerContext
    from determined_lite.core._searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
    from determined_lite.core._state_handle import SaveHandle
    from determined_lite.core._train import EarlyExitReason, TrainContext
    from determined_lite.record._retention import Keep
    from determined_lite.tensorboard._mode import TensorboardMode
else:
    __getattr__, __dir__ = _lazy.exports(
        __name__,
        {
            "._checkpoint": ["CheckpointContext", "DownloadMode"],
            "._context": ["Context"],
            "._distributed": ["DistributedContext", "DummyDistributedContext"],
            "._dummies": [
                "DummyCheckpointContext",
                "DummyExperimentalCoreContext",
                "DummyPreemptContext",
                "DummyProfilerContext",
                "DummySearcherContext",
                "DummySearcherOperation",
                "DummyTrainContext",
                "SearcherContextMissing",
            ],
            "._experimental": ["ExperimentalCoreContext"],
            "._init": ["init"],
            "._preempt": ["PreemptContext", "PreemptMode"],
            "._profiler": ["ProfilerContext"],
            "._searcher": ["SearcherContext", "SearcherMode", "SearcherOperation", "Unit"],
            "._state_handle": ["SaveHandle"],
            "._train": ["EarlyExitReason", "TrainContext"],
            "..record._retention": ["Keep"],
            "..tensorboard._mode": ["TensorboardMode"],
        },
    )

__all__ = [
    "CheckpointContext",
    "Context",
    "DistributedContext",
    "DownloadMode",
    "DummyCheckpointContext",
    "DummyDistributedContext",
    "DummyExperimentalCoreContext",
    "DummyPreemptContext",
    "DummyProfilerContext",
    "DummySearcherContext",
    "DummySearcherOperation",
    "DummyTrainContext",
    "EarlyExitReason",
    "ExperimentalCoreContext",
    "Keep",
    "PreemptContext",
    "PreemptMode",
    "ProfilerContext",
    "SaveHandle",
    "SearcherContext",
    "SearcherContextMissing",
    "SearcherMode",
    "SearcherOperation",
    "TensorboardMode",
    "TrainContext",
    "Unit",
    "init",
]
