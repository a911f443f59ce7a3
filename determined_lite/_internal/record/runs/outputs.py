"""Notices when the script writes a file that an argument names, as in `--out results.json`.

Such a file is an output and not a config, so it is no part of the run's identity. Its content cannot tell the
script's write from the user's edit, so an audit hook watches the process's own writes. The hook is installed
only if an argument looks like such a file.
"""

import os
import sys
from collections.abc import Callable, Sequence

from determined_lite._internal.util import hydra_job

_DATA_SUFFIXES = (".cfg", ".conf", ".gin", ".ini", ".json", ".jsonnet", ".toml", ".yaml", ".yml")
_WRITING = os.O_WRONLY | os.O_RDWR

_watched: dict[str, str] = {}  # each path as it was typed, by its real path
_file_names: set[str] = set()  # lets the hook pass over other files quickly
_listeners: list[tuple[int, Callable[[], None]]] = []  # each with the id of the process that added it

written: set[str] = set()  # as typed


def is_data_file(path: str) -> bool:
    """Whether this may be a config file or an output."""
    return path.lower().endswith(_DATA_SUFFIXES)


def possible_paths(arguments: Sequence[str]) -> list[str]:
    """Each argument, and its value if it has the form `--name=value`."""
    return [part for argument in arguments for part in (argument, argument.rpartition("=")[2])]


def watch_arguments() -> None:
    for path in (word.lstrip("@") for word in possible_paths(sys.argv[1:]) if is_data_file(word)):
        if not _watched:
            sys.addaudithook(_audit)
        real = os.path.realpath(os.path.join(hydra_job.original_folder(), path))
        _watched[real] = path
        _file_names.update((os.path.basename(path), os.path.basename(real)))


def on_write(listener: Callable[[], None]) -> None:
    """Call `listener` just before this process first writes each watched file. It must not raise."""
    if _watched:
        _listeners.append((os.getpid(), listener))


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open":
        if isinstance(flags := arguments[2], int) and flags & _WRITING:
            _note(arguments[0])
    elif event == "os.rename":
        _note(arguments[1])


def _note(target: object) -> None:
    if not isinstance(target, str | bytes | os.PathLike):
        return
    if os.path.basename(path := os.fsdecode(target)) not in _file_names:
        return
    if (typed := _watched.get(os.path.realpath(path))) and typed not in written:
        written.add(typed)
        for pid, listener in list(_listeners):
            if pid == os.getpid():
                listener()
