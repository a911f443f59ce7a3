"""Collects the warnings about damage that a read logs, so that they can be shown beside its result."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_thread = threading.local()


class _Collector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        repeat_warnings([record.getMessage()])


_collector = _Collector(logging.WARNING)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The list gets the warnings that this thread logs during the block."""
    logging.getLogger("determined_lite").addHandler(_collector)  # It is added only once.
    outer, _thread.found = getattr(_thread, "found", None), []
    try:
        yield _thread.found
    finally:
        _thread.found = outer


def repeat_warnings(texts: list[str]) -> None:
    """Pass on the warnings of an earlier read, whose result is being used again."""
    if (found := getattr(_thread, "found", None)) is not None:
        found += [text for text in texts if text not in found]
