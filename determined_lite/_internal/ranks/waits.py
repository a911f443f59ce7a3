"""What a chief can tell from its ranks' reports of long waits: who is slow, and who is deadlocked."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

WORLD, LOCAL, BACKGROUND, UPLOADS = "world", "local", "background", "uploads"


@dataclasses.dataclass(frozen=True)
class Wait:
    """A rank has been in a collective for `seconds`."""

    rank: int
    group: str
    call: str
    seconds: float
    entered: dict[str, int]  # how many collectives of each group the rank has begun, this one included

    @property
    def number(self) -> int:
        return self.entered[self.group]


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """As in "rank 3" or "ranks 0-5, 9"."""
    ordered = sorted(ranks)
    spans: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(spans)}"


def describe_mismatch(*calls: tuple[int, str]) -> str:
    (rank, call), (other_rank, other_call) = sorted(calls)
    return (
        f"Rank {rank} called {call} where rank {other_rank} called {other_call}. "
        "Every rank must make the same collective calls in the same order."
    )


class WaitBoard:
    """The latest wait of each rank in each group."""

    def __init__(self, members: Sequence[int], warning_interval: float) -> None:
        self._members = members
        self._interval = warning_interval
        self._waits: dict[str, dict[int, Wait]] = {WORLD: {}, LOCAL: {}, BACKGROUND: {}, UPLOADS: {}}
        self._quiet_until = 0.0

    def add(self, wait: Wait) -> None:
        self._waits[wait.group][wait.rank] = wait

    def deadlock(self, wait: Wait) -> str | None:
        """Detect two ranks of one machine that each wait in a collective that the other has not reached."""
        opposite = {WORLD: LOCAL, LOCAL: WORLD}.get(wait.group)
        for other in self._waits[opposite].values() if opposite else ():
            if other.entered[wait.group] < wait.number and wait.entered[other.group] < other.number:
                return describe_mismatch((wait.rank, wait.call), (other.rank, other.call))
        return None

    def warning(self, wait: Wait, now: float) -> str | None:
        """Name the ranks that `wait` waits for, at most once an interval however many ranks report it."""
        # An upload waits through an outage, which has its own warnings.
        if wait.group == UPLOADS or wait.seconds < self._interval or now < self._quiet_until:
            return None
        present = {rank for rank, other in self._waits[wait.group].items() if other.number == wait.number}
        missing = set(self._members) - present
        if not missing:
            return None
        self._quiet_until = now + 0.9 * self._interval
        return f"Rank {wait.rank} has waited {wait.seconds:.0f} s in {wait.call} for {name_ranks(missing)}."
