import random

import pytest

from determined_lite._internal.util.retry import NO_DELAY, Backoff, retry


def failing(*errors):
    left = [*errors]

    def call():
        if left:
            raise left.pop(0)
        return "done"

    return call


def test_delays_grow_up_to_the_longest_unless_the_error_asks_for_more():
    delays = []
    result = retry(
        failing(*map(OSError, (0, 0, 0, 0, 30))),
        Backoff(first=1, longest=5),
        should_retry=lambda error, failures: True,
        wait=lambda seconds: delays.append(seconds) or True,
        retry_after=lambda error: error.args[0],
    )
    assert (result, delays) == ("done", [1, 2, 4, 5, 30])


def test_the_last_error_is_raised():
    with pytest.raises(OSError, match="b"):
        retry(failing(*map(OSError, "abc")), NO_DELAY, should_retry=lambda error, failures: failures < 2)


def test_a_cancelled_wait_ends_the_tries():
    with pytest.raises(OSError, match="a"):
        retry(failing(OSError("a")), NO_DELAY, should_retry=lambda *_: True, wait=lambda seconds: False)


def test_jitter_leaves_the_global_generator_alone():
    state = random.getstate()
    delays = {Backoff(first=1, longest=8, jitter=0.75).delay(10**6) for _ in range(50)}
    assert len(delays) > 1 and min(delays) >= 2 and max(delays) <= 8
    assert random.getstate() == state
