"""Which evaluators follow a run, and the checkpoint that each of them is reading.

The log has both, so taking a checkpoint and deleting it cannot both succeed. A heartbeat outside the log
shows whether an evaluator is still alive.
"""

import contextlib
import math
import os
import time
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import RENEWALS_PER_LEASE, LeaseWatcher, configured_lease
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.util.background import Periodic


class Evaluator(NamedTuple):
    name: str
    reading: str | None  # a checkpoint's id; it has dealt with those that were committed before


def _heartbeat_key(run: str, key: str) -> str:
    return f"{layout.evaluators(run)}/{key}.json"


class EvaluatorWatch:
    """Tells the live evaluators of a run from the dead. It makes no request unless the log lists one."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._watchers: dict[str, LeaseWatcher] = {}
        self._dead: set[str] = set()
        self._at_start = set(log.state.about.get("evaluators", ()))

    def live(self) -> list[Evaluator]:
        return [Evaluator(it["name"], it["reading"]) for it in self.live_entries().values()]

    def presumed_live(self) -> list[Evaluator]:
        """Those that were not dead at the last look. This never makes a request."""
        listed = self._log.state.about.get("evaluators", {})
        return [Evaluator(it["name"], it["reading"]) for key, it in listed.items() if key not in self._dead]

    def live_entries(self) -> dict[str, dict[str, Any]]:
        listed = self._log.state.about.get("evaluators", {})
        self._dead = {key for key, entry in listed.items() if not self._is_alive(key, entry)}
        return {key: entry for key, entry in listed.items() if key not in self._dead}

    def _is_alive(self, key: str, entry: dict[str, Any]) -> bool:
        holder = Holder.stored(entry["holder"])
        if (is_running := holder.is_running_here()) is not None:
            return is_running
        if key not in self._watchers:
            earlier = self._first_look(key) if key in self._at_start else None
            self._watchers[key] = LeaseWatcher(holder, 2 * entry["lease"], lambda: self._beat(key), earlier)
        return self._watchers[key].poll(interval=0) is not False

    def _first_look(self, key: str) -> tuple[float | None, float]:
        """At first there is only the other machine's clock to go by. After that, only changes count."""
        beat = self._beat(key)
        age = max(time.time() - beat, 0) if beat else math.inf
        return beat, time.monotonic() - age

    def _beat(self, key: str) -> float | None:
        heartbeat = None
        if lookup.is_name(key):
            with contextlib.suppress(*lookup.UNREADABLE):
                heartbeat = codec.read(self._log.store, _heartbeat_key(self._log.name, key), shapes.HEARTBEAT)
        return heartbeat["time"] if heartbeat else None


class EvaluatorLease:
    """This evaluator's hold on a checkpoint, renewed by a heartbeat. It begins with the first `take`."""

    def __init__(self, log: RunLog, name: str) -> None:
        self._log = log
        self._key = os.urandom(8).hex()
        self._pid = os.getpid()
        lease = configured_lease()
        self._entry = {"name": name, "holder": Holder.current()._asdict(), "lease": lease}
        self._others = EvaluatorWatch(log)
        self._beating = Periodic("Writing the evaluator's heartbeat", self._beat, lease / RENEWALS_PER_LEASE)
        self._has_begun = False

    def take(self, uuid: str | None) -> None:
        """Hold this checkpoint in place of the last. Afterwards, check that the run still has it."""
        if not self._has_begun:
            self._log.check_complete()
            self._beat()
            self._beating.start()
            self._has_begun = True

        def change(state: RunState) -> dict[str, Any]:
            if uuid is not None and uuid not in state.checkpoints:
                return {}
            return {"evaluators": {**self._live_others(state), self._key: {**self._entry, "reading": uuid}}}

        self._log.refresh()
        self._log.change_run(change)

    def _live_others(self, state: RunState) -> dict[str, Any]:
        live = self._others.live_entries()
        for key in filter(lookup.is_name, state.about.get("evaluators", {}).keys() - {self._key, *live}):
            self._log.store.delete(_heartbeat_key(self._log.name, key))
        return live

    def leave(self) -> None:
        """If this fails, the hold ends with the lease."""
        if not self._has_begun or os.getpid() != self._pid:
            return
        self._beating.stop()

        def change(state: RunState) -> dict[str, Any]:
            listed = state.about.get("evaluators", {})
            others = {key: entry for key, entry in listed.items() if key != self._key}
            return {"evaluators": others} if self._key in listed else {}

        with contextlib.suppress(errors.Error):
            self._log.refresh()
            self._log.change_run(change)
        with contextlib.suppress(errors.Error):
            self._log.store.delete(_heartbeat_key(self._log.name, self._key))

    def _beat(self) -> None:
        self._log.store.rewrite(
            _heartbeat_key(self._log.name, self._key), codec.encode({"time": time.time()})
        )
