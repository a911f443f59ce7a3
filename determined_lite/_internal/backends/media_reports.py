"""Passes one rank's media on to the record, TensorBoard and the hooks, or offers them to the chief."""

import base64
import logging
import time
from typing import Any

from determined_lite._internal.backends.base import Reports
from determined_lite._internal.backends.rank_reports import Offers
from determined_lite._internal.hooks.dispatch import Dispatch
from determined_lite._internal.media import capture
from determined_lite._internal.media.items import Encoder, Item
from determined_lite._internal.record.history import MEDIA, MetricRow
from determined_lite._internal.tensorboard.session import EventSession
from determined_lite.constants import TRAINING

logger = logging.getLogger(__name__)


class MediaReports:
    def __init__(
        self, reports: Reports, events: EventSession, hooks: Dispatch | None, offers: Offers | None
    ) -> None:
        self._reports = reports
        self._events = events
        self._hooks = hooks
        self._offers = offers
        self._encoder = Encoder()
        self._moved: set[str] = set()

    def capture(self, step: int, media: Any) -> MetricRow:
        return MetricRow(MEDIA, step, time.time(), capture.capture(media), None)

    def take_images(self, group: str, metrics: Any) -> tuple[Any, dict[str, Any]]:
        """Split metrics into the rest and their images, which would take megabytes as JSON."""
        found: dict[str, Any] = {}
        rest = capture.without_images(metrics, found, "" if group == TRAINING else f"{group}/")
        for name in found.keys() - self._moved:
            self._moved.add(name)
            if not self._offers:
                logger.warning(
                    "The metric %r is an image, so it is stored as media. Report it with "
                    "ctx.train.report_media(), or pass its tolist() to keep the numbers.",
                    name,
                )
        return rest, found

    def report(self, row: MetricRow) -> None:
        if not (offers := self._offers):
            self._store(row)
        elif wanted := {name: it for name, it in row.metrics.items() if offers.is_wanted(MEDIA, name)}:
            self._encoder.add(wanted.values(), lambda: offers.offer(row._replace(metrics=_as_text(wanted))))

    def accept(self, offer: MetricRow) -> None:
        """Store what another rank has offered."""
        found = {name: Item.encoded(file, base64.b64decode(it)) for name, (file, it) in offer.metrics.items()}
        self._store(offer._replace(metrics=found), is_encoded=True)

    def close(self) -> None:
        self._encoder.close()

    def _store(self, row: MetricRow, *, is_encoded: bool = False) -> None:
        if not is_encoded:
            self._encoder.add(row.metrics.values())
        self._events.report(row)
        self._reports.report_media(row)
        if self._hooks is not None:
            self._hooks.media(row)


def _as_text(items: dict[str, Item]) -> dict[str, Any]:
    found = ((name, item.file, item.data()) for name, item in items.items())
    return {name: [file, base64.b64encode(data).decode()] for name, file, data in found if data is not None}
