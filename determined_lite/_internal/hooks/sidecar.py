"""The main program of a `ClientProcess`."""

import contextlib
import importlib
import json
import os
import pathlib
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from determined_lite._internal.hooks import client_process
from determined_lite._internal.util import secrets

# Once the trainer has gone, how many seconds may pass without progress before the process gives up.
_CALL_TIMEOUT = 120.0
_EXIT = client_process.ClientProcess.encode("exit")

_CLIENTS = {"beaker": "beaker_client", "wandb": "trackers.wandb_client", "comet": "trackers.comet_client"}


class Sidecar:
    """A client module has a class `Client(sidecar)`, whose methods are called from `start` to `finish`."""

    def __init__(self, offline: bool, folder: pathlib.Path | None) -> None:
        self.offline = offline
        self.folder = folder
        self.backlog: Callable[[], int] = lambda: 0  # A client sets this if it can count its unsent values.
        self._calls: queue.Queue[bytes] = queue.Queue(10_000)
        self._replies = os.dup(1)
        self._parent = os.getppid()
        self._trainer_gone = False
        self._last_call = time.monotonic()
        self._problems: set[str] = set()

    def reply(self, **fields: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._replies, json.dumps(fields).encode() + b"\n")

    def serve(self, module: str) -> None:
        # Slurm signals every process of a step, and this one has work to do after the trainer's end.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        with open(self.folder / client_process.CLIENT_LOG if self.folder else os.devnull, "ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        for task in (self._read, self._watch):
            threading.Thread(target=task, daemon=True).start()
        if (call := self._next()) is None:
            return
        try:
            client = importlib.import_module(f"{__package__}.{_CLIENTS[module]}").Client(self)
            client.start(**call[1])
        except Exception as error:
            self._report_problem("start", error)
            return
        ending = {"outcome": "killed"}
        while call := self._next():
            if call[0] == "finish":
                ending = call[1]
                break
            if call[0] == "log":  # Row by row, so that a rejected row does not lose the others.
                for step, values in call[1]["rows"]:
                    self._call(client, "log", {"step": step, "values": values})
            else:
                self._call(client, *call)
        if self._call(client, "finish", ending) and self.folder:
            (self.folder / client_process.FINISHED).touch()
            if not self.offline:
                shutil.rmtree(self.folder / client_process.MEDIA_FOLDER, ignore_errors=True)

    def _next(self) -> tuple[str, dict[str, Any]] | None:
        while True:
            line = self._calls.get()
            self._last_call = time.monotonic()
            with contextlib.suppress(ValueError):  # The trainer's death or a full disk can cut a line short.
                method, arguments = json.loads(line)
                return None if method == "exit" else (method, arguments)

    def _call(self, client: object, method: str, arguments: dict[str, Any]) -> bool:
        try:
            getattr(client, method)(**arguments)
        except Exception as error:
            self._report_problem(method, error)
            return False
        return True

    def _report_problem(self, method: str, error: Exception) -> None:
        if method not in self._problems:
            self._problems.add(method)
            print(secrets.mask_text(traceback.format_exc()), file=sys.stderr, flush=True)
            self.reply(problem=secrets.mask_text(f"{type(error).__name__}: {error}")[:600])

    def _read(self) -> None:
        with open(0, "rb", closefd=False) as calls:
            for line in calls:
                self._calls.put(line)
        self._note_trainer_gone()

    def _note_trainer_gone(self) -> None:
        if not self._trainer_gone:
            self._trainer_gone, self._last_call = True, time.monotonic()
            self._calls.put(_EXIT)

    def _watch(self) -> None:
        unsent = 0
        while not (self._trainer_gone and time.monotonic() > self._last_call + _CALL_TIMEOUT):
            with contextlib.suppress(Exception):  # This thread must outlive any fault of a client library.
                earlier, unsent = unsent, self.backlog()
                if unsent < earlier:
                    self._last_call = time.monotonic()
            if self.folder:
                with contextlib.suppress(OSError):
                    os.utime(self.folder / client_process.JOURNAL)
            # The trainer's forked workers can keep the pipe open after its death.
            orphaned = os.getppid() != self._parent
            time.sleep(1)
            if orphaned and self._calls.empty():
                self._note_trainer_gone()
        os._exit(1)


if __name__ == "__main__":
    _, module_name, mode, folder_name = sys.argv
    Sidecar(mode == "offline", pathlib.Path(folder_name) if folder_name else None).serve(module_name)
    os._exit(0)  # Do not wait for the client library's threads.
