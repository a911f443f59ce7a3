"""Uploading what W&B and Comet hooks wrote without a connection: ended attempts, in order, once each."""

import contextlib
import fcntl
import logging
import pathlib
import shlex
import time
from collections.abc import Iterator
from typing import NamedTuple

from determined_lite import errors
from determined_lite._internal.hooks import client_process
from determined_lite._internal.hooks.trackers import uploader
from determined_lite._internal.record import trackers
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.lease import configured_lease
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)


class Upload(NamedTuple):
    """One attempt's part of a W&B or Comet run that may not have reached the service yet."""

    run: str
    attempt: int
    tracker: str
    id: str
    folder: str | None  # None: inside the storage, wherever this machine mounts that
    suffix: str = ""  # set if another run has already used this id and attempt number

    @property
    def key(self) -> str:
        return f"{trackers.UNSYNCED}/{self.tracker}-{self.id}-{self.attempt}{self.suffix}.json"

    @property
    def place(self) -> str:
        return f"{trackers.place(self.tracker, self.id)}/{self.attempt}{self.suffix}"


class Result(NamedTuple):
    upload: Upload
    state: str  # uploaded, waiting or failed
    detail: str = ""


def command(storage: str | None, *, watch: bool = False) -> str:
    words = [
        "det-lite",
        "sync",
        *(["--watch"] if watch else []),
        *(["--storage", storage] if storage else []),
    ]
    return shlex.join(words)


def add(store: ObjectStore, upload: Upload) -> None:
    store.rewrite(upload.key, codec.encode({"upload": upload._asdict(), "time": time.time()}))


def remove(store: ObjectStore, upload: Upload) -> None:
    store.delete(upload.key)


def upload_pending(store: ObjectStore, run: str | None = None) -> Iterator[Result]:
    """Try each upload once. One that fails delays only the later attempts of the same tracker run."""
    held_back: set[tuple[str, str]] = set()
    for upload in _pending(store):
        if run not in (None, upload.run):
            continue
        if (upload.tracker, upload.id) in held_back:
            result: Result | None = Result(upload, "waiting", "an earlier attempt goes first")
        else:
            try:
                result = _sync_one(store, upload)
            except (OSError, errors.Error) as error:
                result = Result(upload, "failed", secrets.mask_text(str(error)))
        if result is not None:
            if result.state != "uploaded":
                held_back.add((upload.tracker, upload.id))
            yield result


def _pending(store: ObjectStore) -> list[Upload]:
    found = []
    for name in store.list_names(trackers.UNSYNCED):
        key = f"{trackers.UNSYNCED}/{name}"
        try:
            with codec.interpreting(store, key):
                if not name.startswith(".") and (document := codec.read(store, key)):
                    found.append((float(document["time"]), Upload(**document["upload"])))
        except errors.RecordCorrupt as error:
            logger.warning("Leaving out an upload: %s", error)
    # Runs are ordered by start time. Attempts are ordered by number, because clocks differ.
    found.sort()
    first = {upload.id: started for started, upload in reversed(found)}
    return sorted((upload for _, upload in found), key=lambda upload: (first[upload.id], upload.attempt))


def _sync_one(store: ObjectStore, upload: Upload) -> Result | None:
    """None if it turns out to have reached the service already."""
    inside = store.local_path(upload.place)
    folder = pathlib.Path(upload.folder) if upload.folder else inside
    if folder is None or not folder.is_dir():
        raise uploader.Failed(
            f"{folder or 'Its folder'} is not on this machine. Run the command where it is; to give the "
            f"attempt up, delete {store.url}/{upload.key}."
        )
    with _locked(folder) as lock:
        if lock is None:
            return Result(upload, "waiting", "another det-lite sync is uploading it")
        is_finished = (folder / client_process.FINISHED).exists()  # Read first: ONLINE is written earlier.
        if (folder / client_process.UPLOADED).exists() or (folder / client_process.ONLINE).exists():
            remove(store, upload)
            return None
        if not is_finished and _may_still_be_written(store, upload, folder):
            return Result(upload, "waiting", "it has not ended")
        uploader.upload(upload.tracker, folder, lock)
        remove(store, upload)
    return Result(upload, "uploaded")


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[int | None]:
    """The lock's descriptor, or None if another process has it."""
    with open(folder / "sync.lock", "ab") as lock:
        ours = True
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ours = False
        except OSError:
            logger.warning("%s cannot be locked, so run only one det-lite sync at a time.", folder)
        yield lock.fileno() if ours else None


def _may_still_be_written(store: ObjectStore, upload: Upload, folder: pathlib.Path) -> bool:
    """Such an attempt must wait, because W&B would mark it as uploaded and ignore the rest."""
    log = read_log(store, upload.run)
    attempts = log.state.attempts[upload.attempt - 1 : upload.attempt]
    if any(heartbeat.attempt_state(log, attempt) == "running" for attempt in attempts):
        return True
    return time.time() - (folder / client_process.JOURNAL).stat().st_mtime < 2 * configured_lease()
