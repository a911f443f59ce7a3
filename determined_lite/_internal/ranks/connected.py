"""The process groups of a job with several ranks."""

import contextlib
import functools
import logging
import multiprocessing.util
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from determined_lite._internal.ranks.collectives import SocketGroup, describe_error
from determined_lite._internal.ranks.communicator import Communicator, Failure
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.ranks.handshake import Settings
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.ranks.rendezvous import Rendezvous, choose_rendezvous, machine_rendezvous
from determined_lite._internal.ranks.waits import BACKGROUND, LOCAL, UPLOADS, WORLD, Wait, name_ranks
from determined_lite._internal.schedulers.rank_layout import Layout
from determined_lite.errors import RankFailed

logger = logging.getLogger(__name__)

_CALL = "DistributedContext()"

_open_groups: set["ConnectedGroups"] = set()


class ConnectedGroups(ProcessGroups):
    """One communicator joins all ranks. Each machine has another, so local collectives outlive rank 0.

    The constructor returns once all ranks have joined.
    """

    def __init__(self, layout: Layout, chief_ip: str | None, port: int) -> None:
        self._settings = Settings.read(os.environ)
        rendezvous = choose_rendezvous(os.environ, layout, chief_ip, port)
        self.machine = layout.cross_rank
        self._rank = layout.rank
        self._communicators: list[Communicator] = []
        self._lock = threading.RLock()
        self._active = True
        self._aborted = False
        self._stop: int | None = None
        self.failure: Failure | None = None
        self._on_stop: Callable[[int], None] | None = None
        self._on_failure: Callable[[Exception], None] | None = None
        # Unlike atexit, this also runs at the end of a process that `multiprocessing` started.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)
        _open_groups.add(self)
        try:
            if layout.rank == 0:
                _allow_descriptors(4 * layout.size + 2 * layout.local_size)
            self.world, self.background, self.uploads = self._join(
                rendezvous, range(layout.size), [WORLD, BACKGROUND, UPLOADS]
            )
            layouts = self.world.gather(_CALL, layout) or []
            members = self.world.run_on_chief(_CALL, lambda: _ranks_by_machine(layouts))[self.machine]
            if members == list(range(layout.size)):
                self.local = self.world
            elif len(members) > 1:
                rendezvous = machine_rendezvous(self._communicators[0].signer.name(f"machine {self.machine}"))
                (self.local,) = self._join(rendezvous, members, [LOCAL])
        except BaseException as error:
            self.abort(error)
            self.close()
            raise

    def abort(self, error: BaseException) -> None:
        if self._active:
            self._aborted = True
            self._fail(describe_error(self._rank, error))

    def announce_stop(self, reason: int) -> None:
        if self._active:
            self._communicators[0].announce_stop(reason)

    def on_stop(self, callback: Callable[[int], None] | None) -> None:
        with self._lock:
            self._on_stop, earlier = callback, self._stop
        if callback and earlier is not None:
            callback(earlier)

    def on_failure(self, callback: Callable[[Exception], None] | None) -> None:
        with self._lock:
            self._on_failure, earlier = callback, self.failure
        if callback and earlier and not self._aborted:
            callback(earlier)

    def send_to_chief(self, message: dict[str, Any], topic: str = "") -> Any:
        is_usable = self._active and not self.failure
        return self._communicators[0].send_to_chief(message, topic) if is_usable else None

    def on_message(self, callback: Callable[[dict[str, Any]], Any], topic: str = "") -> None:
        if self._active:
            self._communicators[0].on_message(_logged("handling another rank's message")(callback), topic)

    def close(self) -> None:
        if not self._active:
            return
        self._active = False
        self._at_exit.cancel()
        with contextlib.ExitStack() as steps:
            steps.callback(_open_groups.discard, self)
            for communicator in self._communicators:
                steps.callback(communicator.close)

    def _join(self, rendezvous: Rendezvous, members: Sequence[int], names: list[str]) -> list[Group]:
        communicator = Communicator(
            rendezvous,
            members,
            members.index(self._rank),
            names,
            self._settings,
            self._handle_failure,
            self._handle_stop,
        )
        self._communicators.append(communicator)
        communicator.start()
        if self.failure:
            communicator.fail(self.failure)
        return [
            SocketGroup(
                communicator, channel, functools.partial(self._report_wait, communicator, channel.name)
            )
            for channel in communicator.channels
        ]

    def _report_wait(self, communicator: Communicator, group: str, call: str, seconds: float) -> None:
        if not communicator.chief_answers and seconds >= self._settings.warning_interval:
            message = "Rank %d has waited %.0f s in %s for rank %d, which does not answer."
            logger.warning(message, self._rank, seconds, call, communicator.members[0])
        entered = {channel.name: channel.entered for each in self._communicators for channel in each.channels}
        wait = Wait(self._rank, group, call, seconds, {LOCAL: 0, **entered})
        # A machine's chief gets world waits too, to detect a rank that made a local call instead.
        for recipient in self._communicators if group == WORLD else [communicator]:
            recipient.report(wait)

    def _fail(self, failure: Failure) -> None:
        for communicator in reversed(self._communicators):
            communicator.fail(failure)

    def _handle_failure(self, failure: Failure) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure, callback = failure, self._on_failure
        self._fail(failure)
        if callback and not self._aborted:
            with _logged("reacting to another rank's failure"):
                callback(failure)

    def _handle_stop(self, reason: int) -> None:
        with self._lock:
            self._stop, callback = max(reason, self._stop or 0), self._on_stop
        if callback:
            with _logged("passing on a stop request"):
                callback(reason)

    def _close_at_exit(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if error and not (isinstance(error, SystemExit) and not error.code):
            self.abort(error)
        self.close()

    def _disown(self) -> list[int]:
        self._active = False
        return [descriptor for communicator in self._communicators for descriptor in communicator.disown()]


@contextlib.contextmanager
def _logged(activity: str) -> Iterator[None]:
    """A callback's error must not end the watcher thread."""
    try:
        yield
    except Exception:
        logger.exception("Error while %s.", activity)


def _ranks_by_machine(layouts: Sequence[Layout]) -> dict[int, list[int]]:
    """Each machine's ranks in the order of their local ranks."""
    machines: dict[int, list[Layout]] = {}
    for layout in sorted(layouts, key=lambda each: each.local_rank):
        machines.setdefault(layout.cross_rank, []).append(layout)
    for number, found in machines.items():
        claims = [(each.local_rank, each.local_size) for each in found]
        if claims != [(local_rank, len(found)) for local_rank in range(len(found))]:
            raise RankFailed(
                f"Machine {number} (cross_rank) has {name_ranks(each.rank for each in found)}, but their "
                f"(local_rank, local_size) pairs are {claims}. Number each machine's ranks from 0."
            )
    return {number: [each.rank for each in found] for number, found in machines.items()}


def _allow_descriptors(extra: int) -> None:
    """The usual limit of 1,024 open files would stop a chief at about 300 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = extra + 1024 if hard == resource.RLIM_INFINITY else min(extra + 1024, hard)
    if 0 <= soft < wanted and extra > soft // 4:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _disown_after_fork() -> None:
    """A child that kept a rank's sockets open, as a DataLoader worker would, would hide the rank's death."""
    if not _open_groups:
        return
    nothing = os.open(os.devnull, os.O_RDWR)
    while _open_groups:
        # The numbers stay taken, because the sockets' owners will close them again.
        for descriptor in _open_groups.pop()._disown():
            os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


os.register_at_fork(after_in_child=_disown_after_fork)
