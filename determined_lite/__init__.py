"""Determined's Core API with no master needed: stop a job anywhere, run it again, and it continues."""

import importlib
import importlib.util
import typing

from determined_lite import constants, errors as errors
from determined_lite.constants import LOG_FORMAT as LOG_FORMAT
from determined_lite.errors import InvalidHP as InvalidHP

__version__ = constants.VERSION

if typing.TYPE_CHECKING:
    from determined_lite._api import *  # noqa: F403
else:

    def __getattr__(name):
        """Subpackages and `_api` load on first use, because every helper process imports this module."""
        if name.isidentifier() and not name.startswith("_"):
            if importlib.util.find_spec(f"{__name__}.{name}"):
                return importlib.import_module(f"{__name__}.{name}")
            if hasattr(api := importlib.import_module(f"{__name__}._api"), name):
                return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *vars(importlib.import_module(f"{__name__}._api"))})
