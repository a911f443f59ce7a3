"""An older path of these names."""

from determined_lite.experimental.client import Determined as Determined
