"""Summaries of a command's runs, so that a start opens only the logs of those that it may continue.

The index is a cache, and a run is only ever claimed on what its log says. A summary stays valid until
`RunLog` stores a notice that the run has a newer attempt or identity.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log import checks, codec, shapes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.record.runs.hparams import differences
from determined_lite._internal.record.runs.identity import FileDigests, has_lost, stored_identity
from determined_lite._internal.storage.store import ObjectStore


class Summary(NamedTuple):
    """What a log said when it was read. An attempt that was live then may have saved or completed since."""

    name: str
    length: int  # of the log
    started: float = 0  # this and `holder` describe the last attempt
    holder: dict[str, Any] | None = None  # None if the run has been removed
    completed: bool = False
    may_resume: bool = False  # it has a checkpoint, or may yet get one
    sweep: dict[str, Any] | None = None
    files: dict[str, str] | None = None  # this and `hparams` are left out once the run has completed
    hparams: dict[str, Any] | None = None

    @classmethod
    def of(cls, log: RunLog) -> "Summary":
        state = log.state
        if not state.attempts:
            return cls(log.name, log.length)
        last, about = state.attempts[-1], state.about
        may_resume = state.can_resume or not last.end
        # The first release stored no sweep, but it ran all jobs of one in the same process.
        sweep = about.get("sweep") or {"id": Holder.stored(state.attempts[0].holder).process_id}
        summary = cls(log.name, log.length, last.started, last.holder, state.completed, may_resume, sweep)
        if state.completed:
            return summary
        files = stored.files if (stored := stored_identity(state)) else {}
        return summary._replace(files=files, hparams=None if has_lost(state, "hparams") else about["hparams"])


class CommandRuns:
    """The runs whose generated names begin with `prefix`, or with the prefix that an earlier release made."""

    def __init__(
        self,
        store: ObjectStore,
        prefix: str,
        earlier_prefix: str | None = None,
        *,
        exclusive: bool = True,
        may_skip: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """A log that cannot be read is an error, unless `may_skip` accepts its name."""
        self.names_in_store = list(store.list_names(layout.RUNS))
        self._store = store
        self._exclusive = exclusive
        self._key = f"{layout.index(prefix)}/summaries.json"
        self._prefixes = {prefix, earlier_prefix or prefix}
        self._logs: dict[str, RunLog] = {}
        self.names = [name for name in self.names_in_store if layout.command_prefix(name) in self._prefixes]
        self._stored = self._read()
        notices = self._read_notices() if self._stored else {}
        self._summaries = {
            name: summary
            for name in self.names
            if (summary := self._stored.get(name)) and notices.get(name, 0) < summary.length
        }

        def summarise(name: str) -> None:
            try:
                self.open(name)
            except lookup.UNREADABLE:
                if not may_skip(name):
                    raise

        lookup.for_each(store, summarise, [name for name in self.names if name not in self._summaries])

    @property
    def summaries(self) -> list[Summary]:
        """One for each run, the most recently started first."""
        begun = (summary for summary in self._summaries.values() if summary.holder)
        return sorted(begun, key=lambda summary: summary.started, reverse=True)

    def open(self, name: str) -> RunLog:
        if name not in self._logs:
            self._logs[name] = log = RunLog(self._store, name, exclusive=self._exclusive)
            self._summaries[name] = Summary.of(log)
        return self._logs[name]

    def unfinished(self, hparams: dict[str, Any] | None, files: FileDigests | None) -> Iterator[RunLog]:
        """Open the unfinished runs, newest first. Leave out those known to have other hparams or files."""
        for summary in self.summaries:
            if not summary.completed and summary.hparams is None:
                raise errors.RecordCorrupt(
                    f"Run {summary.name!r} has lost its hparams, so it may or may not be this one. Continue "
                    f'it with DET_LITE_RUN={summary.name}, or start a new run with resume="never".'
                )
            if summary.completed or (hparams is not None and differences(summary.hparams or {}, hparams)):
                continue
            if files and files.changed(summary.files or {}):
                continue
            if (log := self.open(summary.name)).state.attempts and not log.state.completed:
                yield log

    def of_earlier_starts(self, holder: Holder) -> list[RunLog]:
        """Open the runs that the holder's job had before the scheduler restarted it, oldest first."""
        own = [run.name for run in self.summaries if holder.is_restart_of(Holder.stored(run.holder or {}))]
        return [log for name in reversed(own) if (log := self.open(name)).state.attempts]

    def left_unfinished(self) -> str | None:
        """The latest run, if it is unfinished and has checkpoints."""
        for summary in self.summaries[:1]:
            if not summary.completed and (state := self.open(summary.name).state).checkpoints:
                return None if state.completed else summary.name
        return None

    def next_name(self, prefix: str) -> str:
        """A name that no run has had."""
        used = (serial(name) for name in self.names if name.startswith(prefix))
        return f"{prefix}{max(used, default=0) + 1}"

    def save(self) -> None:
        """Store the summaries for the next start. If two starts race, the loser's are made again."""
        if self._summaries != self._stored:
            with contextlib.suppress(errors.StorageError):
                document = {"runs": list(self._summaries.values())}
                self._store.put(self._key, codec.encode(document))

    def _read(self) -> dict[str, Summary]:
        try:
            with codec.interpreting(self._store, self._key):
                rows = (codec.read(self._store, self._key) or {"runs": []})["runs"]
                summaries = [checks.row(Summary, row, shapes.RUN_SUMMARY) for row in rows]
        except lookup.UNREADABLE:
            return {}
        return {summary.name: summary for summary in summaries}

    def _read_notices(self) -> dict[str, int]:
        """For each run, the number of the last entry that changed its attempt or identity."""
        newest: dict[str, int] = {}
        folders = (self._store.list_names(layout.index(prefix)) for prefix in self._prefixes)
        for notice in itertools.chain.from_iterable(folders):
            name, _, number = notice.rpartition(".")
            if number.isdecimal():
                newest[name] = max(int(number), newest.get(name, 0))
        return newest


def serial(name: str) -> int:
    tail = name.rpartition("-")[2]
    return int(tail) if tail.isdecimal() else 0
