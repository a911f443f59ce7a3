"""Media in storage. Each item is a file, and a row of the metric history gives its name and step.

In memory a row of the group `MEDIA` maps names to items. In storage it maps them to their files' names.
"""

import collections
import logging
import threading
from collections.abc import Iterable, Iterator

from determined_lite import errors
from determined_lite._internal.media import images, items
from determined_lite._internal.media.items import Item
from determined_lite._internal.record import layout
from determined_lite._internal.record.history import MEDIA, MetricRow
from determined_lite._internal.storage.spool import Spool
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)


class MediaWriter:
    def __init__(self, store: ObjectStore | Spool, run: str) -> None:
        self._store = store
        self._run = run
        self._waiting: collections.deque[Item] = collections.deque()
        self._flushing = threading.Lock()

    def add(self, row: MetricRow) -> MetricRow:
        """Queue the row's items, and return the row for the history."""
        self._waiting.extend(row.metrics.values())
        return row._replace(metrics={name: item.file for name, item in row.metrics.items()})

    def flush(self) -> None:
        """Store every item added so far. After a failure the next call tries the same items again."""
        with self._flushing:
            for _ in range(len(self._waiting)):
                item = self._waiting[0]
                if (data := item.data()) is not None:
                    self._store.put(f"{layout.media(self._run)}/{item.file}", data)
                self._waiting.popleft()


def read(store: ObjectStore, run: str, file: str) -> bytes:
    """The verified content of a file that a row names."""
    key = f"{layout.media(run)}/{file}"
    try:
        if (kind := items.kind_of(file)) is None:
            raise ValueError("no media file has such a name")
        data = store.get(key)
        (images.check if kind == items.IMAGE else items.document)(data)
    except errors.ObjectNotFound:
        raise errors.RecordCorrupt(f"{store.url}/{key} is missing.") from None
    except ValueError as error:
        raise errors.RecordCorrupt(f"{store.url}/{key} is damaged: {error}.") from None
    return data


def with_items(store: ObjectStore, run: str, rows: Iterable[MetricRow]) -> Iterator[MetricRow]:
    """Yield stored rows, with the files of those that are media read into items."""
    for row in rows:
        if row.group == MEDIA:
            found = {}
            for name, file in row.metrics.items():
                try:
                    found[name] = Item.encoded(file, read(store, run, file))
                except errors.RecordCorrupt as error:
                    logger.warning("Leaving out %r of step %d. %s", name, row.steps_completed, error)
            row = row._replace(metrics=found)
        yield row
