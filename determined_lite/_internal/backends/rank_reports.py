"""Keeps the metrics that only another rank reports, such as the loss under pipeline parallelism.

Each metric comes from the lowest rank that reports it. A rank offers its values to the chief until it is
told that a lower one reports them too, so a script that reports on every rank sends only its first rows.
"""

import collections
import concurrent.futures
import json
import threading
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.util.background import Periodic

_ROWS, _BEST, _METADATA = "metrics", "best validation", "metadata"
# How long an offer waits for the chief's own report, in a script that makes no collective calls.
_PATIENCE = 60.0
_INTERVAL = 0.2
_PIECE = 32 * 1024  # Messages between ranks must be small.


def _only(row: MetricRow, names: Container[str]) -> MetricRow:
    def kept(metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in metrics.items() if name in names}

    if all(name in names for name in row.metrics):
        return row
    batches = row.batch_metrics and list(map(kept, row.batch_metrics))
    return row._replace(metrics=kept(row.metrics), batch_metrics=batches)


class Offers:
    """The side of a rank other than the chief."""

    def __init__(self, groups: ProcessGroups) -> None:
        self._groups = groups
        self._sending = threading.Lock()
        self._declined: dict[str, set[str]] = collections.defaultdict(set)

    def is_wanted(self, group: str, name: str) -> bool:
        return name not in self._declined[group]

    def offer(self, row: MetricRow) -> None:
        declined, world = self._declined[row.group], self._groups.world
        if not declined.issuperset(row.metrics):
            offered = _only(row, row.metrics.keys() - declined)
            text = json.dumps([world.calls, offered])
            with self._sending:
                for start in range(0, len(text), _PIECE):
                    end = start + _PIECE
                    message = {"rank": world.rank, "piece": text[start:end], "is_last": end >= len(text)}
                    declined.update(self._groups.send_to_chief(message, _ROWS) or ())

    def best_validation(self, stored: Callable[[], float | None]) -> float | None:
        """The chief's answer, or the stored one once the job has ended."""
        reply = self._groups.send_to_chief({"calls": self._groups.world.calls}, _BEST)
        if reply and "error" in reply:
            raise errors.StorageError(reply["error"])
        return stored() if reply is None else reply["best"]

    def metadata(self, stored: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The chief answers while storage is away, and knows what it has not stored yet."""
        text = self._groups.send_to_chief({}, _METADATA)
        return stored() if text is None else dict(json.loads(text))


class _Offer(NamedTuple):
    rank: int
    calls: int  # the collectives that the rank had made before
    arrived: float
    row: MetricRow


class Collector:
    """The chief's side. It passes on the offers that no lower rank has a value for."""

    def __init__(
        self,
        groups: ProcessGroups,
        report: Callable[[MetricRow], None],
        best_validation: Callable[[], float | None],
        metadata: Callable[[], dict[str, Any]],
    ) -> None:
        self._world = groups.world
        self._report = report
        self._best_validation = best_validation
        self._lock = threading.Lock()  # never held while waiting
        self._reporting = threading.Lock()  # keeps the rows in order
        self._own: dict[str, set[str]] = collections.defaultdict(set)
        self._lowest: dict[tuple[str, str], int] = {}  # of the other ranks, by group and name
        self._accepted: set[tuple[int, str]] = set()  # rank and group
        self._pieces: dict[int, list[str]] = collections.defaultdict(list)  # by rank
        self._offers: list[_Offer] = []
        self._questions: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._calls_elsewhere = 0  # Another rank can leave a collective before the chief has counted it.
        self._thread = Periodic("Collecting other ranks' metrics", self._work, _INTERVAL)
        self._thread.start()
        groups.on_message(self._take_offer, _ROWS)
        groups.on_message(self._take_question, _BEST)
        groups.on_message(lambda _: text if len(text := json.dumps(metadata())) < _PIECE else None, _METADATA)

    @property
    def has_reported(self) -> bool:
        return bool(self._accepted)

    def note_own(self, row: MetricRow) -> None:
        self._own[row.group].update(row.metrics)

    def close(self, *, is_complete: bool) -> None:
        """`is_complete` says that every rank has made its last report."""
        self._thread.stop()
        self._work(everything=is_complete)

    def _take_offer(self, message: dict[str, Any]) -> list[str]:
        """Return the names that the rank need not offer again."""
        rank = message["rank"]
        self._pieces[rank].append(message["piece"])
        if not message["is_last"]:
            return []
        calls, fields = json.loads("".join(self._pieces.pop(rank)))
        offer = _Offer(rank, calls, time.monotonic(), MetricRow(*fields))
        with self._lock:
            for name in offer.row.metrics:
                key = offer.row.group, name
                self._lowest[key] = min(offer.rank, self._lowest.get(key, offer.rank))
            if wanted := self._wanted(offer):
                self._offers.append(offer)
        self._thread.wake()
        return [name for name in offer.row.metrics if name not in wanted]

    def _wanted(self, offer: _Offer) -> set[str]:
        group, own = offer.row.group, self._own[offer.row.group]
        return {
            name for name in offer.row.metrics if name not in own and self._lowest[group, name] == offer.rank
        }

    def _is_due(self, offer: _Offer) -> bool:
        """Once all ranks have made another collective call, each has had its turn to report the same."""
        calls = max(self._world.calls, self._calls_elsewhere)
        if calls > offer.calls or time.monotonic() - offer.arrived > _PATIENCE:
            return True
        return (offer.rank, offer.row.group) in self._accepted

    def _take_question(self, message: dict[str, Any]) -> concurrent.futures.Future[Any]:
        self._calls_elsewhere = max(self._calls_elsewhere, message["calls"])
        answer: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._questions.append(answer)
        self._thread.wake()
        return answer

    def pass_on(self, *, everything: bool = False) -> None:
        """Report the offers that are due."""
        with self._reporting:
            rows = []
            with self._lock:
                offers, self._offers = self._offers, []
                for offer in offers:
                    if not (everything or self._is_due(offer)):
                        self._offers.append(offer)
                    elif wanted := self._wanted(offer):
                        self._accepted.add((offer.rank, offer.row.group))
                        rows.append(_only(offer.row, wanted))
            for row in rows:
                self._report(row)

    def best_validation(self) -> float | None:
        self.pass_on()
        return self._best_validation()

    def _work(self, everything: bool = False) -> None:
        self.pass_on(everything=everything)
        while self._questions:
            question = self._questions.popleft()
            try:
                question.set_result({"best": self.best_validation()})
            except Exception as error:
                question.set_result({"error": str(error)})
