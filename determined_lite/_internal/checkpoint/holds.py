"""The checkpoints that some rank is reading. Retention leaves their files alone."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from determined_lite._internal.ranks.process_groups import ProcessGroups


class Holds:
    """Only the chief deletes, so it counts the holds of all ranks."""

    def __init__(self, groups: ProcessGroups | None = None) -> None:
        groups = groups or ProcessGroups()
        self._counts: collections.Counter[object] = collections.Counter()
        self._lock = threading.Lock()
        self._send = self._count if groups.world.rank == 0 else groups.send_to_chief
        if groups.world.rank == 0:
            groups.on_message(self._count)

    @contextlib.contextmanager
    def holding(self, uuid: str) -> Iterator[None]:
        """Protect a checkpoint's files during the block. Look it up inside the block, to avoid a race."""
        self._send({"hold": uuid, "change": 1})
        try:
            yield
        finally:
            self._send({"hold": uuid, "change": -1})

    def __contains__(self, uuid: object) -> bool:
        return uuid in self._counts

    def _count(self, message: dict[str, Any]) -> None:
        with self._lock:
            self._counts[message["hold"]] += message["change"]
            if not self._counts[message["hold"]]:
                del self._counts[message["hold"]]
