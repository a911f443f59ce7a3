"""Notes whether the script takes its hparams and its length from us, so that we know if a change reaches it.

The notes are also files, because any rank may be the reader, and so may a script that starts another.
"""

import contextlib
import json
import pathlib
import sys
from types import FrameType
from typing import Any

from determined_lite._internal.backends.supervision import LaunchConfig
from determined_lite._internal.search import hparam_uses
from determined_lite._internal.util.cluster_info import TrialInfo

HPARAMS, LENGTH = "hparams", "length"

_ACCESSORS = ("hparams", "note_hparams_read", "__getattribute__")

_noted: set[str] = set()
_reading_lines: set[tuple[str, int]] = set()
_hparams: set[hparam_uses.Path] = set()


class WatchedTrialInfo(TrialInfo):
    """The hparams stay a plain dict, so that any library can save them."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in ("hparams", "__dict__"):
            note_hparams()
        elif name == "_config" and value:
            note(LENGTH)
        return value


def note(what: str) -> None:
    if what not in _noted:
        _noted.add(what)
        if marker := _marker(what):
            with contextlib.suppress(OSError):
                marker.touch()


def note_hparams() -> None:
    """Under a supervisor, this also notes which hparams the caller's code reads, for a search's checks."""
    note(HPARAMS)
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in _ACCESSORS and _is_ours(frame):
        frame = frame.f_back
    line = frame.f_code.co_filename, frame.f_lineno
    if line not in _reading_lines and (marker := _marker(HPARAMS)):
        _reading_lines.add(line)
        _hparams.update(paths := hparam_uses.read_by(frame))
        with contextlib.suppress(OSError), marker.open("ab", 0) as file:
            file.write(json.dumps(list(paths)).encode() + b"\n")


def so_far() -> list[str]:
    return [it for it in (HPARAMS, LENGTH) if it in _noted or ((marker := _marker(it)) and marker.exists())]


def hparams_so_far() -> list[hparam_uses.Path]:
    paths = set(_hparams)
    with contextlib.suppress(OSError):
        *lines, _unfinished = marker.read_bytes().split(b"\n") if (marker := _marker(HPARAMS)) else [b""]
        paths.update(tuple(path) for line in lines for path in json.loads(line))
    return sorted(paths)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("determined_lite.")


def _marker(what: str) -> pathlib.Path | None:
    config = LaunchConfig.received()
    return pathlib.Path(config.folder, f"{what}-read") if config else None
