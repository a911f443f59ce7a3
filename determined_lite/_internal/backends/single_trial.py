"""The searcher of a run outside a search. It yields one operation of the configured length."""

import logging
from collections.abc import Callable, Iterator

from determined_lite._internal.backends import reads
from determined_lite._internal.backends.base import Reports

logger = logging.getLogger(__name__)


class SingleTrial:
    def __init__(
        self,
        max_length: tuple[str | None, int] | None,
        reports: Reports,
        on_completed: Callable[[float], None] | None = None,
    ) -> None:
        self._max_length = max_length
        self._reports = reports
        self._on_completed = on_completed

    def unit(self) -> str | None:
        return "epochs" if self._max_length is None else self._max_length[0]

    def operations(self) -> Iterator[int]:
        reads.note(reads.LENGTH)
        if self._max_length is None:
            logger.warning(
                "No length is configured, so searcher.operations() asks for one epoch. "
                'Set one with core.init(max_length={"batches": 1000}).'
            )
        yield 1 if self._max_length is None else self._max_length[1]

    def report_operation_progress(self, done: float, length: int) -> None:
        self._reports.set_progress(min(max(done / length, 0.0), 1.0))

    def complete_operation(self, length: int, metric: float) -> None:
        self._reports.set_progress(1.0)
        if self._on_completed:
            self._on_completed(metric)
