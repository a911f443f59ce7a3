"""The calls to the W&B library. Only a `ClientProcess` and the uploader import this."""

import collections
import contextlib
import html
import json
import pathlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wandb
import xxhash
from wandb.sdk import mailbox

from determined_lite._internal.hooks import client_process
from determined_lite._internal.hooks.client_process import Row
from determined_lite._internal.hooks.trackers import media
from determined_lite._internal.media import items

if TYPE_CHECKING:
    from determined_lite._internal.hooks.sidecar import Sidecar

_AXIS = "steps_completed"
# Each offline row has a digest under this name, which shows how far an interrupted upload got.
_DIGEST = "_det_lite_row"
_PROJECT_FILE = "project"  # the project that W&B chose, which can depend on the working folder
_LAST_ROW = """
query LastRow($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) { bucket(name: $name, missingOk: true) { historyTail } }
}
"""
_ROWS_KEPT = 20_000  # W&B sends what it has every 15 s
# Which one is raised depends on what the call was doing when W&B's background process ended.
_SERVICE_GONE = (ConnectionError, mailbox.MailboxClosedError, mailbox.HandleAbandonedError)


class Client:
    def __init__(self, sidecar: "Sidecar") -> None:
        assert sidecar.folder is not None
        self._sidecar = sidecar
        self._folder = sidecar.folder
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=_ROWS_KEPT)
        # The number of rows in the W&B run. W&B reveals it only after we have logged one.
        self._rows: int | None = None

    def start(
        self,
        id: str,
        owner: str | None,
        project: str | None,
        name: str,
        config: dict[str, Any],
        arguments: list[str],
    ) -> None:
        sys.argv = arguments  # W&B shows these as the run's command
        project = _project(self._folder, project)
        self._identity: dict[str, Any] = {"id": id, "entity": owner, "project": project, "name": name}
        self._config = config
        (self._folder / client_process.OUTPUT).mkdir(exist_ok=True)
        self._open()
        if self._run.offline:
            (self._folder / _PROJECT_FILE).write_text(self._run.project)
        else:
            (self._folder / client_process.ONLINE).touch()
            self._sidecar.reply(url=self._run.url)

    def configure(self, config: dict[str, Any]) -> None:
        self._config |= config
        self._call_or_reconnect(self._send_config)

    def log(self, step: int, values: dict[str, Any]) -> None:
        row = {**values, _AXIS: step}
        if self._sidecar.offline:
            row[_DIGEST] = _digest(self._folder, (step, values))
        self._call_or_reconnect(lambda: self._log(row))
        self._recent.append(row)
        if self._rows is not None:
            self._rows += 1
        else:
            with contextlib.suppress(Exception):  # The next call reconnects if the service has gone.
                self._rows = self._run.step

    def finish(self, outcome: str) -> None:
        def finish() -> None:
            self._run.summary["outcome"] = outcome
            if outcome == "preempted":
                self._run.mark_preempting()
            # W&B shows a run as finished after exit code 0, even if it was marked.
            self._run.finish(exit_code=int(outcome in ("failed", "killed", "preempted")))

        self._call_or_reconnect(finish)
        _end_service()

    def _log(self, row: dict[str, Any]) -> None:
        self._run.log({name: self._media(it) if media.is_media(it) else it for name, it in row.items()})

    def _media(self, value: dict[str, str]) -> Any:
        kind, content = media.read(self._folder, value)
        if kind == items.IMAGE:
            return wandb.Image(content)
        if kind == items.TEXT:
            text = html.escape(content["text"].encode(errors="backslashreplace").decode())
            return wandb.Html(f'<pre style="white-space: pre-wrap">{text}</pre>', data_is_not_path=True)
        if kind == items.TABLE:
            return wandb.Table(columns=content["columns"], data=content["rows"], allow_mixed_types=True)
        return wandb.Histogram(np_histogram=(content["counts"], content["edges"]))

    def _open(self) -> None:
        settings = wandb.Settings(
            console="off", symlink=False, save_code=False, program=sys.argv[0], finish_timeout=100
        )
        self._run = wandb.init(
            **self._identity,
            dir=self._folder / client_process.OUTPUT,
            mode="offline" if self._sidecar.offline else "online",
            resume="allow",  # offline too, or the upload of a later attempt would not append
            reinit="create_new",
            settings=settings,
        )
        self._send_config()
        # We use our own axis, because W&B drops rows below its highest `step=`, and a resume logs such rows.
        self._run.define_metric(_AXIS)
        self._run.define_metric("*", step_metric=_AXIS)

    def _send_config(self) -> None:
        self._run.config.update(self._config, allow_val_change=True)  # type: ignore[no-untyped-call]

    def _call_or_reconnect(self, call: Callable[[], object]) -> None:
        """Restart W&B's background process if needed: Slurm's SIGTERM ends it before the last rows.

        Offline, `det-lite sync` makes the files again from the journal.
        """
        try:
            call()
        except _SERVICE_GONE as error:
            if self._sidecar.offline:
                raise ConnectionError(
                    "its background process was stopped, but `det-lite sync` still has every value"
                ) from error
            _end_service()
            self._open()
            self._send_missing_rows()
            call()

    def _send_missing_rows(self) -> None:
        if not self._recent:
            return
        self._run.log({_AXIS: self._recent[-1][_AXIS]})
        arrived = self._run.step - 1
        while self._rows is not None and len(self._recent) > max(self._rows - arrived, 0):
            self._recent.popleft()
        for row in self._recent:
            self._log(row)
        self._rows = arrived + 1 + len(self._recent)


def unsent(folder: pathlib.Path, start: dict[str, Any], rows: list[Row]) -> list[Row]:
    """Leave out the rows up to the last one that the service has. W&B uploads rows in order."""
    names = {"name": start["id"], "entity": start["owner"], "project": _project(folder, start["project"])}
    try:
        reply: dict[str, Any] = wandb.Api()._service_api.execute_graphql(_LAST_ROW, names)
    finally:
        _end_service()
    run = (reply.get("model") or {}).get("bucket") or {}
    tail = json.loads(run.get("historyTail") or "[]")
    last = json.loads(tail[-1]).get(_DIGEST) if tail else None
    return next((rows[at + 1 :] for at, row in enumerate(rows) if _digest(folder, row) == last), rows)


def _digest(folder: pathlib.Path, row: Row) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([folder.name, row]).encode())


def _project(folder: pathlib.Path, given: str | None) -> str | None:
    noted = folder / _PROJECT_FILE
    return given or (noted.read_text() if noted.exists() else None) or None


def _end_service() -> None:
    with contextlib.suppress(*_SERVICE_GONE, SystemExit):  # it exits if the service ended badly
        wandb.teardown()
