"""Progress in a Beaker workload's description, and its configuration among the results."""

import json
import logging
import math
import os
import pathlib
import time
import urllib.parse
from typing import Any

from determined_lite._internal.hooks import settings
from determined_lite._internal.hooks.base import End, Hook, Metrics, Position, Start
from determined_lite._internal.hooks.client_process import ClientProcess
from determined_lite._internal.record import provenance, trackers
from determined_lite._internal.record.runs import hparams
from determined_lite._internal.schedulers import beaker

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 10.0


class Beaker(Hook):
    """Keeps the workload's description at `[progress, ETA] description link`. Needs the `beaker` extra.

    Args:
        experiment_id: The default is the job's own workload.
        update_interval: The least number of steps between updates, which are also 10 s apart.
        description: The default is the one that the workload has.
        enabled: By default, whether this is a Beaker batch job.
        config: What `config.json` holds, in any form that `hparams` may take. The default is the hparams.
        result_dir: Where `config.json` and `requirements.txt` go.
    """

    def __init__(
        self,
        experiment_id: str | None = None,
        update_interval: int | None = None,
        description: str | None = None,
        enabled: bool | None = None,
        config: Any = None,
        result_dir: str | os.PathLike[str] = "/results",
    ) -> None:
        settings.check_types(self, str, experiment_id=experiment_id, description=description)
        settings.check_types(self, int, update_interval=update_interval)
        settings.check_types(self, bool, enabled=enabled)
        if update_interval is not None and update_interval < 1:
            raise ValueError(f"update_interval is a number of steps, 1 or more, not {update_interval}")
        self._experiment_id = experiment_id
        self._interval = update_interval or 0
        self._description = description
        self._enabled = enabled
        self._config = None if config is None else hparams.for_record(hparams.to_dict(config))
        self._result_dir = pathlib.Path(result_dir)

    def check(self) -> None:
        self._workload = self._experiment_id or beaker.workload_id() or ""
        self._active = beaker.in_batch_job() if self._enabled is None else self._enabled
        if not self._active:
            return
        if not self._workload:
            raise ValueError("The Beaker hook is enabled outside a Beaker job, so it needs experiment_id=.")
        settings.check_installed(self, "beaker", "beaker")
        self._address, self._has_token = beaker.client_settings()
        if not self._has_token:
            problem = "The Beaker hook cannot update the description: give the job the secret BEAKER_TOKEN."
            if self._enabled:
                raise ValueError(problem)
            logger.warning("%s", problem)

    def attach(self) -> None:
        self._client: ClientProcess | None = None
        self._at = Position(time.time())
        self._first_progress: Position | None = None
        self._shown: tuple[str, str | None] | None = None
        self._shown_at = self._shown_step = -math.inf
        if not self._active:
            return
        self.run.publish("Beaker", f"{self._address}/ex/{urllib.parse.quote(self._workload)}", self._workload)
        if self._has_token:
            self._client = ClientProcess("beaker")
            self._client.send(
                ClientProcess.encode("start", workload=self._workload, description=self._description)
            )

    def _for_supervisor(self) -> tuple[str, dict[str, Any]] | None:
        arguments = {"experiment_id": self._experiment_id, "description": self._description}
        return "beaker", {**arguments, "enabled": self._enabled}

    def on_start(self, start: Start) -> None:
        self._at = start.at
        if not self._active:
            return
        config = self.run.hparams if self._config is None else self._config
        packages = "".join(
            f"{name}=={version}\n" for name, version in provenance.installed_packages().items()
        )
        try:
            self._result_dir.mkdir(parents=True, exist_ok=True)
            (self._result_dir / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            (self._result_dir / "requirements.txt").write_text(packages)
        except OSError as error:
            logger.warning("The Beaker hook cannot write its results; set result_dir=: %s", error)

    def on_metrics(self, report: Metrics) -> None:
        self._at = self._at._replace(steps_completed=report.at.steps_completed)

    def on_progress(self, at: Position) -> None:
        self._at = at
        self._first_progress = self._first_progress or at

    def on_tick(self) -> None:
        if self._client is None:
            return
        self._handle_replies(self._client.receive())
        step = self._at.steps_completed
        shown = (status(self._first_progress, self._at), self._link())
        too_few_steps = self._interval and (step or 0) < self._shown_step + self._interval
        if (
            too_few_steps
            or shown == self._shown
            or time.monotonic() < self._shown_at + _SECONDS_BETWEEN_UPDATES
        ):
            return
        self._shown, self._shown_at, self._shown_step = shown, time.monotonic(), step or 0
        self._client.send(ClientProcess.encode("describe", status=shown[0], link=shown[1]))

    def on_end(self, end: End) -> None:
        if self._client is None:
            return
        reached = status(None, end.at)
        text = (
            end.outcome
            if end.outcome == "completed" or reached == "running"
            else f"{end.outcome} at {reached}"
        )
        self._client.send(ClientProcess.encode("finish", outcome=end.outcome, status=text, link=self._link()))
        self._handle_replies(self._client.close(self.exit_timeout * 0.9))

    def _link(self) -> str | None:
        links = (self.run.links.get(title) for title in trackers.TITLES.values())
        return next((link.url for link in links if link and link.url), None)

    def _handle_replies(self, replies: list[dict[str, Any]]) -> None:
        for item in replies:
            logger.warning("Beaker's description could not be updated: %s", item["problem"])


def status(first: Position | None, now: Position) -> str:
    """The ETA uses only the progress since `first`, because earlier attempts may have run at other speeds."""
    if now.progress is None:
        return "running" if now.steps_completed is None else f"step {now.steps_completed:,}"
    text = f"{math.floor(round(now.progress * 100, 6))}%"
    if first is None or first.progress is None or now.progress <= first.progress:
        return text
    seconds = (now.time - first.time) / (now.progress - first.progress) * (1 - now.progress)
    return f"{text}, ETA {_duration(max(round(seconds), 0))}"


def _duration(seconds: int) -> str:
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours}h" if days else f"{hours}h {minutes}m"
    return f"{minutes}m" if minutes else f"{seconds}s"
