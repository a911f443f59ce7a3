"""The summary of metric groups that each chunk carries, so that a reader can skip the earlier chunks."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol

# Every chunk repeats the summary, so these limit its size.
_MOST_GROUPS = 100
_MOST_NAMES = 500


class Report(Protocol):
    @property
    def group(self) -> str: ...

    @property
    def steps_completed(self) -> int: ...

    @property
    def metrics(self) -> dict[str, Any]: ...


@dataclasses.dataclass
class Group:
    position: int  # of its last row
    step: int  # its greatest
    names: dict[str, Any] | None  # the keys, in the order of their first report; None if they are unknown


Groups = dict[str, Group]


def add(groups: Groups, rows: Iterable[tuple[int, Report]]) -> None:
    """Extend a summary by later rows, which come with their positions."""
    for position, row in rows:
        if (group := groups.get(row.group)) is None:
            group = groups[row.group] = Group(0, 0, {})
        group.position = position
        if row.steps_completed > group.step:
            group.step = row.steps_completed
        if group.names is not None:
            group.names.update(row.metrics)


def add_for_storing(groups: Groups, rows: Iterable[tuple[int, Report]]) -> Groups | None:
    """Like `add`, within the limits. The result is None once there are too many groups."""
    add(groups, rows)
    for group in groups.values():
        if len(group.names or ()) > _MOST_NAMES:
            group.names = None
    return groups if len(groups) <= _MOST_GROUPS else None


Stored = dict[str, tuple[int, int, list[str] | None]]


def to_stored(groups: Groups) -> Stored:
    return {
        name: (it.position, it.step, None if it.names is None else [*it.names]) for name, it in groups.items()
    }


def from_stored(stored: Stored) -> Groups:
    return {
        name: Group(position, step, None if names is None else dict.fromkeys(names))
        for name, (position, step, names) in stored.items()
    }
