"""`ctx.searcher`: how long to train."""

import enum
import functools
from collections.abc import Callable, Iterator

from determined_lite._internal.backends.base import SearcherBackend
from determined_lite._internal.hooks.dispatch import Dispatch
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.util import values


class Unit(enum.Enum):
    """The unit of a training length.

    Attributes:
        EPOCHS: Passes over the dataset.
        RECORDS: Samples.
        BATCHES: Steps.
    """

    EPOCHS = "EPOCHS"
    RECORDS = "RECORDS"
    BATCHES = "BATCHES"


class SearcherMode(enum.Enum):
    """Which ranks iterate over `operations()`.

    Attributes:
        WorkersAskChief: All ranks do, together.
        ChiefOnly: Only the chief does, and tells the others by its own means.
    """

    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHEIF_ONLY"  # as Determined spells it


class SearcherOperation:
    """A request to train up to `length`, validate, and report. Only the chief reports."""

    def __init__(
        self, searcher: SearcherBackend, length: int, rank: int, hooks: Dispatch | None = None
    ) -> None:
        self._hooks = hooks
        self._searcher = searcher
        self._length = length
        self._rank = rank
        self._completed = False

    @property
    def length(self) -> int:
        """The total to reach, in the configured unit, counted from the start of the run."""
        return self._length

    def report_progress(self, length: float) -> None:
        """Report how much has been trained in total, in the configured unit."""
        self._check_open("report_progress")
        done = _number(length, "length")
        self._searcher.report_operation_progress(done, self._length)
        if self._hooks is not None:
            self._hooks.progress(min(max(done / self._length, 0.0), 1.0))

    def report_completed(self, searcher_metric: float) -> None:
        """Report the searcher's metric at `length`. Call this exactly once."""
        self._check_open("report_completed")
        self._searcher.complete_operation(self._length, _number(searcher_metric, "searcher_metric"))
        self._completed = True

    def _check_open(self, call: str) -> None:
        if self._rank != 0:
            raise RuntimeError(f"Rank {self._rank} called op.{call}(), but only rank 0 may.")
        if self._completed:
            raise RuntimeError(
                f"op.{call}() was called after op.report_completed(), which ends the operation."
            )


def _number(value: object, name: str) -> float:
    number = values.plain(value, name)
    if not values.is_number(number):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(number)


class SearcherContext:
    """Says how long to train."""

    def __init__(
        self,
        searcher: SearcherBackend,
        world: Group,
        is_stopping: Callable[[], bool],
        hooks: Dispatch | None = None,
    ) -> None:
        self._hooks = hooks
        self._searcher = searcher
        self._world = world
        self._is_stopping = is_stopping

    def operations(
        self, searcher_mode: SearcherMode = SearcherMode.WorkersAskChief, auto_ack: bool = True
    ) -> Iterator[SearcherOperation]:
        """Yield operations until the trial is done. Outside a search there is one, of `max_length`.

        Args:
            searcher_mode: Which ranks iterate.
            auto_ack: Call `acknowledge_out_of_ops()` after the last operation.

        Example:
            ```python
            for op in ctx.searcher.operations():
                train_until(op.length)
                op.report_completed(validate())
            ```
        """
        rank = self._world.rank
        chief_only = SearcherMode(searcher_mode) is SearcherMode.ChiefOnly
        if chief_only and rank != 0:
            raise RuntimeError(
                f"Rank {rank} called searcher.operations(), but with SearcherMode.ChiefOnly only rank 0 may."
            )
        group = Solo() if chief_only else self._world
        lengths = self._searcher.operations()
        operation = None
        while True:
            length = group.run_on_chief(
                "searcher.operations()", functools.partial(self._next, lengths, operation)
            )
            if length is None:
                break
            operation = SearcherOperation(self._searcher, length, rank, self._hooks)
            yield operation
        if auto_ack:
            self.acknowledge_out_of_ops()

    def _next(self, lengths: Iterator[int], previous: SearcherOperation | None) -> int | None:
        if previous is None or previous._completed:
            return next(lengths, None)
        if self._is_stopping():
            return None
        raise RuntimeError("Call op.report_completed() on each operation before asking for the next.")

    def get_configured_units(self) -> Unit | None:
        """The unit of the operations' lengths, or None if the length was given as a bare number."""
        unit = self._searcher.unit()
        return None if unit is None else Unit[unit.upper()]

    def acknowledge_out_of_ops(self) -> None:
        """Kept for Determined's scripts. Leaving the context records that the trial is done."""
