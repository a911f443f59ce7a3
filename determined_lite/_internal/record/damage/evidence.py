"""What a run's other files say about entries that its log has lost. Everything is read on first use."""

import contextlib
import functools
import itertools
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import history, layout
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.lease import configured_lease
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.record.log.run_state import AttemptEntry, Commit, Point
from determined_lite._internal.record.manifest import Manifest, read_manifest
from determined_lite._internal.record.provenance import read_provenance
from determined_lite._internal.record.runs import heartbeat, lookup
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.values import is_number
from determined_lite.constants import TRAINING, VALIDATION

UNKNOWN = "unknown"
_HOLDER = {"pid_space": UNKNOWN, "pid": 1, "process_start": "", "job": None, "job_start": ""}


class Evidence:
    def __init__(self, store: ObjectStore, run: str) -> None:
        self._store = store
        self._run = run
        self._rows: dict[int, list[tuple[int, MetricRow]]] = {}
        self.attempts = max(LogFiles(store, layout.run(run)).numbers("attempts"), default=0)

    @functools.cached_property
    def manifests(self) -> dict[str, Manifest]:
        """The run's readable manifests. Finding them reads those of all runs."""

        def read(name: str) -> Manifest | None:
            with contextlib.suppress(*lookup.UNREADABLE, ValueError):
                return read_manifest(self._store, name.removesuffix(".json"))
            return None

        found = lookup.for_each(self._store, read, sorted(self._store.list_names(layout.MANIFESTS)))
        return {manifest.uuid: manifest for manifest in found if manifest and manifest.run == self._run}

    def stage(self, uuid: str) -> str | None:
        return self.manifests[uuid].stage if uuid in self.manifests else None

    def step(self, uuid: str) -> int | None:
        step = self.manifests[uuid].metadata.get("steps_completed")
        return step if type(step) is int and step >= 0 else None

    def is_whole(self, uuid: str) -> bool:
        """Whether it was fully written, and still has all its files. A resume verifies their content."""
        if self.stage(uuid) != "written":
            return False
        sizes = dict(self._store.list(uuid))
        files = (file for file in self.manifests[uuid].files if not file.path.endswith("/"))
        return all(sizes.get(f"{uuid}/{file.path}") == file.size for file in files)

    def provenance(self, attempt: int) -> dict[str, Any]:
        with contextlib.suppress(errors.RecordCorrupt):
            return read_provenance(self._store, self._run, attempt) or {}
        return {}

    def attempt(self, number: int) -> AttemptEntry:
        """An attempt continued from just before the first step that it reported."""
        rows, base = self._rows_of(number), None
        if (first := self.first_step(number)) is not None and (
            earlier := self.reporter(first - 1, number - 1)
        ):
            steps = (row.steps_completed for _, row in self._rows_of(earlier) if row.group == TRAINING)
            step = max((step for step in steps if step < first), default=first - 1)
            base = Point(UNKNOWN, earlier, self._position(earlier, step), step)
        beat = heartbeat.read_heartbeat(self._store, self._run, number)
        holder = {**_HOLDER, "host": self.provenance(number).get("host", UNKNOWN)}
        started = rows[0][1].time if rows else beat.get("time", 0)
        return AttemptEntry(number, started, holder, configured_lease(), base)

    def has_trained(self, attempt: int) -> bool:
        return self.first_step(attempt) is not None

    def reporter(self, step: int | None, last: int) -> int | None:
        """The latest attempt up to `last` that began training at or before `step`."""
        for number in range(last, 0, -1):
            if (first := self.first_step(number)) is not None and (step is None or first <= step):
                return number
        return None

    def commit(self, uuid: str, attempt: int) -> Commit:
        manifest, step = self.manifests[uuid], self.step(uuid)
        rows = [row for _, row in self._rows_of(attempt) if row.steps_completed == step]
        return Commit(
            uuid=uuid,
            attempt=attempt,
            position=self._position(attempt, step),
            step=step,
            steps_completed=step,
            kind=manifest.kind,
            size=sum(file.size for file in manifest.files),
            time=rows[-1].time if rows else 0,
            validation={
                name: value
                for row in rows
                for name, value in row.metrics.items()
                if row.group == VALIDATION and is_number(value)
            },
            partial=manifest.partial,
        )

    def _rows_of(self, attempt: int) -> list[tuple[int, MetricRow]]:
        if attempt not in self._rows:
            rows = history.numbered_rows(self._store, self._run, attempt)
            self._rows[attempt] = [item for item in rows if not history.is_profiler_row(item[1])]
        return self._rows[attempt]

    def first_step(self, attempt: int) -> int | None:
        return next((row.steps_completed for _, row in self._rows_of(attempt) if row.group == TRAINING), None)

    def _position(self, attempt: int, step: int | None) -> int:
        rows = self._rows_of(attempt)
        before = itertools.takewhile(lambda item: step is None or item[1].steps_completed <= step, rows)
        return max((position + 1 for position, _ in before), default=0)
