"""Sending one attempt's files to W&B or Comet, in a process that outlives the command which started it.

Neither client can continue an upload, and a repeated one would show values twice. So after an interrupted
upload, the files are made again without the values that the service already has.
"""

import contextlib
import importlib
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from determined_lite import errors
from determined_lite._internal.hooks import client_process
from determined_lite._internal.hooks.client_process import FINISHED, JOURNAL, OUTPUT, UPLOAD_BEGUN, UPLOADED
from determined_lite._internal.record.trackers import TITLES
from determined_lite._internal.util.extras import missing_extra

_LONGEST_UPLOAD = 3600


class Failed(errors.Error):
    """The attempt is not uploaded, and can be tried again."""


def upload(tracker: str, folder: pathlib.Path, lock: int) -> None:
    """The process keeps the descriptor `lock` open until it has marked the folder as uploaded."""
    environment = client_process.environment()
    for name in ("WANDB_MODE", "COMET_START_ONLINE"):  # left over from the job's settings
        environment.pop(name, None)
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, tracker, folder, str(lock)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        pass_fds=[lock],
        start_new_session=True,
    )
    said = process.communicate()[0].decode(errors="replace").strip()
    if not (folder / UPLOADED).exists():
        raise Failed(said or f"Its upload ended with status {process.returncode}.")


def _main(tracker: str, folder: pathlib.Path, lock: int) -> None:
    # The client's process keeps the lock too, because it goes on uploading if this one is killed.
    os.set_inheritable(lock, True)
    try:
        rest = _unsent_calls(tracker, folder) if (folder / UPLOAD_BEGUN).exists() else None
        if rest or not (folder / FINISHED).exists():
            _rebuild(tracker, folder, rest or (folder / JOURNAL).read_bytes())
        (folder / UPLOAD_BEGUN).touch()
        (_upload_wandb if tracker == "wandb" else _upload_comet)(folder / OUTPUT)
        (folder / UPLOADED).touch()
        shutil.rmtree(folder / client_process.MEDIA_FOLDER, ignore_errors=True)
    except (Failed, OSError) as error:
        sys.exit(str(error))


def _unsent_calls(tracker: str, folder: pathlib.Path) -> bytes | None:
    """The journal without the values that the service has, or None if it has none of them."""
    calls: list[tuple[str, dict[str, Any]]] = []
    for line in (folder / JOURNAL).read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A kill or a full disk can cut a line short.
            calls.append(json.loads(line))
    rows = [tuple(row) for method, arguments in calls if method == "log" for row in arguments["rows"]]
    try:
        start, *others = (call for call in calls if call[0] != "log")
        rest = importlib.import_module(f"{__package__}.{tracker}_client").unsent(folder, start[1], rows)
    except Exception as error:
        raise Failed(
            f"An earlier upload was interrupted, and {TITLES[tracker]} did not say how far it got: "
            f"{_explained(tracker, str(error))}. Try again, or delete {folder / UPLOAD_BEGUN} to send it all."
        ) from None
    if rest == rows:
        return None
    calls = [start, ("log", {"rows": rest}), *others]
    return b"".join(client_process.ClientProcess.encode(method, **arguments) for method, arguments in calls)


def _rebuild(tracker: str, folder: pathlib.Path, calls: bytes) -> None:
    """Replay calls from the journal. A client that was killed leaves empty or truncated files."""
    (folder / FINISHED).unlink(missing_ok=True)
    shutil.rmtree(folder / OUTPUT, ignore_errors=True)
    with tempfile.TemporaryFile(dir=folder) as journal:
        journal.write(calls)
        journal.seek(0)
        output = _execute(
            client_process.command(tracker, folder, offline=True), stdin=journal.fileno()
        ).stdout
    if not (folder / FINISHED).exists():
        raise Failed(f"Its files could not be made again from {folder / JOURNAL}: {_summary(output)}")


def _upload_wandb(output: pathlib.Path) -> None:
    """Success is read from W&B's marker file, because its exit status does not show failures."""
    for log in _some(output, "wandb/offline-run-*/run-*.wandb"):
        marker = log.with_name(f"{log.name}.synced")
        if not marker.exists():
            said = _execute([sys.executable, "-m", "wandb", "sync", str(log.parent)]).stdout
            if not marker.exists():
                raise Failed(_explained("wandb", said))


def _upload_comet(output: pathlib.Path) -> None:
    archives = map(str, _some(output, "*.zip"))
    process = _execute([sys.executable, "-m", "comet_ml.scripts.comet_upload", *archives])
    if process.returncode:
        raise Failed(_explained("comet", process.stdout))


def _some(output: pathlib.Path, pattern: str) -> list[pathlib.Path]:
    if found := sorted(output.glob(pattern)):
        return found
    raise Failed(f"{output} holds nothing to upload. Delete the file {FINISHED!r} beside it to remake it.")


def _execute(arguments: list[str], stdin: int = subprocess.DEVNULL) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            arguments,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            close_fds=False,
            timeout=_LONGEST_UPLOAD,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"The upload had not finished after {_LONGEST_UPLOAD} s.") from None


def _explained(tracker: str, output: str) -> str:
    if "No module named" in output:
        return str(missing_extra(f"Uploading to {TITLES[tracker]}", tracker))
    return _summary(output)


def _summary(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    complaints = [line for line in lines if "error" in line.lower()] or lines[-3:]
    return " ".join(itertools.islice(dict.fromkeys(complaints), 3))[:600]


if __name__ == "__main__":
    _main(sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3]))
