"""What a fork's record says about its parent."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from determined_lite._internal.record import history
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog


class Fork(NamedTuple):
    name: str  # the checkpoint, as the user named it
    storage: str  # the URL of the parent's storage
    run: str
    uuid: str
    step: int | None
    hparams: dict[str, Any]  # those that the checkpoint was trained with
    attempt: int  # the fork's attempt that made the copy
    # These two are set once the copy is complete.
    copies: dict[str, str] | None = None  # the fork's own id for each of the parent's checkpoints
    rows: int = 0  # how many of that attempt's first rows of metrics are the parent's

    @classmethod
    def of(cls, state: RunState) -> "Fork | None":
        stored = state.about.get("fork")
        return cls(*(stored[name] for name in cls._fields)) if stored else None


def inherited_rows(log: RunLog) -> Iterator[history.MetricRow]:
    """The metrics that a fork has copied from its parent."""
    if fork := Fork.of(log.state):
        yield from islice(history.rows_from(log.store, log.name, fork.attempt, 0), fork.rows)
