"""Which run a Beaker task gets, when nobody has named one."""

import contextlib
import json
import logging
import os
import pathlib
import time
from collections.abc import Iterator, Sequence

import xxhash

from determined_lite import errors
from determined_lite._internal.launch.beaker_settings import Settings
from determined_lite._internal.record import layout
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.preparation import share_folders
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import launches
from determined_lite._internal.record.runs.identity import FileDigests, recorded_files
from determined_lite._internal.record.runs.index import CommandRuns, serial
from determined_lite._internal.record.runs.outputs import is_data_file
from determined_lite._internal.storage.locate import open_store, parse_location
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)


class RunNames:
    """Names the runs of one launch, and notes in the storage that a task is queued for each.

    A queued task has begun no attempt yet, so only the note keeps a second launch from its run.
    """

    def __init__(self, settings: Settings, *, dry_run: bool) -> None:
        self._settings = settings
        self._dry_run = dry_run
        self._notes: list[tuple[ObjectStore, str]] = []

    def choose(self, task: str, command: Sequence[str], storage: str | None) -> str:
        """The same launch continues its run until that completes, or one of the run's files changes."""
        prefixes = self._prefixes(task, command)
        if storage is None or self._dry_run:
            return f"{prefixes[0]}-1"
        try:
            with _task_umask():
                return self._choose_in(self._open(storage), prefixes)
        except errors.StorageError as error:
            logger.warning(
                "The task will look for an unfinished run itself, since this machine cannot: %s", error
            )
            return _unique_name(prefixes[0])

    def withdraw(self) -> None:
        """Remove the notes, because no task was submitted."""
        for store, key in self._notes:
            with contextlib.suppress(errors.StorageError):
                store.delete(key)

    def _choose_in(self, store: ObjectStore, prefixes: list[str]) -> str:
        runs = CommandRuns(store, *prefixes)
        name = self._unfinished(store, runs)
        runs.save()
        try:
            return name or self._new_name(store, prefixes[0], runs)
        except errors.StorageError:  # This machine may only read the storage.
            return _unique_name(prefixes[0])

    def _prefixes(self, task: str, command: Sequence[str]) -> list[str]:
        """The prefix for new runs, and then the one that the first release gave them."""
        settings, launch = self._settings, launches.launch_identity(command, os.getcwd())
        # An argument may name an output, which appears and changes between launches.
        code = {path: digest for path, digest in launch.files.items() if not is_data_file(path)}
        mounts = sorted(map(repr, settings.mounts()))  # With other mounts, it reads other data.
        prefixes = []
        for identity in (launch._replace(files=code, folder=os.getcwd()), launch):
            program = settings.image if settings.pure_docker_mode else identity
            facts = json.dumps([launch.user, command, settings.env, program, mounts], sort_keys=True)
            prefixes.append(f"{task}-{xxhash.xxh3_64_hexdigest(facts.encode())[:6]}")
        return prefixes

    def _open(self, storage: str) -> ObjectStore:
        config = parse_location(storage)
        if config["type"] != "directory":
            return open_store(storage)
        store = open_store(self._on_this_machine(config["container_path"]))
        # Outside pure Docker mode, a new storage is made on a mount that this machine has too.
        mounts = [] if self._settings.pure_docker_mode else self._settings.mounts()
        roots = (self._on_this_machine(mount.target) for mount in mounts)
        folder = pathlib.Path(store.url)
        if store.root_is_missing() and not any(
            folder.is_relative_to(root) and os.path.isdir(root) for root in roots
        ):
            raise errors.StorageError(f"{storage} is not on this machine")
        return store

    def _on_this_machine(self, path: str) -> str:
        """Where a path of the task's container is, since a host folder can be mounted under another name."""
        pure = pathlib.PurePosixPath(path)
        around = [mount for mount in self._settings.mounts() if pure.is_relative_to(mount.target)]
        mount = max(around, key=lambda mount: len(mount.target), default=None)
        if mount and mount.kind == "host_path" and os.path.isdir(mount.source):
            return str(mount.source / pure.relative_to(mount.target))
        return path

    def _unfinished(self, store: ObjectStore, runs: CommandRuns) -> str | None:
        # In pure Docker mode the run's files are the image's, not this machine's.
        files = None if self._settings.pure_docker_mode else FileDigests(self._on_this_machine)
        for log in runs.unfinished(None, files):
            if launches.seems_live(store, log.name, log.state):
                continue
            if files and files.changed(recorded_files(log.state)):
                continue
            # A launcher that may only read the storage still continues the run.
            with contextlib.suppress(errors.StorageError):
                if not self._note(store, log.name, _next_attempt(log)):
                    raise errors.RunInUse(
                        f"An earlier launch queued a task for run {log.name!r}, and it has not begun. "
                        f"If that task is gone, pass --run {log.name}. To train again, give --run a new name."
                    )
            return log.name
        if files and (name := runs.left_unfinished()):
            changed = ", ".join(files.changed(recorded_files(runs.open(name).state)))
            cause = f"is unfinished, but {changed} changed" if changed else "is live"
            logger.warning("Starting a new run. Run %r %s. To continue it, pass --run %s.", name, cause, name)
        return None

    def _new_name(self, store: ObjectStore, prefix: str, runs: CommandRuns) -> str:
        noted = (note.rpartition(".")[0] for note in store.list_names(layout.submitted(prefix)))
        number = max(map(serial, [*runs.names, *noted]), default=0) + 1
        while not self._note(store, f"{prefix}-{number}", "0-1"):
            number += 1
        return f"{prefix}-{number}"

    def _note(self, store: ObjectStore, name: str, attempt: str) -> bool:
        """Note that a task is queued for this attempt of the run. False if another launch has done so."""
        share_folders(store)
        key = f"{layout.submitted(name.rpartition('-')[0])}/{name}.{attempt}"
        note = codec.encode({"time": time.time(), "nonce": os.urandom(12).hex()})
        # A request that was retried can find its own note.
        if is_ours := store.create(key, note) or store.get(key) == note:
            self._notes.append((store, key))
        return is_ours


@contextlib.contextmanager
def _task_umask() -> Iterator[None]:
    """Make folders as the task would, since it may run as another user of the group and write in them."""
    own = os.umask(0o002)
    try:
        yield
    finally:
        os.umask(own)


def _unique_name(prefix: str) -> str:
    return f"{prefix}-{time.time_ns() // 1000}"


def _next_attempt(log: RunLog) -> str:
    return f"{log.state.removals}-{len(log.state.attempts) + 1}"
