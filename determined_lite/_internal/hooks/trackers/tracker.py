"""What the W&B and Comet hooks share: one tracker run for all attempts, online or for a later upload."""

import abc
import logging
import os
import pathlib
import sys
from typing import Any, ClassVar

from determined_lite._internal.hooks import client_process, settings
from determined_lite._internal.hooks.attached import OFFLINE_VARIABLE
from determined_lite._internal.hooks.base import Checkpoint, End, Hook, Metrics, Position, Start
from determined_lite._internal.hooks.client_process import ClientProcess
from determined_lite._internal.hooks.trackers import media, sync
from determined_lite._internal.media.files import with_items
from determined_lite._internal.record import forks, history, trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import default_folder
from determined_lite._internal.util import secrets
from determined_lite.constants import TRAINING

logger = logging.getLogger(__name__)

_MODES = ("online", "offline", "disabled")
_INHERITED_AT_ONCE = 1000


class Tracker(Hook, abc.ABC):
    exit_timeout = 10.0

    _tracker: ClassVar[str]  # also the name of its extra
    _module: ClassVar[str]
    _variables: ClassVar[dict[str, str]]  # where the client library looks for each setting
    # Where it looks for an API key: variables, the usual one first, and files.
    _key_variables: ClassVar[tuple[str, ...]]
    _key_files: ClassVar[tuple[str, ...]]

    def __init__(self, mode: str | None, dir: str | os.PathLike[str] | None, **given: str | None) -> None:
        if mode is not None:
            settings.check_choice("mode", mode, _MODES)
        self._given = {**given, "mode": mode, "dir": None if dir is None else os.fspath(dir)}

    @abc.abstractmethod
    def _default_mode(self) -> str: ...

    def _setting(self, name: str) -> str | None:
        return self._given[name] or os.environ.get(self._variables.get(name, "")) or None

    def check(self) -> None:
        self._mode = self._given["mode"] or self._default_mode()
        if self._mode == "disabled":
            return
        if os.environ.get(OFFLINE_VARIABLE, "").lower() not in ("", "0", "false"):
            self._mode = "offline"
        settings.check_installed(self, self._module, self._tracker)
        keys = [os.environ.get(name) for name in self._key_variables]
        keys += [path for path in self._key_files if os.path.isfile(os.path.expanduser(path))]
        if self._mode == "online" and not any(keys):
            raise ValueError(
                f"The {self._title} hook has no API key. Set {self._key_variables[0]}, run "
                f'`{self._tracker} login`, or pass mode="offline" and upload later with `det-lite sync`.'
            )
        self._wanted = {name: value for name in ("id", "project", "owner") if (value := self._setting(name))}
        if "id" in self._wanted:
            trackers.check_id(self._tracker, self._wanted["id"])

    def _check_run(self, name: str, log: RunLog) -> None:
        if self._mode != "disabled":
            trackers.check_adoption(log, name, self._tracker, self._wanted)

    def attach(self) -> None:
        self._client: ClientProcess | None = None
        if self._mode == "disabled":
            return
        run, log = self.run, self._log
        self._place = {"id": os.urandom(16).hex(), **trackers.recorded(log, self._tracker), **self._wanted}
        tracker_id = self._place.pop("id")
        trackers.adopt(log, run.name, self._tracker, tracker_id, **self._place)

        self._folder, self._upload = self._new_folder(tracker_id)
        self._journal: pathlib.Path | None = self._folder / client_process.JOURNAL
        self._rows: list[tuple[int, dict[str, Any]]] = []
        self._config_sent: dict[str, str] = {}
        self._started = self._noted = False
        self._client = ClientProcess(self._tracker, self._folder, offline=self._mode == "offline")

    def _new_folder(self, tracker_id: str) -> tuple[pathlib.Path, sync.Upload]:
        """A folder is never reused, because its marker files would make this attempt look uploaded."""
        base = self._setting("dir")
        upload = sync.Upload(self.run.name, self.run.attempt, self._tracker, tracker_id, None)
        while True:
            in_storage = None if base else self._log.store.local_path(upload.place)
            folder = in_storage or pathlib.Path(base or default_folder(), upload.place).absolute()
            if not os.path.lexists(folder):
                folder.mkdir(parents=True)
                return folder, upload._replace(folder=None if in_storage else str(folder))
            upload = upload._replace(suffix=f".{os.urandom(4).hex()}")

    @property
    def _log(self) -> RunLog:
        assert self.run._log is not None
        return self.run._log

    @property
    def _title(self) -> str:
        return trackers.TITLES[self._tracker]

    def on_start(self, start: Start) -> None:
        if self._client is None:
            return
        self._started = True
        self._send(
            "start",
            id=self._upload.id,
            owner=self._place.get("owner"),
            project=self._place.get("project"),
            name=self._name(),
            config=self.run.hparams,
            arguments=secrets.mask_arguments(sys.argv),
        )
        earlier = self._log.state.about.get("links", {}).get(self._title, {})
        try:
            self._note_upload()
        finally:
            self.run.publish(self._title, earlier.get("url"), self._upload.id)
        self._send_inherited()

    def _name(self) -> str:
        """A tracker cannot take values back, so the legend of its charts has to tell of a rewind."""
        name, rewinds = self._setting("name") or self.run.name, self._log.state.rewinds
        return f"{name} (rewound to step {rewinds[-1].step})" if rewinds else name

    def _send_inherited(self) -> None:
        """Begin a fork's curves with its parent's. The journal keeps them if the tracker is out of reach."""
        about, note = self._log.state.about, f"{self._tracker} has the parent's metrics"
        if not about.get("fork") or about.get("hooks", {}).get(note):
            return
        for row in with_items(self._log.store, self._log.name, forks.inherited_rows(self._log)):
            if row.group == history.MEDIA:
                self._on_media(row)
            elif not history.is_profiler_row(row):
                self._add_report(row.group, row.steps_completed, row.metrics)
            if len(self._rows) >= _INHERITED_AT_ONCE:
                self._send_rows()
        self._send_rows()
        trackers.remember(self._log, "hooks", {note: True})

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._note_upload()

    def _note_upload(self) -> None:
        """`det-lite sync` finds attempts by this note, so writing it is repeated until it succeeds."""
        if self._client is not None and self._started and self._journal and not self._noted:
            sync.add(self._log.store, self._upload)
            self._noted = True

    def on_metrics(self, report: Metrics) -> None:
        self._add_report(report.group, report.steps_completed, report.metrics)

    def _on_media(self, row: history.MetricRow) -> None:
        if self._client is not None:
            # Each gets a row of its own, so that one which the service rejects takes no other value with it.
            self._send_rows()
            values = media.write(self._folder, row)
            self._send("log", rows=[(row.steps_completed, {name: it}) for name, it in values.items()])

    def _add_report(self, group: str, step: int, metrics: dict[str, Any]) -> None:
        prefix = "" if group == TRAINING else f"{group}/"
        self._add(step, {prefix + name: value for name, value in metrics.items()})

    def _send_rows(self) -> None:
        if rows := self._rows:
            self._rows = []
            self._send("log", rows=rows)

    def on_progress(self, at: Position) -> None:
        values = {"progress/fraction": at.progress, "progress/epoch": at.epoch, "progress/tokens": at.tokens}
        self._add(
            at.steps_completed or 0, {name: value for name, value in values.items() if value is not None}
        )

    def _add(self, step: int, values: dict[str, Any]) -> None:
        if self._client is None:
            return
        if self._rows and self._rows[-1][0] == step and self._rows[-1][1].keys().isdisjoint(values):
            self._rows[-1][1].update(values)
        else:
            self._rows.append((step, values))

    def on_tick(self) -> None:
        if self._client is None or not self._started:
            return
        self._send_rows()
        if (config := self._added_config()) != self._config_sent:
            self._config_sent = config
            self._send("configure", config=config)
        self._handle_replies(self._client.receive())

    def on_end(self, end: End) -> None:
        if self._client is None:
            return
        try:
            if self._started:
                self.on_tick()
                self._send("finish", outcome=end.outcome)
                self._note_upload()
        finally:
            self._handle_replies(self._client.close(self.exit_timeout * 0.9))
        if not self._client.ended:
            logger.warning("%s needs longer, and finishes in a process of its own.", self._title)
        elif self._started and self._journal:
            logger.warning("To upload this attempt to %s: %s", self._title, sync.command(self._log.store.url))

    def _added_config(self) -> dict[str, str]:
        rewinds = (f"to step {it.step} after attempt {it.after_attempt}" for it in self._log.state.rewinds)
        config: dict[str, str | None] = {"det_lite_rewinds": ", ".join(rewinds)}
        if beaker := self.run.links.get("Beaker"):
            config |= {"beaker_experiment_url": beaker.url, "beaker_experiment_id": beaker.id}
        if slurm := self.run.links.get("Slurm job"):
            config["slurm_job_id"] = slurm.id
        return {name: value for name, value in config.items() if value}

    def _send(self, method: str, **arguments: Any) -> None:
        assert self._client is not None
        line = ClientProcess.encode(method, **arguments)
        try:
            if self._journal:
                with self._journal.open("ab") as journal:
                    journal.write(line)
        finally:
            self._client.send(line)

    def _handle_replies(self, replies: list[dict[str, Any]]) -> None:
        for item in replies:
            if "problem" in item:
                logger.warning(
                    "%s failed, and training goes on: %s. See %s.",
                    self._title,
                    item["problem"].rstrip("."),
                    self._folder / client_process.CLIENT_LOG,
                )
            elif self._journal:  # it is online
                self._journal.unlink(missing_ok=True)
                self._journal = None
                self.run.publish(self._title, item["url"], self._upload.id)
                logger.info("%s: %s", self._title, item["url"])
                sync.remove(self._log.store, self._upload)
