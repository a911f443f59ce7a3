"""An older path of these names."""

from determined_lite.experimental.client import (
    Trial as Trial,
    TrialSortBy as TrialSortBy,
    TrialState as TrialState,
)
