"""The Core API: `with core.init() as ctx:`."""

import typing

from determined_lite._internal.record.runs import outputs as _outputs
from determined_lite._internal.util import lazy as _lazy

_outputs.watch_arguments()  # The script may write an output before it calls init().

if typing.TYPE_CHECKING:
    from determined_lite.core._api import *  # noqa: F403
else:
    # Spawned data workers import the script, and should not pay for what only init() needs.
    __getattr__, __dir__ = _lazy.exports(__name__)
