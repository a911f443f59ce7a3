"""The arithmetic of asynchronous successive halving, as Determined does it. Lower scores are better."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

# The score of a failure, and of a NaN or missing metric.
WORST = math.inf
# If time_metric has one of these names and is not reported, steps_completed is used.
STEP_NAMES = ("batches", "steps", "steps_completed")


class Bracket(NamedTuple):
    rungs: list[int]  # the time of each rung; empty if the search stops no trial
    trials: int
    concurrency: int


def score_of(value: float | None, smaller_is_better: bool) -> float:
    if value is None or math.isnan(value):
        return WORST
    return value if smaller_is_better else -value


def rung_times(count: int, divisor: float, max_time: int) -> list[int]:
    return [max(int(max_time / divisor ** (count - 1 - index)), 1) for index in range(count)]


def passes_rung(earlier: Sequence[float], score: float, divisor: float) -> bool:
    """Whether `score` passes a rung with the sorted scores `earlier`. It wins ties."""
    places = max(int((len(earlier) + 1) / divisor), 1)
    return score != WORST and bisect.bisect_left(earlier, score) < places


def rung_counts(mode: str, max_rungs: int, divisor: float, max_time: int, max_trials: int) -> list[int]:
    """How many rungs each bracket of an adaptive search has, most first."""
    # Floating point as in Determined, so ln 1000 / ln 10 rounds down to 2.
    most = min(max_rungs, *(int(math.log(size) / math.log(divisor)) + 1 for size in (max_time, max_trials)))
    fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[mode]
    return list(range(most, fewest - 1, -1))


def split_trials(counts: Sequence[int], divisor: float, max_trials: int) -> list[int]:
    weights = [divisor ** (count - 1) / count for count in counts]
    trials = [max(int(weight / sum(weights) * max_trials), 1) for weight in weights]
    trials[0] += max(max_trials - sum(trials), 0)
    return trials


def split_concurrency(trials: Sequence[int], divisor: float, concurrency: int) -> list[int]:
    if concurrency == 0:
        return [max(trials[-1], int(divisor))] * len(trials)
    each, remainder = divmod(max(concurrency, len(trials)), len(trials))
    return [each + (index < remainder) for index in range(len(trials))]
