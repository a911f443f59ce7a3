"""Collectives among a set of ranks."""

import abc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Group(abc.ABC):
    """One sequence of collectives, used by one thread at a time. Rank 0 is the chief.

    `call` names the user's call, such as "should_preempt()". Ranks that meet with different
    ones get `CollectiveMismatch`; if one has failed or left, the others get `RankFailed`.
    """

    rank: int
    size: int

    @property
    def calls(self) -> int:
        """How many collectives this rank has completed with others."""
        return 0

    @abc.abstractmethod
    def gather(self, call: str, value: T) -> list[T] | None:
        """Every rank's value in rank order on the chief, and None elsewhere."""

    @abc.abstractmethod
    def allgather(self, call: str, value: T) -> list[T]:
        """Every rank's value in rank order. It is also a barrier."""

    @abc.abstractmethod
    def broadcast(self, call: str, value: T) -> T:
        """The chief's value."""

    @abc.abstractmethod
    def maximum(self, call: str, value: int) -> int:
        """The greatest of the ranks' small non-negative numbers. Cheap enough for every batch."""

    @abc.abstractmethod
    def run_on_chief(self, call: str, work: Callable[[], T]) -> T:
        """Run `work` on the chief alone. Every rank gets its result, or raises its exception."""


class Solo(Group):
    """The group of a rank that has no peers."""

    rank = 0
    size = 1

    def gather(self, call: str, value: T) -> list[T]:
        return [value]

    def allgather(self, call: str, value: T) -> list[T]:
        return [value]

    def broadcast(self, call: str, value: T) -> T:
        return value

    def maximum(self, call: str, value: int) -> int:
        return value

    def run_on_chief(self, call: str, work: Callable[[], T]) -> T:
        return work()
