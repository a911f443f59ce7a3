"""Keeps an overview of every run current, with few requests.

A run that is not live can only change through its log, which two requests show. In a folder each poll checks
every run. In a bucket it checks the live ones, and a few of the others.
"""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import xxhash

from determined_lite import errors
from determined_lite._internal.query.experiments import Experiment
from determined_lite._internal.query.overview import Overview, overview, state_of
from determined_lite._internal.query.watching.confinement import confined
from determined_lite._internal.query.watching.damage import collected_warnings, repeat_warnings
from determined_lite._internal.record.damage.salvage import read_log
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import check_name
from determined_lite._internal.util import secrets

Item = TypeVar("Item")

# A slow poll goes on in the background, and its callers get what has been read so far.
_PATIENCE_SECONDS = 0.3
_UNANSWERED_SECONDS = 3.0
_IDLE_RUNS_PER_POLL = 3
# An idle run in a bucket is due after a tenth of the time for which it has been idle, within these limits.
_IDLE_SECONDS = (15.0, 600.0)
_DAMAGED_SECONDS = 30.0


class Watched(NamedTuple):
    """A run as it was last read. Threads share its log, so only a `copied()` one may be refreshed."""

    log: RunLog
    overview: Overview
    last_entry: int  # a digest, which shows it if the storage has been emptied and the name used again
    warnings: list[str]

    @property
    def revision(self) -> str:
        """A text that changes when the log, the heartbeat or the state does."""
        return f"{self.last_entry:x} {self.overview.updated} {self.overview.state} {len(self.warnings)}"


class Table(NamedTuple):
    runs: list[Watched]
    unreadable: dict[str, str]  # why, by name
    is_loading: bool  # some runs have not been read yet
    error: str | None  # why the storage cannot be read


class _Known(NamedTuple):
    checked: float  # on the monotonic clock
    run: Watched | None = None
    error: str | None = None  # Without either, the name has no run, or no longer has one.


class RunWatcher:
    """Any thread may use it. It makes requests only when it is asked."""

    def __init__(self, storage: object) -> None:
        self.store = confined(open_store(storage))
        self._is_folder = self.store.local_root is not None
        self.poll_seconds = 2.0 if self._is_folder else 5.0
        self._known: dict[str, _Known] = {}
        self._experiments: dict[str, tuple[float, Experiment]] = {}
        self._lock = threading.Lock()
        self._polling: threading.Thread | None = None
        self._polled = self._outdated = -math.inf
        self.is_loading = True
        self._error: str | None = None

    def poll(self, *, everything: bool = False) -> threading.Thread:
        """Begin to check for changes, unless that is going on or has just been done."""
        with self._lock:
            now = time.monotonic()
            if everything:
                self._outdated = now
            is_due = now - self._polled > 0.8 * self.poll_seconds or self._polled <= self._outdated
            if self._polling is None or (is_due and not self._polling.is_alive()):
                self._polled = now + 1e-6
                self._polling = threading.Thread(target=self._poll, name="det-lite: watching", daemon=True)
                self._polling.start()
            return self._polling

    def table(self) -> Table:
        self.poll().join(_PATIENCE_SECONDS)
        error, outages, is_loading = self._error, self.store.outages, self.is_loading
        if outages and outages.seconds_away > _UNANSWERED_SECONDS:
            error = error or f"{self.store.url} does not answer: {outages.cause}"
        unreadable = {name: it.error for name, it in self._known.copy().items() if it.error}
        return Table(self.runs(), unreadable, is_loading, error and secrets.mask_text(error))

    def runs(self) -> list[Watched]:
        """Those that have been read so far. This makes no request."""
        return [it.run for it in self._known.copy().values() if it.run]

    def experiment(self, name: str) -> Experiment:
        # If its first trial has changed, the storage has been emptied and the name used again.
        began = min((it.overview.started for it in self.runs() if it.overview.experiment == name), default=0)
        if not began or self._experiments.get(name, (0,))[0] != began:
            self._experiments[name] = began, Experiment(self.store, name)
        return self._experiments[name][1]

    def of_each(
        self, names: Sequence[str], read: Callable[[Watched], Iterable[Item]]
    ) -> tuple[list[Item], list[str]]:
        """What `read` finds in these runs, and the warnings. An unreadable run gives only a warning."""

        def attempt(name: str) -> tuple[list[Item], list[str]]:
            with collected_warnings() as warnings:
                try:
                    return [*read(self.run(name))], warnings
                except (*lookup.UNREADABLE, errors.RunNotFound) as error:
                    return [], [str(error)]

        results = lookup.for_each(self.store, attempt, [*dict.fromkeys(names)])
        return [it for found, _ in results for it in found], [it for _, texts in results for it in texts]

    def run(self, name: str, *, max_age: float = math.inf) -> Watched:
        """The run with exactly this name, read again if that was last done over `max_age` seconds ago."""
        known = self._known.get(check_name(name, "run name"))
        if known is None or known.run is None or time.monotonic() - known.checked >= max_age:
            known = self._check(name)
        if known.error:
            raise errors.RecordCorrupt(known.error)
        if known.run is None:
            raise errors.RunNotFound(f"There is no run {name!r} in {self.store.url}.")
        return known.run

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[RunLog]:
        """A run's current log. What the block appends shows at once."""
        yield lookup.open_for_writing(self.store, self.run(name, max_age=0).log.name)
        self._check(name)

    def _poll(self) -> None:
        try:
            names = lookup.run_names(self.store)
            for name in self._known.copy().keys() - {*names}:
                self._known.pop(name, None)
            self.is_loading |= sum(name not in self._known for name in names) > _IDLE_RUNS_PER_POLL
            lookup.for_each(self.store, self._check, self._due(names))
            self._error, self.is_loading = None, False
        except errors.Error as error:
            self._error = str(error)

    def _due(self, names: list[str]) -> list[str]:
        now, (shortest, longest) = time.monotonic(), _IDLE_SECONDS

        def lateness(name: str) -> float:
            known = self._known.get(name)
            if known is None or known.checked <= self._outdated or self._is_folder:
                return math.inf
            if known.run and known.run.overview.state == "running":
                return math.inf
            idle = time.time() - known.run.overview.updated if known.run else 0
            return (now - known.checked) / min(max(idle / 10, shortest), longest)

        late = sorted(((lateness(name), name) for name in names), reverse=True)
        idle = [name for share, name in late if 1 <= share < math.inf]
        return [name for share, name in late if share == math.inf] + idle[:_IDLE_RUNS_PER_POLL]

    def _check(self, name: str) -> _Known:
        now, before = time.monotonic(), self._known.get(name, _Known(-math.inf))
        is_damaged = before.error or (before.run and before.run.warnings)
        # A damaged run is opened anew from time to time, since it may have been repaired.
        reopens = is_damaged and (before.checked <= self._outdated or now - before.checked > _DAMAGED_SECONDS)
        if before.error and not reopens:
            return before
        try:
            run = self._read(name, None if reopens else before.run)
            known = _Known(before.checked if is_damaged and not reopens else now, run)
        except errors.RunNotFound:
            known = _Known(now)
        except Exception as error:  # Whatever is wrong with one run, the others are shown.
            if isinstance(error, errors.StorageError) and not self._is_folder:
                raise  # The other runs would only wait for the same outage.
            known = _Known(now, error=str(error) or repr(error))
        self._known[name] = known
        return known

    def _read(self, name: str, before: Watched | None) -> Watched:
        with collected_warnings() as warnings:
            if before and _last_entry(before.log) == before.last_entry:
                log, state = copied(before.log), before.overview.state
                log.refresh()
                is_idle = log.length == before.log.length and state != "running"
                if is_idle and (state != "lost" or state_of(log) == state):
                    return before
                repeat_warnings(before.warnings)
            else:
                log = read_log(self.store, name)
            return Watched(log, overview(name, log), _last_entry(log), warnings)


def copied(log: RunLog) -> RunLog:
    """A log that can be refreshed without changing this one. A replay changes only the state's containers."""
    own = copy.copy(log)
    own.lock, own.state = threading.RLock(), copy.copy(log.state)
    vars(own.state).update({name: copy.copy(value) for name, value in vars(log.state).items()})
    return own


def _last_entry(log: RunLog) -> int:
    try:
        return xxhash.xxh3_64_intdigest(log.store.get(log.files.entry(log.length - 1)))
    except errors.ObjectNotFound:
        return 0
