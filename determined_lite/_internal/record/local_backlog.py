"""What one rank has waiting for the bucket, and the warnings that show it during an outage."""

import logging
import math
import time
from collections.abc import Callable

import xxhash

from determined_lite._internal.record.log.run_state import AttemptEntry
from determined_lite._internal.storage.backlog_folder import BacklogFolder
from determined_lite._internal.storage.outages import WARNING_SECONDS
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

_WARNING_INTERVAL = 60.0


def attempt_id(store: ObjectStore, run: str, attempt: AttemptEntry) -> str:
    """Names an attempt's local folders. A later run of the same name gets other ids."""
    return xxhash.xxh3_64_hexdigest(repr((store.url, run, attempt.number, attempt.started)).encode())


class LocalBacklog:
    """Until `use_folder`, and with folder storage, nothing waits and everything is stored at once."""

    def __init__(self, store: ObjectStore) -> None:
        self.folder: BacklogFolder | None = None
        self.spool = Spool(store, None)
        self.saves: Callable[[], list[int]] = list  # the size of this rank's part of each waiting save
        self.earlier: list[BacklogFolder] = []  # what the run's earlier attempts left on this machine
        self.last_outage = -math.inf  # when one was last seen, on the monotonic clock
        self._store = store
        self._is_waiting = False
        self._watching = Periodic("Watching the bucket", self._show, 1.0)
        self._away_since: float | None = None
        self._last_warning = 0.0

    def use_folder(self, attempt_id: str, rank: int) -> None:
        if self._store.outages:
            self.folder = BacklogFolder.of(self._store.temp_dir, attempt_id, f"rank-{rank}")
            self.spool = Spool(self._store, self.folder)

    def outlast_outages(self, *, shows_them: bool) -> None:
        """Keep this process's requests trying through an outage, until `close`."""
        if self._store.outages and not self._is_waiting:
            self._store.outages.begin_waiting()
            self._is_waiting = True
            if shows_them:
                self._watching.start()

    def close(self) -> None:
        self._watching.stop()
        if self._store.outages:
            self._store.outages.end_waiting()
        for folder in filter(None, [self.folder, *self.earlier]):
            folder.remove_if_empty()

    def remove_earlier(self) -> None:
        earlier, self.earlier = self.earlier, []
        for folder in earlier:
            folder.remove()

    def _show(self) -> None:
        outages, now = self._store.outages, time.monotonic()
        assert outages is not None
        away = outages.seconds_away
        if away >= WARNING_SECONDS:
            self.last_outage = now
            if self._away_since is None or now - self._last_warning >= _WARNING_INTERVAL:
                self._away_since, self._last_warning = self._away_since or now - away, now
                logger.warning(
                    "%s has been away for %.0f s (%s), and is still being tried. %s",
                    self._store.url,
                    now - self._away_since,
                    outages.cause,
                    self._describe(),
                )
        elif self._away_since is not None and not (away or self.saves()):
            logger.warning("%s is back after %.0f s. No save waits.", self._store.url, now - self._away_since)
            self._away_since = None

    def _describe(self) -> str:
        saves = self.saves()
        if self.folder is None or not (saves or self.spool.size):
            return "No save waits."
        return (
            f"Waiting in {self.folder.path}: {len(saves)} save(s) of {sum(saves) / 1e6:,.1f} MB in all, and "
            f"{self.spool.size / 1e3:,.0f} kB of metrics."
        )
