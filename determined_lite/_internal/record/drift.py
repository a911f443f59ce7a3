"""Telling forgotten state from timings and rounding, when the same steps were reported twice.

Nondeterministic kernels begin with an error in the last bits, which then grows. Forgotten state shows as a
jump, or as an error that keeps to one side.
"""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Metrics of the clock, the machine or the process, by the words in their names.
_NOT_REPEATABLE = re.compile(
    r"tim(e|ing)|throughput|speed|elapsed|duration|latency|flop|memory|wall|perf(?![a-z])|per.?(s|sec|second|min)\b"
    r"|\b(s|ms|us|ns|secs?|seconds?|mins?|minutes?|hours?|t|dt|eta|[fist]ps|hz|mfu|clock|date|wait|lag|took|dur"
    r"|mem|rss|v?ram|[kmg]i?b|alloc\w*|reserved|util\w*|[cg]pu\d*|disk|power|watts?|energy"
    r"|pid|host|attempts?|restarts?|resumed?)\b"
)
_LOSS = re.compile(r"loss|\b(nll|ppl|perplexity|mse|mae|rmse)\b")
# These follow from the step alone, so they do not drift.
_SCHEDULE = re.compile(r"\b(lr\d*|learning rate|momentum)\b")
# Counters do too, but other metrics have these words as well: Lightning logs "acc_step" and "acc_epoch".
_COUNTER = re.compile(r"\b(epochs?|steps?|seen|consumed)\b")
_RESULT = re.compile(r"\b(acc\w*|err\w*|norm|ema|best|reward|score|f1|auc|bleu|scale|total|sum|running)\b")

# These are relative errors.
_ROUNDING = 1e-5
_TOLERANCE = 1e-3  # one step after the resume; it grows with the square root of the steps
_GROWTH = 30  # how much drift may grow from one report to the next
_BFLOAT16_BITS = 8
_ONE_SIDED_REPORTS = 10
_ONE_SIDED_STEPS = 20
_STEADY_REPORTS = 4


class Pair(NamedTuple):
    """The two values of one metric at one step."""

    step: int
    earlier: float
    later: float

    @property
    def differs(self) -> bool:
        return self.earlier != self.later and not (math.isnan(self.earlier) and math.isnan(self.later))


def is_repeatable(metric: str) -> bool:
    words = _words(metric)
    return bool(_LOSS.search(words) and "time" not in words) or not _NOT_REPEATABLE.search(words)


def first_difference(series: Mapping[str, Sequence[Pair]], resumed_at: int) -> tuple[str, Pair] | None:
    """The earliest pair that neither drift nor the clock explains, with its metric."""
    losses = [pair for name, pairs in series.items() if _LOSS.search(_words(name)) for pair in pairs]
    losses_differ = any(pair.differs for pair in losses)
    found = []
    for name, pairs in series.items():
        words = _words(name)
        if _follows_from_step(words, pairs, may_drift=losses_differ or not losses):
            pair = next((pair for pair in pairs if _error(pair, 0) > _ROUNDING), None)
        elif _LOSS.search(words) or not losses:
            pair = _beyond_drift(pairs, resumed_at)
        elif losses_differ:
            continue  # The loss decides, because the least drift can change a count or an accuracy.
        else:
            # The loss is the same, so this is a timing, unless it looks like a total or an average.
            pair = _beyond_drift(pairs, resumed_at) if _RESULT.search(words) or _is_steady(pairs) else None
        if pair and not _is_first_window(pair, pairs):
            found.append((name, pair))
    return min(found, key=lambda item: item[1].step, default=None)


def _follows_from_step(words: str, pairs: Sequence[Pair], *, may_drift: bool) -> bool:
    if _LOSS.search(words):
        return False
    if _SCHEDULE.search(words):
        return not _RESULT.search(words)
    is_count = not may_drift and all(_is_whole(value) for pair in pairs for value in pair[1:])
    return bool(_COUNTER.search(words)) and (is_count or _has_constant_gap(pairs))


def _words(metric: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z][a-z])", " ", metric).lower()


def _beyond_drift(pairs: Sequence[Pair], resumed_at: int) -> Pair | None:
    """The first differing pair, if the differences are more than drift."""
    sizes = sorted(abs(pair.earlier) for pair in pairs if math.isfinite(pair.earlier))
    typical = sizes[len(sizes) // 2] if sizes else 0
    resolution = _resolution(pairs)
    errors = [(pair, _error(pair, typical)) for pair in pairs if pair.differs]
    began_as_rounding = bool(errors) and errors[0][1] <= max(_ROUNDING, resolution)
    largest = 0.0
    for pair, error in errors:
        allowed = max(_TOLERANCE * math.sqrt(max(pair.step - resumed_at, 1)), resolution)
        if error > max(allowed, _GROWTH * largest * began_as_rounding):
            return pair if began_as_rounding else errors[0][0]
        largest = max(largest, error)
    early = [pair for pair, _ in errors if pair.step - resumed_at <= _ONE_SIDED_STEPS][:_ONE_SIDED_REPORTS]
    gaps = [pair.later - pair.earlier for pair in early]
    if len(gaps) == _ONE_SIDED_REPORTS and not began_as_rounding and min(gaps) * max(gaps) > 0:
        return early[0] if abs(gaps[-1]) > 2 * abs(gaps[0]) else None
    return None


def _error(pair: Pair, typical: float) -> float:
    if not pair.differs:
        return 0
    error = abs(pair.later - pair.earlier) / max(abs(pair.earlier), abs(pair.later), typical)
    return math.inf if math.isnan(error) else error


def _resolution(pairs: Sequence[Pair]) -> float:
    """Two steps of bfloat16 if the values have that type, since the least drift then shows as one step."""
    values = [value for pair in pairs for value in pair[1:]]
    is_coarse = all(math.ldexp(math.frexp(value)[0], _BFLOAT16_BITS).is_integer() for value in values)
    return 2.0 ** (2 - _BFLOAT16_BITS) if is_coarse and not all(map(_is_whole, values)) else 0


def _is_whole(value: float) -> bool:
    return float(value).is_integer()


def _is_steady(pairs: Sequence[Pair]) -> bool:
    """Whether the gap is constant, as for a forgotten total, or only shrinks, as for an average."""
    gaps = [pair.later - pair.earlier for pair in pairs]
    shrinks = all(0 <= now * last <= last * last for last, now in itertools.pairwise(gaps))
    return _has_constant_gap(pairs) or (len(gaps) > _STEADY_REPORTS and shrinks)


def _has_constant_gap(pairs: Sequence[Pair]) -> bool:
    gaps = [pair.later - pair.earlier for pair in pairs]
    return len(gaps) > 1 and all(math.isclose(gap, gaps[0], rel_tol=1e-9) for gap in gaps)


def _is_first_window(found: Pair, pairs: Sequence[Pair]) -> bool:
    """A mean since the last report covers fewer steps after a resume. Only its first value differs."""
    return found is pairs[0] and len(pairs) > 1 and all(_error(pair, 0) <= _TOLERANCE for pair in pairs[1:])
