"""The rules that tell work from a hang."""

import itertools
import signal
import sys
import threading
import time

import pytest
import torch

from determined_lite._internal.launch.supervisor.hangs import Silence
from determined_lite._internal.launch.supervisor.rank_probe import Pulse
from determined_lite._internal.stopping import activity
from determined_lite._internal.stopping.progress import Counts


def for_loop(pause):
    for _ in range(1000):
        with torch.no_grad():
            pause()


def for_loop_around_a_wait(pause):
    def wait():
        left = 2
        while left:
            left -= 1
            pause()

    for _ in range(1000):
        wait()


def while_loop_over_batches(pause):
    model = torch.nn.Identity()
    model.forward = pause
    while True:
        model()


def while_loop_over_steps(pause):
    def validation_step():
        pause()

    while True:
        validation_step()


def polling(pause):
    for _ in range(1000):
        while True:
            try:
                pause()
                raise TimeoutError
            except TimeoutError:
                continue


def endless_for_loop(pause):
    for _ in itertools.count():
        pause()


def work_seen(code, looks=12):
    """How many looks find work, if the observer looks at each of the code's pauses."""
    observer, found = activity.LoopObserver(span=3), []

    def pause():
        found.append(observer.shows_work(activity.stack_of(sys._getframe(1)), has_run=True))
        if len(found) == looks:
            raise EOFError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(EOFError):
        patch.setattr(activity, "time", type("Clock", (), {"monotonic": lambda: len(found)}))
        code(pause)
    return sum(found)


@pytest.mark.parametrize(
    "code", [for_loop, for_loop_around_a_wait, while_loop_over_batches, while_loop_over_steps]
)
def test_a_loop_that_moves_on_is_work(code):
    assert work_seen(code) >= 3


@pytest.mark.parametrize("code", [polling, endless_for_loop])
def test_a_loop_with_no_end_in_sight_is_not(code):
    assert work_seen(code) == 0


def test_the_probe_tells_a_blocked_main_thread_from_one_that_runs():
    probe, answers, blocked = activity.InterpreterProbe(signal.SIGWINCH), [], threading.Lock()
    before = signal.signal(signal.SIGWINCH, signal.SIG_DFL)

    def ask_until_blocked():
        probe.has_run()
        for _ in range(1000):
            time.sleep(0.01)
            answers.append(probe.has_run())
            if not answers[-1]:
                break
        blocked.release()

    probe.install()
    try:
        with blocked:
            threading.Thread(target=ask_until_blocked).start()
            blocked.acquire()
        assert answers[-1] is False
        assert probe.has_run()
    finally:
        probe.remove()
        assert signal.signal(signal.SIGWINCH, before) == signal.SIG_DFL


def minutes_until_hang(silence, counts_at):
    for minute in range(24 * 60):
        silence.advance(60, [Pulse([0], counts_at(minute)), Pulse([1], Counts())])
        if silence.hang_seconds:
            return silence.hang_seconds / 60
    return None


@pytest.mark.parametrize(
    ("counts_at", "minutes"),
    [
        (lambda minute: Counts(calls=1), 11),
        (lambda minute: Counts(), 121),
        (lambda minute: Counts(calls=1, slow_work=minute), 121),
        (lambda minute: Counts(calls=1, loops=minute), 721),
        (lambda minute: Counts(calls=1, waits=minute), None),
    ],
)
def test_each_kind_of_silence_has_its_limit(counts_at, minutes):
    assert minutes_until_hang(Silence(600), counts_at) == minutes


@pytest.mark.parametrize("has_failed", [False, True])
def test_after_its_run_a_command_is_watched_only_if_the_run_has_failed(has_failed):
    silence = Silence(600)
    silence.advance(1, [Pulse([0], Counts(calls=1))])
    for _ in range(4):
        silence.advance(3600, [Pulse([], Counts())], has_failed=has_failed)
    assert bool(silence.hang_seconds) == has_failed


def test_without_a_timeout_the_limit_follows_the_longest_silence():
    silence = Silence(None)
    silence.longest = 180
    assert minutes_until_hang(silence, lambda minute: Counts(calls=1 + (minute > 5))) == 51
