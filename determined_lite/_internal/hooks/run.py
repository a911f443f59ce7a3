"""What hooks know of their run, and the links that they share."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)


class Link(NamedTuple):
    """Where else the run can be seen. An offline W&B run or a Slurm job has only an id.

    Attributes:
        url: The address of its page, if it has one.
        id: Its id in that service.
    """

    url: str | None
    id: str | None


class HookedRun:
    """The run, as all of its hooks see it.

    Attributes:
        name: The run's name.
        attempt: The number of this attempt.
        hparams: As plain data, with secrets masked.
        links: What hooks have published so far, by name.
    """

    def __init__(
        self,
        name: str,
        attempt: int,
        hparams: dict[str, Any],
        links: dict[str, Link],
        log: RunLog | None = None,
        on_published: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.attempt = attempt
        self.hparams = hparams
        self.links = links
        self._log = log
        self._on_published = on_published

    def publish(self, name: str, url: str | None = None, id: str | None = None) -> None:
        """Show a link to the other hooks, and keep it in the record. This waits for storage."""
        if not isinstance(name, str) or not all(isinstance(text, str | None) for text in (url, id)):
            raise TypeError(f"A link's name, url and id must be strings, not {name!r}, {url!r} and {id!r}")
        link = Link(url and secrets.mask_text(url), id)
        if self._log is not None:
            with self._log.lock:
                # Replaced, not changed, so that other threads can go on iterating.
                self.links = {**self.links, name: link}
            self._on_published()
            try:
                trackers.remember(self._log, "links", {name: link._asdict()})
            except errors.StorageError as error:
                logger.warning("The %s link could not be recorded: %s", name, error)
