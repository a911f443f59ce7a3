"""Keeps a stream of metric values under a service's rate limit."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Value(NamedTuple):
    name: str
    step: int
    value: Any


class Thinning:
    """A token bucket. While it is empty, each metric's newest value waits its turn and replaces older ones.

    A metric that is reported seldom, such as a validation's, therefore loses nothing.
    """

    def __init__(self, per_second: float, burst: int, now: float) -> None:
        self._per_second = per_second
        self._burst = burst
        self._tokens = float(burst)
        self._refilled = now
        self._waiting: dict[str, Value] = {}  # A replaced value keeps its place in the order.

    def admit(self, values: Iterable[Value], now: float) -> Iterator[Value]:
        """Yield what may be sent now."""
        self._tokens = min(self._tokens + (now - self._refilled) * self._per_second, self._burst)
        self._refilled = now
        yield from self._release()
        self._waiting.update((value.name, value) for value in values)
        yield from self._release()

    def rest(self) -> list[Value]:
        """The values that still wait, so that every curve gets its last point."""
        return list(self._waiting.values())

    def _release(self) -> Iterator[Value]:
        while self._waiting and self._tokens >= 1:
            self._tokens -= 1
            yield self._waiting.pop(next(iter(self._waiting)))
