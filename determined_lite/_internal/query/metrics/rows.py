"""A run's metrics as rows, with the scores of its evaluators among them."""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.query.metrics import chunks
from determined_lite._internal.query.metrics.chunks import Backwards, Body, Part, Report, Row
from determined_lite._internal.record import evaluations, groups
from determined_lite._internal.record.groups import Groups
from determined_lite._internal.record.history import MEDIA
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util.collector import collector_paused
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite.constants import TRAINING, VALIDATION

_CHUNKS_KEPT = 4

# The attempt, whether the row was rolled back, and the row.
Entry = tuple[int, bool, Report]


class _Visit(NamedTuple):
    """A chunk that has rows of the wanted group."""

    part: Part
    entries: list[Entry]
    earlier_step: float  # no earlier row of the group has a greater one


class Plan(NamedTuple):
    """What is needed to read a group's rows in order without holding them all."""

    group: str
    parts: list[tuple[Part, float]]  # each with the least step of the later ones
    names: list[str]


class History:
    """A run's metrics, with each step once. With `all_attempts`, each report is a row of its own."""

    def __init__(self, log: RunLog, *, all_attempts: bool = False) -> None:
        self._log = log
        self._store = log.store
        self.all_attempts = all_attempts
        self.started = {it.number: it.started for it in log.state.attempts}
        self.parts = chunks.list_parts(log, all_attempts=all_attempts)
        scores = evaluations.reports(log.state, abandoned=all_attempts)
        self._scores: list[Entry] = [(attempt, abandoned, Row(*row)) for attempt, abandoned, row in scores]
        self._recent: dict[str, Body[dict[str, Any]]] = {}
        self._lengths: dict[str, int] = {}  # A live run's last chunk grows between two reads.
        self._damaged: dict[str, Body[dict[str, Any]]] = {}  # These are kept, so that each warns once.

    def scores(self, group: str) -> list[Entry]:
        return self._scores if group == VALIDATION else []

    @property
    def groups(self) -> list[str]:
        found = dict.fromkeys(itertools.chain(*self._summaries.values(), [VALIDATION] * bool(self._scores)))
        return [group for group in found if group != MEDIA]

    def names(self, group: str) -> list[str]:
        """A group's metrics, in the order of their first report."""
        known = self._known_names(group)
        return self.plan(group).names if known is None else known

    def check_group(self, group: str) -> None:
        """A group that resembles no other may just not have been reported yet."""
        if group not in (TRAINING, VALIDATION) and group not in self.groups:
            known = {TRAINING, VALIDATION, *self.groups}
            hint, is_short = did_you_mean(group, known), any(it.startswith(group) for it in known)
            if hint or is_short or self._log.state.completed:
                hint = hint or f"It has {', '.join(map(repr, sorted(known)))}."
                raise ValueError(f"Run {self._log.name!r} has no metric group {group!r}. {hint}")

    def check_name(self, group: str, name: str) -> None:
        """Like `check_group()`, for a metric."""
        known = self.names(group)
        if name not in known and ((hint := did_you_mean(name, known)) or self._log.state.completed):
            hint = hint or f"It has {', '.join(map(repr, sorted(known))) or 'none'}."
            raise ValueError(f"Run {self._log.name!r} has no {group} metric {name!r}. {hint}")

    def reports(self, group: str) -> list[Entry]:
        """What the script has reported, without any merging."""
        visits = [visit.entries for visit in self._backwards(group)]
        return [*itertools.chain.from_iterable(reversed(visits))]

    def rows(self, group: str) -> Iterator[Entry]:
        return self._joined(group, [(self.reports(group), 0)])

    def plan(self, group: str) -> Plan:
        return self._plan(group, self._backwards(group))

    def stream(self, plan: Plan) -> Iterator[Entry]:
        """Like `rows()`, but it holds a row only while a later report could still change or precede it."""
        fetched = chunks.read_ahead(self._store, lambda it: self._fetch(it[0]), plan.parts)
        pieces = (
            (self._entries(part, self._decode(part, data), plan.group), floor)
            for (part, floor), data in fetched
        )
        return self._joined(plan.group, pieces)

    def last(self, group: str, count: int, names: Collection[str] | None = None) -> list[Entry]:
        """The last rows, of those that have one of `names`."""
        known = self._known_names(group)
        if names is not None and known is not None and set(known).isdisjoint(names):
            return []
        visits = self._backwards(group, with_steps=True)
        if not self.scores(group):  # A score can belong anywhere.
            visits = _until_enough(visits, count, names, merged=not self.all_attempts)
        rows = self.stream(self._plan(group, visits))
        return [*collections.deque((it for it in rows if _has_any(it[2], names)), count)]

    def read(self, part: Part) -> list[Report]:
        return self._decode(part, self._fetch(part)).rows

    def release(self) -> None:
        """Drop the chunks that were kept in case they are needed again."""
        self._recent.clear()

    def _joined(self, group: str, pieces: Iterable[tuple[list[Entry], float]]) -> Iterator[Entry]:
        if self.all_attempts:
            return itertools.chain(itertools.chain.from_iterable(it for it, _ in pieces), self.scores(group))
        return _merged_by_step(pieces, self.scores(group))

    def _plan(self, group: str, visits: Iterable[_Visit]) -> Plan:
        parts, floor = [], math.inf
        names = _names_in(self.scores(group))
        for part, entries, _ in visits:
            parts.append((part, floor))
            floor = min(floor, min([row.steps_completed for _, _, row in entries]))
            names = _names_in(entries) | names
        return Plan(group, parts[::-1], [*names])

    def _backwards(self, group: str, *, with_steps: bool = False) -> Iterator[_Visit]:
        summaries = self._summaries if with_steps else {}
        steps = {number: found[group].step for number, found in summaries.items() if group in found}
        walk = Backwards([it for it in self.parts if not with_steps or it.attempt in steps], group)
        for part, data in walk.fetch(self._store, self._fetch):
            body = self._decode(part, data)
            walk.skip(part, body.earlier)
            if entries := self._entries(part, body, group):
                earlier: list[float] = [step for number, step in steps.items() if number < part.attempt]
                if body.earlier is None and part.chunk.start:
                    earlier.append(math.inf)
                elif body.earlier and group in body.earlier:
                    earlier.append(body.earlier[group][1])
                yield _Visit(part, entries, max(earlier, default=-1))

    def _entries(self, part: Part, body: Body[dict[str, Any]], group: str) -> list[Entry]:
        attempt = part.attempt
        if part.end is None or part.chunk.start + len(body.rows) <= part.end.position:
            return [(attempt, False, row) for row in body.rows if row.group == group]
        return [
            (attempt, abandoned, row)
            for position, row in enumerate(body.rows, part.chunk.start)
            if row.group == group
            and (not (abandoned := not part.survives(position, row)) or self.all_attempts)
        ]

    def _known_names(self, group: str) -> list[str] | None:
        found = [it[group].names for it in self._summaries.values() if group in it]
        if None in found:
            return None
        return [*dict.fromkeys(itertools.chain(*filter(None, found), _names_in(self.scores(group))))]

    @functools.cached_property
    def _summaries(self) -> dict[int, Groups]:
        """By attempt. Only the rows after the last summary that no roll-back touches are read."""
        by_attempt = [[*parts] for _, parts in itertools.groupby(self.parts, lambda it: it.attempt)]
        summaries = {}
        firsts = ((parts, self._last_whole_summary(parts)) for parts in by_attempt)
        for (parts, first), data in chunks.read_ahead(
            self._store, lambda it: self._fetch(it[0][it[1]]), firsts
        ):
            earlier = self._decode(parts[first], data).earlier
            found = summaries[parts[0].attempt] = groups.from_stored(earlier or {})
            for part, later in chunks.read_ahead(self._store, self._fetch, parts[first if earlier else 0 :]):
                rows: Iterable[tuple[int, Report]] = enumerate(
                    self._decode(part, later).rows, part.chunk.start
                )
                if part.end is not None and not self.all_attempts:
                    rows = [it for it in rows if part.survives(*it)]
                groups.add(found, rows)
        return summaries

    def _last_whole_summary(self, parts: Sequence[Part]) -> int:
        end = None if self.all_attempts else parts[0].end
        return sum(end is None or part.chunk.start <= end.position for part in parts) - 1

    def _fetch(self, part: Part) -> bytes | Body[dict[str, Any]] | None:
        key = part.chunk.key
        return self._recent.get(key) or self._damaged.get(key) or codec.fetch(self._store, key)

    def _decode(self, part: Part, data: bytes | Body[dict[str, Any]] | None) -> Body[dict[str, Any]]:
        if isinstance(data, Body):
            return data
        key = part.chunk.key
        body = self._recent[key] = chunks.decode(self._store, part.chunk, data)
        del body.rows[self._lengths.setdefault(key, len(body.rows)) :]
        if len(body.rows) < part.chunk.least:
            self._damaged[key] = body
        if len(self._recent) > _CHUNKS_KEPT:
            del self._recent[next(iter(self._recent))]
        return body


def read_metrics(log: RunLog, group: str, *, all_attempts: bool) -> list[dict[str, Any]]:
    """See `Run.metrics()`."""
    history, found = History(log, all_attempts=all_attempts), []
    history.check_group(group)
    with collector_paused():
        for attempt, abandoned, row in history.rows(group):
            found.append(report := {**row.metrics, "steps_completed": row.steps_completed})
            if row.batch_metrics is not None:
                report["batch_metrics"] = row.batch_metrics
            if all_attempts:
                report.update(attempt=attempt, abandoned=abandoned)
    return found


def repeatable_names(row: Report) -> set[str]:
    """The names that show, when they come again at an earlier step, that the steps have begun again."""
    return {*row.metrics, *["batch_metrics"] * (row.batch_metrics is not None)} - {"steps_completed"}


def _names_in(entries: Iterable[Entry]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for _, _, row in entries:
        names.update(row.metrics)
    return names


def _has_any(row: Report, names: Collection[str] | None) -> bool:
    return names is None or not row.metrics.keys().isdisjoint(names)


def _until_enough(
    visits: Iterable[_Visit], count: int, names: Collection[str] | None, *, merged: bool
) -> Iterator[_Visit]:
    """Stop once there are `count` wanted rows, and all earlier reports are of smaller steps than theirs."""
    wanted: set[int] = set()
    least = math.inf
    for visit in visits:
        yield visit
        steps = [row.steps_completed for _, _, row in visit.entries]
        greatest = [*itertools.accumulate(steps, max, initial=visit.earlier_step)]
        for index in reversed(range(len(steps))):
            least = min(least, steps[index])
            if len(wanted) < count and _has_any(visit.entries[index][2], names):
                wanted.add(steps[index] if merged else len(wanted))
            if len(wanted) == count and (greatest[index] < least or not merged):
                return


def _merged(first: Entry, second: Entry) -> Entry:
    old, (attempt, abandoned, new) = first[2], second
    batches = old.batch_metrics if new.batch_metrics is None else new.batch_metrics
    return (
        attempt,
        abandoned,
        Row(new.group, new.steps_completed, new.time, old.metrics | new.metrics, batches),
    )


def _merged_by_step(pieces: Iterable[tuple[list[Entry], float]], scores: list[Entry]) -> Iterator[Entry]:
    """If an attempt's steps begin again, as with a count for each epoch, the new rows follow the old.

    Each piece of reports comes with a step that no later report goes below.
    """
    passes: list[dict[int, Entry]] = [by_step := {}]
    previous_attempt = previous_step = 0
    for entries, floor in pieces:
        for entry in entries:
            attempt, _, row = entry
            step = row.steps_completed
            if (earlier := by_step.get(step)) is not None:
                went_back = attempt == previous_attempt and step < previous_step
                if went_back and repeatable_names(row) & repeatable_names(earlier[2]):
                    passes.append(by_step := {})
                else:
                    entry = _merged(earlier, entry)
            by_step[step] = entry
            previous_attempt, previous_step = attempt, step
        if not scores:
            yield from (it[step] for it in passes[:-1] for step in sorted(it))
            del passes[:-1]
            yield from map(by_step.pop, sorted([step for step in by_step if step < floor]))
    for entry in scores:
        step = entry[2].steps_completed
        home = next((it for it in reversed(passes) if step in it), None)
        if home is None:
            by_step[step] = entry
        else:
            home[step] = _merged(home[step], entry)
    yield from (it[step] for it in passes for step in sorted(it))
