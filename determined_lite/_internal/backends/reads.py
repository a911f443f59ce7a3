"""Notes whether the script takes its hparams and its length from us, so that we know if a change reaches it.

The notes are also files, because any rank may be the reader, and so may a script that starts another.
"""

import contextlib
import pathlib
from typing import Any

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.util.cluster_info import TrialInfo

HPARAMS, LENGTH = "hparams", "length"

_noted: set[str] = set()


class WatchedTrialInfo(TrialInfo):
    """The hparams stay a plain dict, so that any library can save them."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in ("hparams", "__dict__"):
            note(HPARAMS)
        elif name == "_config" and value:
            note(LENGTH)
        return value


def note(what: str) -> None:
    if what not in _noted:
        _noted.add(what)
        if marker := _marker(what):
            with contextlib.suppress(OSError):
                marker.touch()


def so_far() -> list[str]:
    return [it for it in (HPARAMS, LENGTH) if it in _noted or ((marker := _marker(it)) and marker.exists())]


def _marker(what: str) -> pathlib.Path | None:
    config = LaunchConfig.received()
    return pathlib.Path(config.folder, f"{what}-read") if config else None
