"""What makes two starts of a script the same unnamed run."""

import builtins
import functools
import json
import os
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from determined_lite import constants
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.runs import outputs
from determined_lite._internal.schedulers import slurm
from determined_lite._internal.util import hydra_job, secrets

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
        here = hydra_job.original_folder()
        words = outputs.possible_paths(arguments)
        relative = (word for word in words if word and not os.path.isabs(word))
        folder = here if any(os.path.exists(os.path.join(here, word)) for word in relative) else None
        identity = cls(_user(), script, secrets.mask_arguments(arguments), slurm.array_task(), {}, folder)
        return identity.with_files([script, *modules, *config_arguments(arguments)])

    def with_files(self, paths: Iterable[str]) -> "Identity":
        added = {path: digest for path in paths if path not in self.files and (digest := _digest(path))}
        return self._replace(files={**self.files, **added})

    def forked(self, checkpoint: str | None) -> "Identity":
        """A fork often has its parent's command, and must be another run all the same."""
        return self._replace(arguments=[*self.arguments, f"--fork={checkpoint}"]) if checkpoint else self

    @property
    def is_fork(self) -> bool:
        return any(word.startswith("--fork=") for word in self.arguments[-1:])

    def with_current_digests(self) -> "Identity":
        return self._replace(files={path: _digest(path) or digest for path, digest in self.files.items()})

    def without_outputs(self) -> "Identity":
        """Leave out the files that this process has written."""
        return self._replace(files={path: d for path, d in self.files.items() if path not in outputs.written})

    def continuing(self, stored: "Identity | None") -> "Identity":
        """The identity to record for a later attempt of the run that `stored` describes."""
        if stored is None or not stored.same_command(self):
            return self
        # A data file that the run has not recorded is one of its outputs.
        kept = {
            path: digest
            for path, digest in self.files.items()
            if path in stored.files or not outputs.is_data_file(path)
        }
        return self._replace(files=kept).with_files(stored.files)

    def with_later_imports(self) -> "Identity":
        return self.with_files(project_modules())

    @classmethod
    def current(cls) -> "Identity | None":
        """This process's identity, or None where there is no script to run again."""
        if (script := current_script()) is None:
            return None
        outputs.watch_arguments()
        return cls.of_command(script, sys.argv[1:], project_modules())

    def same_command(self, other: "Identity") -> bool:
        # A path may be an output, which does not exist yet at the first start.
        same_folder = None in (self.folder, other.folder) or self.folder == other.folder
        first, second = (identity._replace(arguments=[], files={}, folder=None) for identity in (self, other))
        if not same_folder or first != second or len(self.arguments) != len(other.arguments):
            return False
        return all(map(secrets.alike, self.arguments, other.arguments))

    def changed_files(self) -> list[str]:
        return FileDigests().changed(self.files)

    def name_prefixes(self, hparams: dict[str, Any]) -> tuple[str, str, str]:
        """Return the name prefixes for this script, for its arguments too, and for `hparams` too.

        With them, one listing finds the few logs that need to be opened.
        """
        path = pathlib.PurePath(self.script)
        stem = path.parent.name if path.stem == "__main__" else path.stem
        script = f"{re.sub(r'[^A-Za-z0-9_-]', '_', stem)[:40]}-{_tag(self.user, self.script)}"
        command = script + _tag(self.arguments, self.array_task)
        return script, command, f"{command}{_tag(hparams)}-"


class FileDigests:
    """Compares recorded digests with the files on disk. Each file is read once."""

    def __init__(self, locate: Callable[[str], str] = str) -> None:
        """`locate` gives the place on this machine of a recorded path."""
        self._digest = functools.cache(lambda path: _digest(locate(path)))

    def changed(self, recorded: Mapping[str, str]) -> list[str]:
        """Which of the recorded files differ now.

        Only these are compared, because what else a process has imported by now can vary. One that
        is gone was either generated, or removed by a change to another. One that this process has written
        is an output.
        """
        return [
            path
            for path, digest in recorded.items()
            if path not in outputs.written and self._digest(path) not in (digest, None)
        ]


def current_script() -> str | None:
    """The absolute path of the script that can be run again, if there is one."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    in_pytest = "_pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ
    if not script or not os.path.isfile(script) or in_pytest or hasattr(builtins, "__IPYTHON__"):
        return None
    return os.path.abspath(os.path.join(hydra_job.original_folder(), str(script)))


def trial_class_file() -> str | None:
    """Where the script is our harness, the user's file that defines the class. It stands for their script."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if not getattr(spec, "name", "").endswith(".exec.harness"):
        return None
    return getattr(sys.modules.get(sys.argv[-1].partition(":")[0]), "__file__", None)


def config_arguments(arguments: Sequence[str]) -> list[str]:
    """The arguments that may name a config file."""
    words = outputs.possible_paths(arguments)
    return [word.lstrip("@") for word in words if outputs.is_data_file(word) or word.endswith(".py")]


def stored_identity(state: RunState, key: str = "identity") -> Identity | None:
    """The script's identity or, with the key "launch", that of the command that a launcher was given."""
    fields = state.about.get(key)
    return Identity(**fields) if fields else None


def has_lost(state: RunState, fact: str) -> bool:
    """Whether a repair did not find the "identity" or the "hparams", and no start has set them since."""
    return fact in state.about.get("lost", ())


def recorded_files(state: RunState) -> dict[str, str]:
    """The files of both identities. The script's digests win, because every attempt renews them."""
    identities = (stored_identity(state, key) for key in ("launch", "identity"))
    return {path: digest for identity in identities if identity for path, digest in identity.files.items()}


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
        if not os.path.isabs(path):
            path = os.path.join(hydra_job.original_folder(), path)
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_CONFIG:
            return xxhash.xxh3_64_hexdigest(pathlib.Path(path).read_bytes())
    except OSError:
        pass
    return None


def project_modules() -> list[str]:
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
