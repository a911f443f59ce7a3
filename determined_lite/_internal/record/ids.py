"""The integers by which Determined's API knows trials, experiments and models.

Each follows from a name, so it needs no counter, and is the same in every attempt and every copy.
"""

from collections.abc import Mapping
from typing import Any

import xxhash


def id_of(name: str) -> int:
    """A positive number of 31 bits, like Determined's."""
    return xxhash.xxh3_64_intdigest(name.encode()) % (2**31 - 1) + 1


def trial_id_in_script(run: str, about: Mapping[str, Any]) -> int:
    """Scripts count their steps from 0 again if this differs from the id in their checkpoint.

    So a fork keeps its parent's, and a trial that the first release began keeps its number.
    """
    return int(about.get("trial_id") or about.get("trial") or id_of(run))


def experiment_of(run: str, about: Mapping[str, Any]) -> str:
    """The name of the run's search, or of its `core_v2` experiment. Any other run is its own experiment."""
    return str(about.get("experiment") or about.get("unmanaged", {}).get("experiment") or run)
