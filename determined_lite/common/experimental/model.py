"""An older path of these names."""

from determined_lite.experimental.client import (
    Model as Model,
    ModelSortBy as ModelSortBy,
    ModelVersion as ModelVersion,
)
