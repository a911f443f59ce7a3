"""Repeating a call that failed, with exponential backoff."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# The global generator belongs to the training script: a draw from it would change the script's results.
_random = random.SystemRandom()


class Backoff(NamedTuple):
    """Delays in seconds that grow by `factor` from `first` to `longest`."""

    first: float
    longest: float
    factor: float = 2.0
    jitter: float = 0.0  # The largest share of a delay that is dropped at random, so that clients spread out.

    def delay(self, failures: int) -> float:
        """How long to wait after this many failures in a row."""
        growth = self.factor ** min(failures - 1, 64)  # A larger exponent could overflow.
        return min(self.first * growth, self.longest) * _random.uniform(1 - self.jitter, 1)


NO_DELAY = Backoff(first=0.0, longest=0.0)


def sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


def retry(
    call: Callable[[], T],
    backoff: Backoff,
    *,
    should_retry: Callable[[Exception, int], bool],
    wait: Callable[[float], bool] = sleep,
    retry_after: Callable[[Exception], float] = lambda error: 0.0,
) -> T:
    """Return the result of `call`, or raise its last error once no further try is wanted.

    Args:
        should_retry: Gets each error and the number of failures so far, counting that one.
        wait: Sleeps between tries. It returns False if the work was cancelled meanwhile.
        retry_after: The least delay that an error asks for, as in HTTP's Retry-After.
    """
    failures = 0
    while True:
        try:
            return call()
        except Exception as error:
            failures += 1
            if not should_retry(error, failures):
                raise
            if not wait(max(backoff.delay(failures), retry_after(error))):
                raise
