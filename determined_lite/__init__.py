"""Determined's Core API with no master needed: stop a job anywhere, run it again, and it continues."""

import typing

from determined_lite import constants, errors as errors
from determined_lite._internal.util import lazy as _lazy
from determined_lite.constants import LOG_FORMAT as LOG_FORMAT
from determined_lite.errors import InvalidHP as InvalidHP

__version__ = constants.VERSION

if typing.TYPE_CHECKING:
    from determined_lite._api import *  # noqa: F403
else:
    # Every helper process imports this module, so it must be quick.
    __getattr__, __dir__ = _lazy.exports(__name__)
