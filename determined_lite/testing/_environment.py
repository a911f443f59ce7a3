"""Setting this process's variables for the length of a test."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from determined_lite._internal.schedulers import torchrun
from determined_lite._internal.schedulers.job import VARIABLE_PREFIXES

# These variables would tell core.init() about the developer's own cluster, scheduler or launcher.
_AMBIENT_PREFIXES = ("DET_", *torchrun.VARIABLE_PREFIXES, *VARIABLE_PREFIXES)


@contextlib.contextmanager
def replaced(variables: Mapping[str, str], *, ambient: bool) -> Iterator[None]:
    """Set `variables`. With `ambient`, first hide those that describe where the tests themselves run."""
    hidden = [
        name
        for name in os.environ
        if ambient and (name.startswith(_AMBIENT_PREFIXES) or name in torchrun.RANK_NAMES)
    ]
    before = {name: os.environ.pop(name, None) for name in {*hidden, *variables}}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
