"""Messages through a Slack incoming webhook."""

import json
import logging
import math
import os
import time
import urllib.parse
from typing import Any

from determined_lite._internal.hooks import settings, slack_text
from determined_lite._internal.hooks.base import Alert, Checkpoint, End, Hook, Position, Start
from determined_lite._internal.util import secrets
from determined_lite._internal.util.retry import Backoff

logger = logging.getLogger(__name__)

_LEVELS = ("all", "end_only", "failure_only", "none")

# In seconds.
_BATCH_DELAY = 1.0  # so that a burst of events, and other hooks' links, go in one message
_BETWEEN_ROUTINE_MESSAGES = 10.0
_REQUEST_TIMEOUT = 3.0
_BACKOFF = Backoff(first=0.5, longest=60.0)

_MAX_PENDING = 10_000


class Slack(Hook):
    """Posts to a Slack channel.

    Args:
        name: What messages call the run. The default is the run's name.
        notifications: "all"; "end_only", however the attempt ends; "failure_only"; or "none".
            An alert of level "error" is sent at all levels but "none".
        webhook_url: The default is `SLACK_WEBHOOK_URL`.
        enabled: With False, it does nothing and needs no URL.
    """

    def __init__(
        self,
        name: str | None = None,
        notifications: str = "end_only",
        webhook_url: str | None = None,
        enabled: bool = True,
    ) -> None:
        settings.check_types(self, str, name=name, webhook_url=webhook_url)
        settings.check_types(self, bool, enabled=enabled)
        settings.check_choice("notifications", notifications, _LEVELS)
        self._name = name
        self._level = notifications if enabled else "none"
        self._given_url = self._url = webhook_url or ""

    def check(self) -> None:
        self._url = (self._given_url or os.environ.get("SLACK_WEBHOOK_URL", "")).strip()
        if self._level == "none":
            return
        if not self._url:
            raise ValueError(
                "The Slack hook has no webhook. Set SLACK_WEBHOOK_URL, or pass webhook_url= or enabled=False."
            )
        if not _is_web_address(self._url):
            source = "webhook_url" if self._given_url else "SLACK_WEBHOOK_URL"
            raise ValueError(f"{source} is not a web address. Copy the whole https:// URL of the webhook.")

    def attach(self) -> None:
        self._pending: list[slack_text.Event] = []
        self._due = math.inf
        self._last_sent = -math.inf
        self._paused_until = 0.0
        self._failures = 0

    def _for_supervisor(self) -> tuple[str, dict[str, Any]] | None:
        return "slack", {"name": self._name, "notifications": self._level, "webhook_url": self._url}

    def _alert_at_once(self, alert: Alert) -> None:
        self.check()
        self.attach()
        self.on_alert(alert)
        if self._pending:
            self._send()

    def on_start(self, start: Start) -> None:
        self._add_routine(start)

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._add_routine(checkpoint)

    def on_epoch(self, at: Position) -> None:
        self._add_routine(at)

    def on_alert(self, alert: Alert) -> None:
        wanted = alert.level != "debug" if self._level == "all" else alert.level == "error"
        if wanted and self._level != "none":
            self._add(alert, not_before=0)

    def on_tick(self) -> None:
        if time.monotonic() >= max(self._due, self._paused_until):
            self._send()

    def on_end(self, end: End) -> None:
        if self._level in ("all", "end_only") or (self._level == "failure_only" and end.outcome == "failed"):
            self._pending.append(end)
        deadline = time.monotonic() + self.exit_timeout - 0.5
        if self._failures:
            self._paused_until = self._failures = 0  # Skip our backoff, but not a Retry-After from Slack.
        while self._pending:
            if self._paused_until > max(deadline, time.monotonic()):
                logger.warning("Slack could not be told how the run ended.")
                return
            time.sleep(max(self._paused_until - time.monotonic(), 0))
            self._send(timeout=min(max(deadline - time.monotonic(), 0.4), _REQUEST_TIMEOUT))

    def _add_routine(self, event: slack_text.Event) -> None:
        if self._level == "all":
            self._add(event, not_before=self._last_sent + _BETWEEN_ROUTINE_MESSAGES)

    def _add(self, event: slack_text.Event, not_before: float) -> None:
        self._pending.append(event)
        del self._pending[:-_MAX_PENDING]
        self._due = min(self._due, max(time.monotonic() + _BATCH_DELAY, not_before))

    def _send(self, timeout: float = _REQUEST_TIMEOUT) -> None:
        events = [self._without_url(event) for event in self._pending]
        text = slack_text.compose(self._name or self.run.name, self.run.attempt, events, self.run.links)
        status, reply, retry_after = _post(self._url, text, timeout)
        if status == 429:
            self._paused_until, self._failures = time.monotonic() + retry_after, 0
            return
        problem = self._hide_url(reply if status is None else f"{status} {reply}")
        if status is None or status >= 500:
            if not self._failures:
                logger.warning("Slack did not take a message, which will be tried again: %s", problem)
            self._failures += 1
            self._paused_until = time.monotonic() + _BACKOFF.delay(self._failures)
            return
        if not 200 <= status < 300:
            logger.warning("Slack refused a message: %s. Check the webhook's URL and its channel.", problem)
        self._pending, self._due, self._last_sent, self._failures = [], math.inf, time.monotonic(), 0

    def _without_url(self, event: slack_text.Event) -> slack_text.Event:
        texts = {
            name: self._hide_url(text) for name, text in event._asdict().items() if isinstance(text, str)
        }
        return event._replace(**texts)  # type: ignore[arg-type]

    def _hide_url(self, text: str) -> str:
        path = urllib.parse.urlsplit(self._url).path
        secret = path if len(path) > 8 else self._url
        return text.replace(secret, f"/{secrets.MASK}")


def _is_web_address(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        plain = url.isascii() and url.isprintable() and " " not in url and parts.port != 0
    except ValueError:
        return False
    return plain and parts.scheme in ("http", "https") and bool(parts.hostname)


def _post(url: str, text: str, timeout: float) -> tuple[int | None, str, float]:
    """The status (None if there was no answer), the reply or error, and the seconds of any Retry-After."""
    # We avoid requests, because urllib3 logs each URL at DEBUG level and this URL is the credential.
    import http.client
    import urllib.request

    opener = urllib.request.OpenerDirector()  # with no handlers for redirects or errors
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
    ):
        opener.add_handler(handler)
    body = json.dumps({"text": text, "unfurl_links": False, "unfurl_media": False}).encode()
    try:
        with opener.open(
            urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=timeout
        ) as reply:
            seconds = reply.headers.get("Retry-After", "").strip()
            pause = max(float(seconds), 0.1) if seconds.replace(".", "", 1).isdecimal() else 1.0
            first_line = reply.read(2000).decode(errors="replace").partition("\n")[0]
            return reply.status, first_line, pause
    except (OSError, http.client.HTTPException) as error:
        return None, f"{type(error).__name__}: {error}", 0
