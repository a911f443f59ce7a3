"""Keeping the copy of a private file private."""

import os
import pathlib
import stat

_ANY = 0o777


def allowed_access(source: pathlib.Path | None, copy: pathlib.Path) -> int:
    """The widest mode for a copy of a file or folder. Whoever may not read `source` gets no access.

    The umask decides the rest, so that a team can go on cleaning up the storage that it shares.
    """
    try:
        status = None if source is None else source.stat()
        if status is None or status.st_mode & stat.S_IROTH:
            return _ANY
        is_same_group = status.st_gid in (os.getegid(), copy.parent.stat().st_gid)
    except OSError:  # The copy fails too, and says why.
        return stat.S_IRWXU
    return stat.S_IRWXU | (stat.S_IRWXG if status.st_mode & stat.S_IRGRP and is_same_group else 0)
