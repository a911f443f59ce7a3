"""A stand-in for a Determined master, on loopback."""

import contextlib
import dataclasses
import http.server
import json
import os
import pathlib
import secrets
import socket
import socketserver
import ssl
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from determined_lite.testing import _environment
from determined_lite.testing._master_state import EXPERIMENT_ID, TRIAL_ID, Json, MasterState, Refusal, Request

# A status and a reply, or None to hang up.
_Answer = tuple[int, Json] | None


@dataclasses.dataclass
class _Fault:
    path_end: str
    status: int | None
    times: float
    arrives: bool


class FakeMaster(MasterState):
    """Speaks a master's protocol for one trial, and records what it is told. Use it in a `with` block.

    It follows the master's published rules, and is no proof of how a real one behaves.

    Args:
        folder: Where the experiment's checkpoints go, under `storage/`.
        hparams: The trial's hyperparameters.
        config: Top-level keys that replace those of the experiment's config.
        operations: Searcher operations' lengths to hand out, as masters up to 0.37 do.
        tls: A server's context, to speak HTTPS.

    Attributes:
        hparams: The trial's hyperparameters. Change them before an allocation begins.
        storage: The folder of the experiment's checkpoints.
        requests: Every request so far, with `method`, `path`, `query` and `body`.
        checkpoints: Each checkpoint's report by its id, oldest first. Deletion changes its `state`.
        status: The latest status that the trial has reported.
        progress: The latest progress that it has reported.
        metadata: The latest metadata that it has set.
        early_exit: The reason that it has given for ending early, if any.
        alerts: All alerts that it has sent.
        acknowledged: Whether the current allocation has acknowledged a preemption.
        experiment_error: Why the searcher has ended the experiment, if it has.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        hparams: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        operations: Sequence[int] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.folder = pathlib.Path(folder).absolute()
        self.storage = self.folder / "storage"
        defaults = {
            "checkpoint_storage": {"type": "directory", "container_path": str(self.storage)},
            "searcher": {"name": "single", "metric": "loss"},
        }
        super().__init__({**defaults, **(config or {})}, None if operations is None else list(operations))
        self.hparams = dict(hparams or {})
        self.token = secrets.token_hex(16)
        self.requests: list[Request] = []
        self._faults: list[_Fault] = []
        self._tls = tls
        self._server: _Server | None = None

    def __enter__(self) -> "FakeMaster":
        self._server = _Server(self._serve, self._tls)
        return self

    def __exit__(self, *_: object) -> None:
        self._away = True
        if self._server is not None:
            self._server.stop(self._release_polls)

    @property
    def url(self) -> str:
        """The address on loopback at which it listens."""
        if self._server is None:
            raise RuntimeError("Use a FakeMaster in a `with` block, or through the fake_master fixture.")
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.server_address[1]}"

    def allocate(self, task_type: str = "TRIAL", slots: int = 1) -> dict[str, str]:
        """Begin the next allocation, as after a preemption, and return its container's variables."""
        run_id, latest = self._allocate(task_type), self.latest_checkpoint
        variables = {
            "DET_MASTER": self.url,
            "DET_CLUSTER_ID": "cluster-1",
            "DET_AGENT_ID": "agent-1",
            "DET_SLOT_IDS": list(range(slots)),
            "DET_TASK_ID": "task-1",
            "DET_ALLOCATION_ID": f"task-1.{run_id}",
            "DET_TASK_TYPE": task_type,
            "DET_SESSION_TOKEN": self.token,
            "DET_USER": "tester",
            "DET_LITE_INFO_DIR": self.folder / "info",  # hides the files of any real task around the test
            "no_proxy": ",".join(
                filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))])
            ),
        }
        if task_type == "TRIAL":
            source = self.config["searcher"].get("source_checkpoint_uuid")
            variables |= {
                "DET_TRIAL_ID": TRIAL_ID,
                "DET_EXPERIMENT_ID": EXPERIMENT_ID,
                "DET_TRIAL_SEED": 42,
                "DET_TRIAL_RUN_ID": run_id,
                "DET_HPARAMS": json.dumps(self.hparams),
                "DET_EXPERIMENT_CONFIG": json.dumps(self.config),
                "DET_STEPS_COMPLETED": self.checkpoints[latest]["metadata"]["steps_completed"]
                if latest
                else 0,
                "DET_LATEST_CHECKPOINT": latest or source or "",
            }
        return {name: str(value) for name, value in variables.items()}

    @contextlib.contextmanager
    def task(self, task_type: str = "TRIAL", slots: int = 1) -> Iterator[None]:
        """Make this process and its children the next allocation, for the length of the block."""
        with _environment.replaced(self.allocate(task_type, slots), ambient=False):
            yield

    def fail(self, path_end: str, status: int | None, *, times: float = 1, arrives: bool = False) -> None:
        """Answer the next requests whose path ends so with `status`, or hang up on them if it is None.

        With `arrives` they take effect first, as when only the answer is lost.
        """
        self._faults.append(_Fault(path_end, status, times, arrives))

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Hang up on every request, for the length of the block."""
        self._away = True
        self._release_polls()
        try:
            yield
        finally:
            self._away = False

    def _serve(self, request: Request, authorization: str | None) -> _Answer:
        if self._away:
            return None
        with self._changed:
            self.requests.append(request)
            fault = next((f for f in self._faults if f.times > 0 and request.path.endswith(f.path_end)), None)
            if fault is not None:
                fault.times -= 1
        try:
            if authorization != f"Bearer {self.token}":
                raise Refusal(401, "invalid credentials")
            reply = self._answer(request) if fault is None or fault.arrives else {}
            if fault is not None and fault.status is not None:
                raise Refusal(fault.status, "a fault that the test asked for")
        except Refusal as refusal:
            return refusal.status, {"error": {"code": 2, "reason": "Refused", "error": str(refusal)}}
        return None if fault is not None or self._away else (200, reply)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "_Server"

    def _handle(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, query = urllib.parse.unquote(url.path), dict(urllib.parse.parse_qsl(url.query))
        answer: _Answer
        try:
            body = json.loads(raw, parse_constant=_refuse_constant) if raw else None
        except ValueError as error:
            answer = 400, {"error": {"error": f"the body is not JSON: {error}"}}
        else:
            request = Request(self.command, path.removeprefix("/api/v1"), query, body)
            answer = self.server.serve(request, self.headers.get("Grpc-Metadata-x-allocation-token"))
        if answer is None:
            self.close_connection = True
            return
        data = json.dumps(answer[1]).encode()
        self.send_response(answer[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    def log_message(self, format: str, *args: Any) -> None:
        """`FakeMaster.requests` is the log."""


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} must be sent as a string")


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 64

    def __init__(self, serve: Callable[[Request, str | None], _Answer], tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.serve = serve
        self._tls = tls
        self._connections: set[socket.socket] = set()
        self._thread = threading.Thread(
            target=self.serve_forever, args=(0.02,), name="fake master", daemon=True
        )
        self._thread.start()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        if self._tls is not None:
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self._connections.add(connection)
        return connection, address

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):  # clients hang up on long polls
            super().finish_request(request, client_address)
        self._connections.discard(request)

    def stop(self, release_polls: Callable[[], None]) -> None:
        self.shutdown()
        self._thread.join()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        release_polls()
        self.server_close()
