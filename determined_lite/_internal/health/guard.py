"""`core.Guard`, and the detector that compares each value of its metric with the run's recent history."""

import collections
import dataclasses
import math
from typing import Any

from determined_lite._internal.health import losses
from determined_lite._internal.util.values import is_number

_WINDOW = 100  # the reports that count as recent
_WARM_UP = 20  # the reports before a spike can be told
_REFRESH = 5  # the reports between two computations of the limit
_MOST_NON_FINITE = 3  # A batch with no labels has a NaN loss and does no harm, so one is not enough.
_SPREADS = 4
_SHARE_OF_DESCENT = 0.1


@dataclasses.dataclass(frozen=True)
class Guard:
    """Stops a run that diverges. Its next attempt goes back, and skips the batches that did it.

    Attributes:
        metric: A training metric that rises when things go wrong. Put another group first, as in
            `"validation/loss"`.
        spike: A value is a spike if it is this many times the recent median, and far outside the recent
            noise. With None, only NaN and infinities count.
        patience: How many reports in a row must be spikes.
        retries: How often in a row the run goes back without getting past the place, before it gives up.

    Raises:
        ValueError: An argument is out of range.

    Example:
        ```python
        core.init(guard=core.Guard(metric="loss"))
        ```
    """

    metric: str = "loss"
    spike: float | None = 1.5
    patience: int = 10
    retries: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise TypeError(f"Guard.metric must be the name of a metric, not {self.metric!r}")
        if self.spike is not None and not (is_number(self.spike) and 1 < self.spike < math.inf):
            raise ValueError(f"Guard.spike must be a number above 1, or None, not {self.spike!r}")
        for name, least in (("patience", 1), ("retries", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"Guard.{name} must be a whole number of {least} or more, not {value!r}")


class Detector:
    """Unusual values join the history only once they have ended, so a lasting spike cannot hide itself."""

    def __init__(self, guard: Guard) -> None:
        self.count = 0  # of the values that have joined the history
        self.onset: int | None = None  # the step of the first of the unusual values
        self.unusual: list[float] = []
        self._guard = guard
        self._recent: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._first_median = self._median = 0.0
        self._limit = math.inf
        self._has_scaler = False

    @property
    def is_non_finite(self) -> bool:
        """Whether the latest value is NaN or infinite, with no scaler that may have skipped its step."""
        return bool(self.unusual) and not math.isfinite(self.unusual[-1]) and not self._has_scaler

    @property
    def is_spike(self) -> bool:
        return bool(self.unusual) and math.isfinite(self.unusual[0])

    def add(self, step: int, value: float) -> str | None:
        """Return the problem, if there is one now."""
        if -math.inf < value < self._limit:
            if self.unusual:
                ended, self.unusual, self.onset = self.unusual, [], None
                for each in filter(math.isfinite, ended):
                    self._accept(each)
            self._accept(value)
            return None
        if not math.isfinite(value) and all(map(math.isfinite, self.unusual)):
            self._has_scaler = self._has_scaler or losses.has_scaler()
        self.onset = step if self.onset is None else self.onset
        self.unusual.append(value)
        return self.describe() if self.has_lasted() else None

    def describe(self) -> str:
        value, metric = self.unusual[-1], self._guard.metric
        if not math.isfinite(value):
            return f"{metric!r} went wrong at step {self.onset}, and is {value}"
        return f"{metric!r} has spiked since step {self.onset}, from about {self._median:.4g} to {value:.4g}"

    def to_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "onset": self.onset,
            "unusual": list(self.unusual),
            "recent": list(self._recent),
            "levels": [self._first_median, self._median, self._limit],
            "spike": self._guard.spike,
        }

    def load(self, stored: dict[str, Any]) -> None:
        self.count, self.onset, self.unusual = stored["count"], stored["onset"], list(stored["unusual"])
        self._recent.extend(stored["recent"])
        self._first_median, self._median, self._limit = stored["levels"]
        self._has_scaler = not all(map(math.isfinite, self.unusual)) and losses.has_scaler()
        if stored["spike"] != self._guard.spike and self.count >= _WARM_UP:
            self._compute_limit()

    def has_lasted(self) -> bool:
        non_finite = sum(not math.isfinite(value) for value in self.unusual)
        most = losses.MOST_SKIPPED_STEPS if self._has_scaler else _MOST_NON_FINITE
        return non_finite >= most or len(self.unusual) - non_finite >= self._guard.patience

    def _accept(self, value: float) -> None:
        self._recent.append(value)
        self.count += 1
        if self.count >= _WARM_UP and self.count % _REFRESH == 0:
            self._compute_limit()

    def _compute_limit(self) -> None:
        values = sorted(self._recent)
        self._median = median = values[len(values) // 2]
        if self.count == _WARM_UP:
            self._first_median = median
        margin = max(
            ((self._guard.spike or math.inf) - 1) * max(abs(median), 1e-12),
            _SPREADS * (values[len(values) * 9 // 10] - median),
            # A loss that has all but reached 0 can grow many times over, and still be small.
            _SHARE_OF_DESCENT * (self._first_median - median),
        )
        self._limit = median + margin
