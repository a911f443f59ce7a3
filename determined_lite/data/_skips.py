"""The batches that a loader or stream passes over, because the run diverged on them."""

from collections.abc import Mapping, Sequence
from typing import Any

KEY = "batches_skipped"


class Skips:
    """Batches are numbered from 0 through all epochs, whether they are returned or skipped."""

    def __init__(self) -> None:
        self.ranges: Sequence[Sequence[int]] = ()  # `resume()` takes them from the run's log
        self.count = 0  # skipped so far

    def drawn(self, consumed: int) -> int:
        return consumed + self.count

    def is_due(self, consumed: int) -> bool:
        """Whether the next batch is one to skip."""
        return any(first <= self.drawn(consumed) < end for first, end in self.ranges)

    def to_state(self) -> dict[str, int]:
        return {KEY: self.count} if self.count else {}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.count = state.get(KEY, 0)
