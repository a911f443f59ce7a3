"""A service's client library, in a process of its own.

Those libraries draw from the global random generator, patch `sys`, take seconds to import and keep
threads. In a separate process they cannot disturb training, and can finish after the trainer is killed.
"""

import contextlib
import json
import os
import pathlib
import select
import subprocess
import sys
import time
from typing import Any

# The files of a tracker's folder for one attempt.
JOURNAL = "journal.jsonl"  # every call, for replay; its time is updated while the client runs
ONLINE = "online"  # the client has reached its service, so there is nothing to upload later
FINISHED = "finished"  # the client has closed its files
UPLOAD_BEGUN = "upload-begun"  # some of them may have reached the service
UPLOADED = "uploaded"  # `det-lite sync` has sent them
OUTPUT = "output"
MEDIA_FOLDER = "media"  # the files that the journal names, until the service has them
CLIENT_LOG = "client.log"

Row = tuple[int, dict[str, Any]]  # a step and its values

# These variables stop the clients from contacting anything but their service.
_QUIET = {
    "WANDB_ERROR_REPORTING": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_AUTO_LOG_CO2": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
}


def command(client: str, folder: pathlib.Path | None, offline: bool) -> list[str]:
    mode = "offline" if offline else "online"
    return [sys.executable, "-m", "determined_lite._internal.hooks.sidecar", client, mode, str(folder or "")]


def environment() -> dict[str, str]:
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    variables = {**_QUIET, **os.environ, "PYTHONPATH": search_path}
    # With these variables, the process would end with the script's W&B service or be killed by a supervisor.
    tied = ("WANDB_SERVICE", "DET_LITE_TREE_")
    return {name: value for name, value in variables.items() if not name.startswith(tied)}


class ClientProcess:
    """The trainer's handle on the process. Calls and replies are lines of JSON."""

    def __init__(self, client: str, folder: pathlib.Path | None = None, *, offline: bool = False) -> None:
        self._process = subprocess.Popen(
            command(client, folder, offline),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,  # a forked child must have nothing to flush
            env=environment(),
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._calls, self._replies = self._process.stdin, self._process.stdout
        self._unread = b""
        self.ended = False

    @staticmethod
    def encode(method: str, **arguments: Any) -> bytes:
        return json.dumps([method, arguments]).encode() + b"\n"

    def send(self, line: bytes) -> None:
        """Send a call. If the process has ended, `receive` reports that."""
        with contextlib.suppress(BrokenPipeError):
            rest = memoryview(line)
            while rest:
                rest = rest[self._calls.write(rest) :]

    def receive(self, seconds: float = 0) -> list[dict[str, Any]]:
        """Collect replies for `seconds`, or until the process ends."""
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(self._replies, select.POLLIN)
        while not self.ended and poller.poll(min(max(deadline - time.monotonic(), 0), 1e6) * 1000):
            data = self._replies.read(1 << 16)
            self._unread += data
            if not data:
                self.ended = True
                if code := self._process.wait():
                    self._unread += b'{"problem": "its process ended with status %d"}\n' % code
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self, seconds: float) -> list[dict[str, Any]]:
        """Ask the process to exit, and return its last replies. After `seconds` it finishes alone."""
        self.send(self.encode("exit"))
        self._calls.close()
        with self._replies:
            return self.receive(seconds)
