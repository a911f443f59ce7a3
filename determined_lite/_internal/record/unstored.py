"""Carries metrics in the run's log when they cannot be stored ahead of a commit.

A resume does not report the rows before its checkpoint again. If the attempt died without having stored
them, the curves would have a hole. The next attempt therefore moves them from the log to their place.
TensorBoard's events can be drawn again from the rows, so for those the log holds only a position.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import history
from determined_lite._internal.record.log.run_state import ancestry
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.storage.store import ObjectStore

_FIELD = "unstored_metrics"
_EVENTS_FIELD = "unstored_events"
_MOST_BYTES = 8 << 20


def carry(attempt: AttemptLog, chunks: Mapping[str, bytes]) -> None:
    """Log this attempt's unstored chunks, by key, in place of those that it logged before."""
    if sum(map(len, chunks.values())) > _MOST_BYTES:
        raise errors.StorageError("there are too many to keep in the run's log")
    _set(attempt, str(attempt.number), {history.start_of(key): data.decode() for key, data in chunks.items()})


def store_carried(attempt: AttemptLog) -> None:
    """Store the chunks of earlier attempts. Those that cannot be stored yet stay in the log."""
    log = attempt.log
    for number, chunks in dict(log.state.about.get(_FIELD) or {}).items():
        if number != str(attempt.number):
            with contextlib.suppress(errors.StorageError):
                for start, text in chunks.items():
                    key = history.chunk_key(log.name, int(number), int(start))
                    put_if_longer(log.store, key, text.encode())
                _set(attempt, number, {})


def note_missing_events(attempt: AttemptLog, reporter: int) -> None:
    """Log that TensorBoard lacks the rows that attempt `reporter` has reported since its last commit."""
    with attempt.log.lock:
        commits = attempt.log.state.checkpoints.values()
        position = max((commit.position for commit in commits if commit.attempt == reporter), default=0)
    attempt.update_about(
        lambda about: {_EVENTS_FIELD: {str(reporter): position, **(about.get(_EVENTS_FIELD) or {})}}
    )


def lacks_events(attempt: AttemptLog) -> bool:
    return bool(attempt.log.state.about.get(_EVENTS_FIELD))


def rows_without_events(attempt: AttemptLog) -> Iterator[history.MetricRow]:
    """The rows up to the attempt's resume point that TensorBoard lacks."""
    log = attempt.log
    missing, attempts = log.state.about.get(_EVENTS_FIELD) or {}, log.state.attempts
    for number, end in sorted(ancestry(attempts, attempts[attempt.number - 1].base).items()):
        if str(number) in missing:
            yield from history.rows_between(log.store, log.name, missing[str(number)], end)


def note_events_stored(attempt: AttemptLog) -> None:
    if lacks_events(attempt):
        attempt.update_about(lambda _: {_EVENTS_FIELD: None})


def put_if_longer(store: ObjectStore, key: str, chunk: bytes) -> None:
    """A chunk only grows, so the longer of two versions is the later one."""
    with contextlib.suppress(errors.ObjectNotFound):
        if len(store.get(key)) >= len(chunk):
            return
    store.put(key, chunk)


def _set(attempt: AttemptLog, number: str, chunks: Mapping[int, str]) -> None:
    def change(about: dict[str, Any]) -> dict[str, Any]:
        carried = {**(about.get(_FIELD) or {}), number: {str(at): text for at, text in chunks.items()}}
        return {_FIELD: {key: value for key, value in carried.items() if value} or None}

    attempt.update_about(change)
