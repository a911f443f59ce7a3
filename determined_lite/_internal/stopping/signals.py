"""Turning signals into stop requests."""

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import functools
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from determined_lite._internal.schedulers import slurm
from determined_lite._internal.stopping.arrivals import Arrivals
from determined_lite._internal.stopping.interruptions import Interruptions, StopReason
from determined_lite._internal.stopping.lost_output import discard_unread_output

logger = logging.getLogger(__name__)

# Launchers pass a signal on more than once, and the repeats must not interrupt the shutdown.
_REPEAT_SECONDS = 5.0
_READER_EXIT_SECONDS = 0.1

_Handler = Callable[[int, FrameType | None], Any]

_installed: list["StopSignals"] = []


class SignalExit(SystemExit):
    """Ends a script that has never called `should_preempt()`, with the exit code that a shell expects."""

    def __init__(self, signum: int) -> None:
        super().__init__(128 + signum)
        self.signal_name = signal.Signals(signum).name

    def __str__(self) -> str:
        return f"{self.signal_name} came before the first should_preempt()"


def configured_signals() -> list[signal.Signals]:
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    text = os.environ.get("DET_LITE_STOP_SIGNALS", "SIGTERM,SIGUSR2,SIGINT" + ("" if is_nohup else ",SIGHUP"))
    names = ["SIG" + word.upper().removeprefix("SIG") for word in text.replace(",", " ").split()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(
                f"DET_LITE_STOP_SIGNALS names {name}, which is not a signal that can be handled. "
                "Give a list such as SIGTERM,SIGUSR1."
            )
    return list({signal.Signals[name] for name in names})


class StopSignals:
    # A signal that arrives after one context's last should_preempt() carries over to the next context.
    _undelivered = False

    def __init__(self, interruptions: Interruptions) -> None:
        self.graceful = False  # true once the script asks about preemption, or is already exiting
        self._interruptions = interruptions
        self._signals = configured_signals()
        self._previous: dict[signal.Signals, Any] = {}
        self._ours: dict[signal.Signals, _Handler] = {}
        self._arrivals: Arrivals | None = None
        self._handled: set[int] = set()
        self._dumps_stacks = False
        self._interrupted = False
        self._last_exit = -math.inf
        self._exit: SignalExit | None = None
        self.reached_script = False  # through its own handler, or as an exception that it may catch

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            logger.warning(
                "core.init() is not on the main thread, so it cannot handle signals: SIGTERM will end the "
                "process without a last save."
            )
            return
        _installed.append(self)
        self._arrivals = Arrivals()
        if StopSignals._undelivered:
            self._interruptions.request_stop(StopReason.SIGNAL)
        for signum in self._signals:
            self._put_in_front(signum, self._handle)
        if signal.SIGUSR1 not in self._signals and len(_installed) == 1:
            # faulthandler works even while the main thread is stuck. Descriptor 2 outlives sys.stderr.
            faulthandler.register(signal.SIGUSR1, file=2, chain=callable(signal.getsignal(signal.SIGUSR1)))
            self._dumps_stacks = True

    def _put_in_front(self, signum: signal.Signals, handler: _Handler) -> None:
        self._ours[signum] = handler
        self._previous.setdefault(signum, signal.signal(signum, handler))

    def refresh(self) -> None:
        """Get in front of any handler that the script has set since the last call, to note its signals."""
        for signum, ours in self._ours.items():
            current = _signal.getsignal(signum)  # signal.getsignal() takes microseconds.
            if current is not ours and self._may_chain(current):
                self._put_in_front(signum, functools.partial(self._pass_on, current))
                self.note_missed()

    def note_missed(self) -> None:
        """Note the signals that a handler of the script's received before ours was in front of it."""
        # Scripts that handle SIGUSR1 under Slurm do so to leave before the time limit.
        stopping = {*self._signals, *([signal.SIGUSR1] if slurm.job_id() else [])}
        for signum in (self._arrivals.take() if self._arrivals else set()) & (stopping - self._handled):
            self._note_scripts_own(signum)

    def _note_scripts_own(self, signum: int) -> None:
        reason = StopReason.INTERRUPT if signum == signal.SIGINT else StopReason.SIGNAL
        self._interruptions.request_stop(reason)
        self.reached_script = True

    def _may_chain(self, handler: object) -> bool:
        is_innermost = _installed[-1:] == [self]
        if not is_innermost or threading.current_thread() is not threading.main_thread():
            return False
        # A script may put back one of our handlers after it has replaced it for a while.
        function = getattr(handler, "func", handler)
        return callable(handler) and getattr(function, "__self__", None) is not self

    def note_heard(self) -> None:
        StopSignals._undelivered = False

    def restore(self) -> None:
        if self not in _installed or threading.current_thread() is not threading.main_thread():
            return
        _installed.remove(self)
        arrivals, self._arrivals = self._arrivals, None
        if arrivals:
            arrivals.close()
        for signum, previous in self._previous.items():
            current = signal.getsignal(signum)
            if current == self._handle:
                signal.signal(signum, signal.SIG_DFL if previous is None else previous)
            elif isinstance(current, functools.partial) and current.func == self._pass_on:
                signal.signal(signum, current.args[0])
        if self._dumps_stacks:
            faulthandler.unregister(signal.SIGUSR1)

    def _pass_on(self, handler: _Handler, signum: int, frame: FrameType | None) -> None:
        self._keep_output_usable()
        self._note_scripts_own(signum)
        handler(signum, frame)

    def _keep_output_usable(self) -> None:
        discard_unread_output(0 if self._interruptions.reason else _READER_EXIT_SECONDS)

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        self._handled.add(signum)
        previous = self._previous.get(signal.Signals(signum))
        if not self.graceful and callable(previous) and previous is not signal.default_int_handler:
            # A script that never calls should_preempt() relies on its own handler to stop.
            return self._pass_on(previous, signum, frame)
        self._keep_output_usable()
        self.reached_script |= not self.graceful or (signum == signal.SIGINT and self._interrupted)
        if signum == signal.SIGINT:
            repeated, self._interrupted = self._interrupted, True
            self._interruptions.request_stop(StopReason.INTERRUPT)
            if repeated:
                raise KeyboardInterrupt
            if not self.graceful:
                return self._interruptions.end_script(KeyboardInterrupt())
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping at the next should_preempt(). Press Ctrl-C again to interrupt.\n")
            return
        first = not self._interruptions.reason
        self._interruptions.request_stop(StopReason.SIGNAL)
        if self.graceful:
            StopSignals._undelivered |= first
        elif time.monotonic() - self._last_exit > _REPEAT_SECONDS:
            self._last_exit, self._exit = time.monotonic(), SignalExit(signum)
            self._interruptions.checks.append(self._exit_again_if_lost)
            self._interruptions.end_script(self._exit)

    def _exit_again_if_lost(self) -> None:
        """Python drops an exception that is raised inside a finalizer or a weak reference's callback."""
        if self._exit and not self.graceful and sys.exc_info()[1] is None:
            raise self._exit


def outlast_sigterm() -> None:
    """Let a process that is about to exit finish, unless the script handles SIGTERM itself."""

    def remember(_signum: int, _frame: FrameType | None) -> None:
        StopSignals._undelivered = True

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, remember)


def _restore_in_child() -> None:
    """Nothing in a forked child reads the flag, so our handlers would make it ignore `terminate()`."""
    for signals in _installed[::-1]:
        signals.restore()


os.register_at_fork(after_in_child=_restore_in_child)
