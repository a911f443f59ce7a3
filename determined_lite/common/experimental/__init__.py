"""The client's names under the paths that older Determined projects import."""

from determined_lite.experimental import (
    ExperimentReference as ExperimentReference,
    TrialReference as TrialReference,
)
from determined_lite.experimental.client import (
    Checkpoint as Checkpoint,
    Determined as Determined,
    Experiment as Experiment,
    Model as Model,
    ModelOrderBy as ModelOrderBy,
    ModelSortBy as ModelSortBy,
    ModelVersion as ModelVersion,
    OrderBy as OrderBy,
    Trial as Trial,
    TrialMetrics as TrialMetrics,
    TrialOrderBy as TrialOrderBy,
    TrialSortBy as TrialSortBy,
)
