"""Uploading what W&B and Comet hooks wrote without a connection: ended attempts, in order, once each."""

import contextlib
import fcntl
import itertools
import logging
import pathlib
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from determined_lite import _secrets, errors
from determined_lite.hooks import _client_process as files
from determined_lite.record import _codec, _heartbeat, _trackers
from determined_lite.record._runs import Run
from determined_lite.record._state import open_log
from determined_lite.storage._store import ObjectStore

logger = logging.getLogger(__name__)

_UPLOADED = "uploaded"
_LONGEST_UPLOAD = 3600


class Upload(NamedTuple):
    """One attempt's share of a tracker's run, which is not known to have reached the service."""

    run: str
    attempt: int
    tracker: str
    id: str
    folder: str | None  # None: inside the storage, wherever this machine mounts that
    suffix: str = ""  # if a removed run, or one in another storage, had this id and attempt before

    @property
    def key(self) -> str:
        return f"{_trackers.UNSYNCED}/{self.tracker}-{self.id}-{self.attempt}{self.suffix}.json"

    @property
    def place(self) -> str:
        return f"{_trackers.place(self.tracker, self.id)}/{self.attempt}{self.suffix}"


class Result(NamedTuple):
    upload: Upload
    state: str  # uploaded, waiting or failed
    detail: str = ""


class _Failed(Exception):
    pass


def command(storage: str | None, *, watch: bool = False) -> str:
    words = [
        "det-lite",
        "sync",
        *(["--watch"] if watch else []),
        *(["--storage", storage] if storage else []),
    ]
    return shlex.join(words)


def add(store: ObjectStore, upload: Upload) -> None:
    store.put(upload.key, _codec.encode({"upload": upload._asdict(), "time": time.time()}))


def remove(store: ObjectStore, upload: Upload) -> None:
    store.delete(upload.key)


def sync(store: ObjectStore, run: str | None = None) -> Iterator[Result]:
    """One pass. An attempt that cannot go holds back the later ones of its tracker run, and no others."""
    held_back: set[tuple[str, str]] = set()
    for upload in _pending(store):
        if run not in (None, upload.run):
            continue
        if (upload.tracker, upload.id) in held_back:
            result: Result | None = Result(upload, "waiting", "an earlier attempt goes first")
        else:
            try:
                result = _sync_one(store, upload)
            except (_Failed, OSError, errors.Error) as error:
                result = Result(upload, "failed", _secrets.mask_text(str(error)))
        if result is not None:
            if result.state != "uploaded":
                held_back.add((upload.tracker, upload.id))
            yield result


def _pending(store: ObjectStore) -> list[Upload]:
    found = []
    for name in store.list_names(_trackers.UNSYNCED):
        key = f"{_trackers.UNSYNCED}/{name}"
        try:
            with _codec.interpreting(store, key):
                if not name.startswith(".") and (document := _codec.read(store, key)):
                    found.append((float(document["time"]), Upload(**document["upload"])))
        except errors.RecordCorrupt as error:
            logger.warning("Leaving out an upload: %s", error)
    # Machines' clocks order the runs, but never the attempts of one run.
    found.sort()
    first = {upload.id: started for started, upload in reversed(found)}
    return sorted((upload for _, upload in found), key=lambda upload: (first[upload.id], upload.attempt))


def _sync_one(store: ObjectStore, upload: Upload) -> Result | None:
    """None if it turns out to have reached the service already."""
    inside = store.local_path(upload.place)
    folder = pathlib.Path(upload.folder) if upload.folder else inside
    if folder is None or not folder.is_dir():
        raise _Failed(
            f"{folder or 'Its folder'} is not on this machine. Run the command where it is; to give the "
            f"attempt up, delete {store.url}/{upload.key}."
        )
    with _locked(folder) as ours:
        if not ours:
            return Result(upload, "waiting", "another det-lite sync is uploading it")
        if (folder / _UPLOADED).exists() or (folder / files.ONLINE).exists():
            remove(store, upload)
            return None
        if not (folder / files.FINISHED).exists():
            if _may_still_be_written(store, upload, folder):
                return Result(upload, "waiting", "it has not ended")
            _rebuild(upload.tracker, folder)
        (_upload_wandb if upload.tracker == "wandb" else _upload_comet)(folder / files.OUTPUT)
        (folder / _UPLOADED).touch()
        remove(store, upload)
    return Result(upload, "uploaded")


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[bool]:
    with open(folder / "sync.lock", "ab") as lock:
        ours = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ours = False
        except OSError:
            logger.warning("%s cannot be locked, so run only one det-lite sync at a time.", folder)
        yield ours


def _may_still_be_written(store: ObjectStore, upload: Upload, folder: pathlib.Path) -> bool:
    """W&B marks a live attempt as uploaded, and would never take the rest of it."""
    log = open_log(store, upload.run)
    if any(a.number == upload.attempt and a.state == "running" for a in Run(upload.run, log).attempts):
        return True
    return time.time() - (folder / files.JOURNAL).stat().st_mtime < 2 * _heartbeat.configured_lease()


def _rebuild(tracker: str, folder: pathlib.Path) -> None:
    """A client that was killed leaves files that are empty or cut short. The journal has it all."""
    shutil.rmtree(folder / files.OUTPUT, ignore_errors=True)
    with open(folder / files.JOURNAL, "rb") as journal:
        output = _execute(files.command(tracker, folder, offline=True), stdin=journal.fileno()).stdout
    if not (folder / files.FINISHED).exists():
        raise _Failed(f"Its files could not be made again from {folder / files.JOURNAL}: {_gist(output)}")


def _upload_wandb(output: pathlib.Path) -> None:
    """Its exit status says nothing, so W&B's marker decides."""
    for log in _some(output, "wandb/offline-run-*/run-*.wandb"):
        marker = log.with_name(f"{log.name}.synced")
        if not marker.exists():
            said = _execute([sys.executable, "-m", "wandb", "sync", str(log.parent)]).stdout
            if not marker.exists():
                raise _Failed(_explained("wandb", said))


def _upload_comet(output: pathlib.Path) -> None:
    archives = map(str, _some(output, "*.zip"))
    process = _execute([sys.executable, "-m", "comet_ml.scripts.comet_upload", *archives])
    if process.returncode:
        raise _Failed(_explained("comet", process.stdout))


def _some(output: pathlib.Path, pattern: str) -> list[pathlib.Path]:
    if found := sorted(output.glob(pattern)):
        return found
    raise _Failed(
        f"{output} holds nothing to upload. Delete the file {files.FINISHED!r} beside it to remake it."
    )


def _execute(arguments: list[str], stdin: int = subprocess.DEVNULL) -> "subprocess.CompletedProcess[str]":
    environment = files.environment()
    for name in ("WANDB_MODE", "COMET_START_ONLINE"):  # left over from the job's settings
        environment.pop(name, None)
    try:
        return subprocess.run(
            arguments,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
            errors="replace",
            timeout=_LONGEST_UPLOAD,
        )
    except subprocess.TimeoutExpired:
        raise _Failed(f"The upload had not finished after {_LONGEST_UPLOAD} s.") from None


def _explained(tracker: str, output: str) -> str:
    if "No module named" in output:
        return str(errors.MissingExtra.needed_for(f"Uploading to {_trackers.TITLES[tracker]}", tracker))
    return _gist(output)


def _gist(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    complaints = [line for line in lines if "error" in line.lower()] or lines[-3:]
    return " ".join(itertools.islice(dict.fromkeys(complaints), 3))[:600]
