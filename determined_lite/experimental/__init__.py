"""Determined's client, model registry and `core_v2`, on a storage in place of a master."""

from determined_lite.experimental import (
    checkpoint as checkpoint,
    client as client,
    metrics as metrics,
    model as model,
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
    TrialOrderBy as TrialOrderBy,
    TrialSortBy as TrialSortBy,
)

ExperimentReference, TrialReference = Experiment, Trial
