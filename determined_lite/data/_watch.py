"""Noticing when the training loop changes something that loading uses."""

import logging
import operator
from collections.abc import Iterator
from typing import Any

from determined_lite._internal.state.loading.attributes import ABSENT, PLAIN, reachable

logger = logging.getLogger(__name__)

_CHANGES_BEFORE_WARNING = 5


class Watch:
    """Batches that were loaded ahead of a change are out of date, and a resumed run would not have them."""

    def __init__(self, *roots: object, loads_ahead: bool) -> None:
        self._roots, self._warns = roots, loads_ahead
        self._changes_in_a_row = 0

    def begin(self) -> None:
        """Call this when loading starts."""
        self._watched = [(each.path, each.members) for each in reachable(*self._roots) if each.members]
        self._written_by_workers: set[str] | None = None
        self._accept()

    def after_batch(self, *, from_worker: bool) -> None:
        """Loading may change things too, as by filling a cache or counting in shared memory."""
        if not from_worker:
            self._accept()
        elif self._written_by_workers is None:
            self._written_by_workers = set(self._changes())

    def has_changed(self) -> bool:
        path = next((path for path in self._changes() if path not in (self._written_by_workers or ())), None)
        self._changes_in_a_row = self._changes_in_a_row + 1 if path else 0
        if self._warns and self._changes_in_a_row == _CHANGES_BEFORE_WARNING:
            self._warns = False
            logger.warning(
                "%s changes before every batch, so loading starts anew each time, which is slow. Change it "
                "less often, or apply it to the batch in the training loop.",
                path,
            )
        return path is not None

    def _accept(self) -> None:
        self._before = [dict(members()) for _, members in self._watched]

    def _changes(self) -> Iterator[str]:
        for (path, members), before in zip(self._watched, self._before, strict=True):
            now = dict(members())
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                for name in before | now:
                    if not _same(now.get(name, ABSENT), before.get(name, ABSENT)):
                        yield f"{path}.{name}"


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_same, one, other))
    return issubclass(type(one), PLAIN) and bool(one == other)
