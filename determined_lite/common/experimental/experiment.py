"""An older path of these names."""

from determined_lite.experimental.client import (
    Experiment as Experiment,
    ExperimentSortBy as ExperimentSortBy,
    ExperimentState as ExperimentState,
)
