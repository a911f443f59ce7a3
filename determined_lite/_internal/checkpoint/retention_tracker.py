"""Retention after each commit, at a cost that does not grow with what `Keep.every` has put by."""

import dataclasses
import itertools

from determined_lite._internal.checkpoint.retention import Keep, expendable
from determined_lite._internal.record.log.run_state import Commit


class RetentionTracker:
    """A checkpoint that only `every` wants is settled, and is not looked at again.

    With fewer rivals the others can only rank better, so this never lets go of more than `expendable` does.
    """

    def __init__(self, keep: Keep) -> None:
        self._every = keep.every
        self._other_rules = dataclasses.replace(keep, every=None)
        self._open: dict[str, None] = {}
        self._settled: set[str] = set()

    def expendable(self, checkpoints: dict[str, Commit]) -> list[str]:
        """`checkpoints` are one run's, in commit order."""
        if self._other_rules.latest is None:
            return []
        new = itertools.takewhile(
            lambda uuid: uuid not in self._open and uuid not in self._settled, reversed(checkpoints)
        )
        commits = [checkpoints[uuid] for uuid in (*self._open, *reversed([*new])) if uuid in checkpoints]
        unwanted = expendable(self._other_rules, commits)
        for uuid in unwanted:
            step = checkpoints[uuid].steps_completed
            if self._every and step is not None and step % self._every == 0:
                self._settled.add(uuid)
        self._open = {commit.uuid: None for commit in commits if commit.uuid not in self._settled}
        return [uuid for uuid in unwanted if uuid not in self._settled]
