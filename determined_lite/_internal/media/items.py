"""One reported image, text, table or histogram, and the thread that encodes them."""

import collections
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from determined_lite._internal.record.log import codec
from determined_lite._internal.util.background import Periodic

logger = logging.getLogger(__name__)

IMAGE, TEXT, TABLE, HISTOGRAM = "image", "text", "table", "histogram"
_FILE = re.compile(r"(image)-[0-9a-f]{24}\.png|(text|table|histogram)-[0-9a-f]{24}\.json")
_MOST_WAITING_BYTES = 256 << 20
_MOST_WAITING_REPORTS = 1000


def kind_of(file: object) -> str | None:
    """The kind that a file's name stands for. It is None for a name that we did not make."""
    found = _FILE.fullmatch(file) if isinstance(file, str) else None
    return found[1] or found[2] if found else None


def document(data: bytes) -> dict[str, Any]:
    """The content of an item that is no image."""
    return codec.decode(data)


class Item:
    """It is encoded once, by the first thread that needs its bytes.

    Attributes:
        file: The name of its file. That is known at once, so its row can take its place in the history.
        size: About how much memory it holds until it is encoded.
    """

    def __init__(self, file: str, encode: Callable[[], bytes], size: int) -> None:
        self.file = file
        self.kind = file.partition("-")[0]
        self.size = size
        self._encode: Callable[[], bytes] | None = encode
        self._data: bytes | None = None
        self._lock = threading.Lock()

    @classmethod
    def new(cls, kind: str, encode: Callable[[], bytes], size: int) -> "Item":
        return cls(f"{kind}-{os.urandom(12).hex()}.{'png' if kind == IMAGE else 'json'}", encode, size)

    @classmethod
    def encoded(cls, file: str, data: bytes) -> "Item":
        return cls(file, lambda: data, len(data))

    def data(self) -> bytes | None:
        """None if it could not be encoded, which must not hold up the metrics or a checkpoint."""
        with self._lock:
            if encode := self._encode:
                try:
                    self._data = encode()
                except Exception as error:
                    logger.warning(
                        "A reported %s could not be encoded, and is left out: %r", self.kind, error
                    )
                self._encode = None
            return self._data

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class Encoder:
    """Encodes items behind the loop. Its thread starts with the first of them."""

    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[list[Item], Callable[[], object]]] = collections.deque()
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._thread: Periodic | None = None

    def add(self, items: Iterable[Item], then: Callable[[], object] = lambda: None) -> None:
        """A loop that outruns the thread waits here, so that the copies cannot fill the memory."""
        waiting = self._waiting.copy()
        size = sum(item.size for earlier, _ in waiting for item in earlier)
        if size > _MOST_WAITING_BYTES or len(waiting) > _MOST_WAITING_REPORTS:
            self.finish()
        self._waiting.append((list(items), then))
        with self._starting:
            if self._thread is None:
                self._thread = Periodic("Encoding media", self.finish, 60)
                self._thread.start()
        self._thread.wake()

    def finish(self) -> None:
        with self._lock:
            while self._waiting:
                items, then = self._waiting[0]
                for item in items:
                    item.data()
                self._waiting.popleft()
                then()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.stop()
        self.finish()
