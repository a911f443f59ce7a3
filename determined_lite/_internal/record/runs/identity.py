"""What makes two starts of a script the same unnamed run."""

import builtins
import json
import os
import pathlib
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from determined_lite import constants
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.util import secrets

_CONFIG_SUFFIXES = (".cfg", ".conf", ".gin", ".ini", ".json", ".jsonnet", ".py", ".toml", ".yaml", ".yml")
# Anything larger is data, and reading it would slow every start.
_LARGEST_CONFIG = 16 << 20


class Identity(NamedTuple):
    user: str
    script: str
    arguments: list[str]  # with secrets masked
    array_task: str | None
    files: dict[str, str]  # digest by path; a config file's path is as typed
    folder: str | None = None  # the working folder, if an argument is a path relative to it
    call: int = 0  # how many runs with these hparams the process had begun before, as in a loop over folds

    @classmethod
    def of_command(cls, script: str, arguments: Sequence[str], modules: Iterable[str] = ()) -> "Identity":
        words = [part for argument in arguments for part in (argument, argument.rpartition("=")[2])]
        configs = [word.lstrip("@") for word in words if word.lower().endswith(_CONFIG_SUFFIXES)]
        is_relative = any(not os.path.isabs(word) and os.path.exists(word) for word in words)
        array_task = slurm.array_task()
        masked, folder = secrets.mask_arguments(arguments), os.getcwd() if is_relative else None
        return cls(_user(), script, masked, array_task, {}, folder).with_files([script, *modules, *configs])

    def with_files(self, paths: Iterable[str]) -> "Identity":
        added = {path: digest for path in paths if path not in self.files and (digest := _digest(path))}
        return self._replace(files={**self.files, **added})

    def with_later_imports(self) -> "Identity":
        return self.with_files(_project_modules())

    @classmethod
    def current(cls) -> "Identity | None":
        """This process's identity, or None where there is no script to run again."""
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        in_pytest = "_pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ
        if not script or not os.path.isfile(script) or in_pytest or hasattr(builtins, "__IPYTHON__"):
            return None
        return cls.of_command(os.path.abspath(script), sys.argv[1:], _project_modules())

    def same_command(self, other: "Identity") -> bool:
        # A path may be an output, which does not exist yet at the first start.
        same_folder = None in (self.folder, other.folder) or self.folder == other.folder
        return same_folder and self._replace(files={}, folder=None) == other._replace(files={}, folder=None)

    def changed_files(self) -> list[str]:
        """Which of a stored identity's files differ now.

        Only these are compared, because what else a process has imported by now can vary. One that
        is gone was either generated, or removed by a change to another.
        """
        return [path for path, digest in self.files.items() if _digest(path) not in (digest, None)]

    def name_prefixes(self, hparams: dict[str, Any]) -> tuple[str, str, str]:
        """Return the name prefixes for this script, for its arguments too, and for `hparams` too.

        With them, one listing finds the few logs that need to be opened.
        """
        path = pathlib.PurePath(self.script)
        stem = path.parent.name if path.stem == "__main__" else path.stem
        script = f"{re.sub(r'[^A-Za-z0-9_-]', '_', stem)[:40]}-{_tag(self.user, self.script)}"
        command = script + _tag(self.arguments, self.array_task)
        return script, command, f"{command}{_tag(hparams)}-"


def _tag(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())[:3]


def _user() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user id may have no name.
        return str(os.getuid())


def _digest(path: str) -> str | None:
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_CONFIG:
            return xxhash.xxh3_64_hexdigest(pathlib.Path(path).read_bytes())
    except OSError:
        pass
    return None


def _project_modules() -> list[str]:
    """The imported source files that belong neither to Python, nor to an installed package, nor to us."""
    foreign = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(constants.__file__) + os.sep)
    # Avoid getattr, because lazy modules import things when an attribute is read.
    namespaces = (_namespace(module) for module in list(sys.modules.values()))
    paths = (namespace.get("__file__") for namespace in namespaces)
    return [
        path
        for path in paths
        if isinstance(path, str) and path.endswith(".py") and os.path.isabs(path)
        if not path.startswith(foreign) and "/site-packages/" not in path and "/dist-packages/" not in path
    ]


def _namespace(module: object) -> dict[str, Any]:
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace
