"""The client's states and orders, with Determined's names and values."""

import enum
from typing import Any


class _State(enum.Enum):
    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return f"STATE_{name}"


class _SortBy(enum.Enum):
    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return f"SORT_BY_{name}"


class OrderBy(enum.Enum):
    """`ASC` or `DESC`, also spelt `ASCENDING` and `DESCENDING`."""

    ASCENDING = ASC = "ORDER_BY_ASC"
    DESCENDING = DESC = "ORDER_BY_DESC"


class DownloadMode(enum.Enum):
    """All three read the storage directly."""

    DIRECT = "direct"
    MASTER = "master"
    AUTO = "auto"


class TrialState(_State):
    """A stored run is `RUNNING`, `COMPLETED`, `PAUSED`, `CANCELED` or `ERROR`."""

    ACTIVE = enum.auto()
    PAUSED = enum.auto()
    STOPPING_CANCELED = enum.auto()
    STOPPING_KILLED = enum.auto()
    STOPPING_COMPLETED = enum.auto()
    STOPPING_ERROR = enum.auto()
    CANCELED = enum.auto()
    COMPLETED = enum.auto()
    ERROR = enum.auto()
    QUEUED = enum.auto()
    PULLING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()


class ExperimentState(_State):
    """A stored experiment has the same five states as a trial."""

    ACTIVE = enum.auto()
    PAUSED = enum.auto()
    STOPPING_CANCELED = enum.auto()
    STOPPING_KILLED = enum.auto()
    STOPPING_COMPLETED = enum.auto()
    STOPPING_ERROR = enum.auto()
    CANCELED = enum.auto()
    COMPLETED = enum.auto()
    ERROR = enum.auto()
    QUEUED = enum.auto()
    PULLING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    DELETED = enum.auto()
    DELETING = enum.auto()
    DELETE_FAILED = enum.auto()


class CheckpointState(_State):
    """A stored checkpoint is `COMPLETED`, `PARTIALLY_DELETED`, `DELETED`, or `ERROR` if it is damaged."""

    ACTIVE = enum.auto()
    COMPLETED = enum.auto()
    ERROR = enum.auto()
    DELETED = enum.auto()
    PARTIALLY_DELETED = enum.auto()


class CheckpointSortBy(_SortBy):
    """What `list_checkpoints()` can sort by, besides a metric's name."""

    UUID = enum.auto()
    TRIAL_ID = enum.auto()
    BATCH_NUMBER = enum.auto()
    END_TIME = enum.auto()
    STATE = enum.auto()
    SEARCHER_METRIC = enum.auto()


class TrialSortBy(_SortBy):
    """What `list_trials()` can sort by. `ID` is the order in which the trials were created."""

    ID = enum.auto()
    START_TIME = enum.auto()
    END_TIME = enum.auto()
    STATE = enum.auto()
    BEST_VALIDATION_METRIC = enum.auto()
    LATEST_VALIDATION_METRIC = enum.auto()
    BATCHES_PROCESSED = enum.auto()
    DURATION = enum.auto()
    RESTARTS = enum.auto()
    CHECKPOINT_SIZE = enum.auto()
    LOG_RETENTION_DAYS = enum.auto()


class ExperimentSortBy(_SortBy):
    """What `list_experiments()` can sort by. `ID` is the order in which the experiments began."""

    ID = enum.auto()
    DESCRIPTION = enum.auto()
    START_TIME = enum.auto()
    END_TIME = enum.auto()
    STATE = enum.auto()
    NUM_TRIALS = enum.auto()
    PROGRESS = enum.auto()
    USER = enum.auto()
    NAME = enum.auto()
    FORKED_FROM = enum.auto()
    RESOURCE_POOL = enum.auto()
    PROJECT_ID = enum.auto()
    CHECKPOINT_SIZE = enum.auto()
    CHECKPOINT_COUNT = enum.auto()
    SEARCHER_METRIC_VAL = enum.auto()


class ModelSortBy(_SortBy):
    """What `list_models()` can sort by."""

    NAME = enum.auto()
    DESCRIPTION = enum.auto()
    CREATION_TIME = enum.auto()
    LAST_UPDATED_TIME = enum.auto()
    NUM_VERSIONS = enum.auto()
    WORKSPACE = enum.auto()
