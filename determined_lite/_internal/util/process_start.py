"""When a process began, which tells it from a later one with the same id."""

import pathlib


def process_start(pid: int) -> str | None:
    """Return the process's start time from /proc, or None if that cannot be read."""
    try:
        state, *fields = pathlib.Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return "ended" if state in (b"Z", b"X") else fields[18].decode()
