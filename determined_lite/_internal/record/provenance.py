"""What an attempt ran on: its command, code, packages and machine."""

import logging
import os
import pathlib
import sys
import threading
import time
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.runs import identity
from determined_lite._internal.record.source.selection import Project
from determined_lite._internal.record.source.stored import SourceWriter
from determined_lite._internal.schedulers import determined
from determined_lite._internal.schedulers.job import recorded_variables
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import as_determined, hydra_job, secrets
from determined_lite.constants import VERSION

logger = logging.getLogger(__name__)

# These timeouts are in seconds. `git status` is slow in a large repository, and must not delay exit.
_GIT_TIMEOUT = 20.0
_GIT_TIMEOUT_AT_EXIT = 0.25
_STORAGE_TIMEOUT_AT_EXIT = 5.0
# The source is checked for later imports after this many seconds, and then ever more rarely.
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0


def _key(run: str, attempt: int) -> str:
    return f"{layout.attempt(run, attempt)}/provenance.json"


def read_provenance(store: ObjectStore, run: str, attempt: int) -> dict[str, Any] | None:
    """Return None if the attempt ended before storing its provenance."""
    return codec.read(store, _key(run, attempt), shapes.PROVENANCE)


def installed_packages() -> dict[str, str]:
    """Read package versions from folder names, which is 100 times faster than `importlib.metadata`."""
    packages: dict[str, str] = {}
    for folder in list(sys.path):
        try:
            names = os.listdir(folder or ".")
        except (OSError, TypeError):
            continue
        for name in names:
            stem, _, suffix = name.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                package, version, *_ = stem.split("-")
                packages.setdefault(package.lower().replace("_", "-").replace(".", "-"), version)
    return dict(sorted(packages.items()))


class ProvenanceWriter:
    """Gathers and stores the provenance and the source on a thread. A storage failure is only logged."""

    def __init__(
        self, store: ObjectStore, run: str, attempt: int, hparams: dict[str, Any], ranks: int
    ) -> None:
        """`hparams` are in the form that the record stores."""
        self._store = store
        self._key = _key(run, attempt)
        self._git_deadline = time.monotonic() + _GIT_TIMEOUT
        self._hparams = hparams
        self._ranks = ranks
        # These two are read at once, because the script may change them.
        self._directory = _working_directory()
        self._command, self._original_folder = list(sys.orig_argv), hydra_job.original_folder()
        # A script that starts its own ranks has to be started only once, and with its own command.
        multiprocessing = sys.modules.get("multiprocessing")
        self._is_spawned = bool(multiprocessing and multiprocessing.parent_process())
        if self._is_spawned and "-c" in self._command:
            self._command = [self._command[0], *sys.argv]
        # A Determined master keeps the code of its own experiments.
        project = None if determined.find_task() else Project.current()
        self._source = project and SourceWriter(store, run, attempt, project)
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._work, name="det-lite: provenance", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._git_deadline = min(self._git_deadline, time.monotonic() + _GIT_TIMEOUT_AT_EXIT)
        self._finished.set()
        self._thread.join(_STORAGE_TIMEOUT_AT_EXIT)

    def _work(self) -> None:
        self._write()
        if self._source is None:
            return
        failure, pause = self._store_source(self._source), _FIRST_PAUSE
        is_last = False
        while not is_last:
            is_last = self._finished.wait(pause)
            failure, pause = self._store_source(self._source), min(2 * pause, _LONGEST_PAUSE)
        if failure:
            logger.warning("The attempt's source files could not be stored: %s", failure)

    def _store_source(self, source: SourceWriter) -> Exception | None:
        try:
            source.update(self._git)
        except (errors.Error, OSError) as error:
            return error
        return None

    def _write(self) -> None:
        system = os.uname()
        document = {
            "command": secrets.mask_arguments(self._command),
            "directory": self._directory,
            "start_directory": _start_directory(self._command) or self._original_folder,
            "hparams": self._hparams,
            "python": sys.version.split()[0],
            "executable": sys.executable,
            "determined_lite": VERSION,
            "packages": installed_packages(),
            "git": self._describe_repository(),
            "ranks": self._ranks,
            "spawned": self._is_spawned,
            "as_determined": as_determined.is_on(),
            "host": system.nodename,
            "system": f"{system.sysname} {system.release} {system.machine}",
            "job": recorded_variables(),
        }
        try:
            self._store.put(self._key, codec.encode(document))
        except errors.StorageError as error:
            logger.warning("The attempt's provenance could not be stored: %s", error)

    def _describe_repository(self) -> dict[str, Any] | None:
        """Describe the script's repository, or else the working directory's.

        `dirty` is None if `git status` timed out.
        """
        script = identity.trial_class_file() or getattr(sys.modules.get("__main__"), "__file__", None) or ""
        starts = [] if not script or "site-packages" in script else [os.path.dirname(script)]
        places = (pathlib.Path(self._directory, start) for start in (*starts, "."))
        folders = (folder for place in places for folder in (place, *place.parents))
        root = next((folder for folder in folders if os.path.exists(folder / ".git")), None)
        if root is None:
            return None
        status = self._git(root, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
        if status is not None:
            headers = dict(line.split(" ", 2)[1:] for line in status if line.startswith("# branch."))
            commit, branch = headers.get("branch.oid"), headers.get("branch.head")
            return {
                "root": str(root),
                "commit": None if commit == "(initial)" else commit,
                "branch": None if branch == "(detached)" else branch,
                "dirty": any(not line.startswith("#") for line in status),
            }
        self._git_deadline = time.monotonic() + 1
        head = self._git(root, "rev-parse", "HEAD")
        return {"root": str(root), "commit": head[0], "branch": None, "dirty": None} if head else None

    def _git(self, root: pathlib.Path, *arguments: str) -> list[str] | None:
        import shutil
        import subprocess
        import tempfile

        if (git := shutil.which("git")) is None:
            return None
        try:
            # Avoid all pipes, even subprocess's own, because a forked DataLoader worker would keep them open.
            with (
                tempfile.TemporaryFile() as output,
                subprocess.Popen(
                    [git, "--no-optional-locks", "-C", root, *arguments],
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    close_fds=False,
                ) as process,
            ):
                while process.poll() is None:
                    if time.monotonic() > self._git_deadline:
                        process.kill()
                    time.sleep(0.002)
                output.seek(0)
                return None if process.returncode else output.read().decode(errors="replace").splitlines()
        except OSError:
            return None


def _start_directory(command: list[str]) -> str | None:
    """Where the command was started, if its relative script path shows that. The script may have moved on."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    typed = next((word for word in command[1:] if script.endswith(os.sep + word)), None)
    return script.removesuffix(os.sep + typed) or os.sep if typed else None


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
