"""Lets a supervisor tell the hooks about a training process that has died or hangs.

The chief keeps a file in the supervisor's private folder. It lists the hooks and any outcome they received.
"""

import contextlib
import json
import logging
import os
import pathlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite._internal.hooks import attached
from determined_lite._internal.hooks.base import Alert, End, Hook, Position
from determined_lite._internal.hooks.mailbox import Mailbox
from determined_lite._internal.hooks.run import HookedRun, Link
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

_VARIABLE = "DET_LITE_HOOK_BRIEFING"


class StateFile:
    """The chief's side. Without a supervisor it does nothing."""

    def __init__(self) -> None:
        self._path = os.environ.get(_VARIABLE)
        self._lock = threading.Lock()

    def write(self, hooks: Sequence[Hook], run: HookedRun, at: Position, told: str | None) -> None:
        """`told` is the outcome that the hooks have received, if any."""
        if not self._path:
            return
        specs = [spec for hook in hooks if (spec := hook._for_supervisor())]
        state = {"hooks": specs, "name": run.name, "attempt": run.attempt, "links": run.links}
        with self._lock, contextlib.suppress(OSError):
            # Only the owner may read the file, because it can hold a webhook's URL.
            private = os.open(f"{self._path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(private, "w") as file:
                json.dump({**state, "at": at, "told": told}, file)
            os.replace(f"{self._path}.new", self._path)


class Relay:
    """The supervisor's side, for one start of its child."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        child_environment: Mapping[str, str],
        run: str | None,
    ) -> None:
        self._path = pathlib.Path(folder, f"hooks-{os.urandom(4).hex()}.json")
        self._child_environment = child_environment
        self._run = run
        self.environment = {_VARIABLE: str(self._path)}

    def alert(self, title: str, description: str) -> None:
        """Tell the hooks of a chief that cannot run. It never raises."""
        try:
            state = json.loads(self._path.read_text())
            hooks = [attached.build(*spec) for spec in state["hooks"]]
            run, at = self._described(state)
            for hook in hooks:
                hook.run = run
                hook._alert_at_once(Alert(at, title, description, "error"))
        except FileNotFoundError:
            pass  # It has no hooks.
        except Exception as error:
            logger.warning("The hooks could not be alerted: %s", error)

    def _described(self, state: Mapping[str, Any]) -> tuple[HookedRun, Position]:
        links = {name: Link(*link) for name, link in state.get("links", {}).items()}
        run = HookedRun(state.get("name", self._run or "unnamed"), state.get("attempt", 0), {}, links)
        return run, Position(*state.get("at", [0]))._replace(time=time.time())

    def report(self, outcome: str, reason: str | None) -> None:
        """Tell the hooks how the child ended, unless they know. It never raises or waits for long."""
        try:
            self._report(outcome, reason and secrets.mask_text(reason))
        except Exception as error:
            logger.warning("The hooks could not be told how the process ended: %s", error)

    def _report(self, outcome: str, reason: str | None) -> None:
        if self._path.exists():
            state = json.loads(self._path.read_text())
            self._path.unlink()
            # A chief that is stopped because another rank died reports a preemption, so correct that.
            if state["told"] is not None and (outcome != "failed" or state["told"] == "failed"):
                return
            hooks = [attached.build(*spec) for spec in state["hooks"]]
        elif outcome == "failed":
            # The script failed before core.init(), so only the launcher's own hooks are known.
            state = {}
            hooks = [hook for hook in attached.requested(self._child_environment) if hook._for_supervisor()]
        else:
            return
        run, at = self._described(state)
        mailboxes = []
        for hook in hooks:
            try:
                hook.check()
                hook.run = run
                hook.attach()
            except Exception as error:
                logger.warning("The %s hook cannot be told of the end: %s", type(hook).__name__, error)
                continue
            mailboxes.append(Mailbox(hook))
            mailboxes[-1].post_end(End(at, outcome, reason))
        for mailbox in mailboxes:
            mailbox.wait()
