"""What the rest of the package sees of a job's ranks."""

from collections.abc import Callable
from typing import Any

from determined_lite._internal.ranks.group import Group, Solo


class ProcessGroups:
    """The groups of one job, and the notices that pass between its ranks outside any collective.

    This base class is the job of one rank.
    """

    world: Group = Solo()  # all ranks, from the training thread
    local: Group = Solo()  # the ranks of this machine, from the training thread
    background: Group = Solo()  # all ranks, from the thread that writes checkpoints
    uploads: Group = Solo()  # all ranks, from the thread that uploads saves from the local disks
    machine: int = 0  # the cross rank
    failure: Exception | None = None  # the first error or death on any rank, once it is known here

    def abort(self, error: BaseException) -> None:
        """Fail the other ranks' current and later collectives with this rank's error. Never waits."""

    def announce_stop(self, reason: int) -> None:
        """Pass a stop request to every rank's `on_stop` callback. Not for use in a signal handler."""

    def on_stop(self, callback: Callable[[int], None] | None) -> None:
        """Have `callback(reason)` called, from another thread, when any rank announces a stop."""

    def on_failure(self, callback: Callable[[Exception], None] | None) -> None:
        """Have `callback(error)` called, from another thread, when another rank aborts or dies."""

    def send_to_chief(self, message: dict[str, Any], topic: str = "") -> Any:
        """Return the reply of the chief's `on_message` callback, or None if the job has ended or failed.

        Any thread of any rank but the chief may call this, outside the order of collectives.
        """

    def on_message(self, callback: Callable[[dict[str, Any]], Any], topic: str = "") -> None:
        """On the chief: have `callback(message)` called from another thread.

        It must not wait. If the reply takes time, it returns a `Future`.
        """

    def close(self) -> None:
        """Leave the job, and end every thread and socket. After `abort` it waits a second at most."""
