"""The files of a log: its entries, a copy of each, its snapshot, and damaged files that were set aside."""

import contextlib
import logging
import re

import xxhash

from determined_lite import errors
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.constants import RECORD_ROOT

logger = logging.getLogger(__name__)

ENTRIES, COPIES = "log", "log-copy"


class LogFiles:
    def __init__(self, store: ObjectStore, prefix: str) -> None:
        self.store = store
        self.prefix = prefix
        self.snapshot = f"{prefix}/snapshot.json"
        self.aside = f"{prefix}/damaged"

    def entry(self, number: int) -> str:
        return f"{self.prefix}/{ENTRIES}/{number:010d}.json"

    def copy(self, number: int) -> str:
        return f"{self.prefix}/{COPIES}/{number:010d}.json"

    def numbers(self, folder: str = ENTRIES) -> set[int]:
        """List a folder whose files or folders are named by numbers."""
        stems = (name.removesuffix(".json") for name in self.store.list_names(f"{self.prefix}/{folder}"))
        return {int(stem) for stem in stems if stem.isdecimal()}

    def has_begun(self) -> bool:
        """Whether anything is stored that only ever follows the first entry."""
        names = set(self.store.list_names(self.prefix))
        if "snapshot.json" in names or any(map(self.numbers, names & {ENTRIES, COPIES})):
            return True
        attempts = self.numbers("attempts") if "attempts" in names else set()
        if not re.fullmatch(r"trial-\d+", self.prefix.rpartition("/")[2]):
            return bool(attempts)
        # A Determined master's trial has such a name and folders for its attempts, but no log or heartbeat.
        return any("heartbeat.json" in self.store.list_names(f"{self.prefix}/attempts/{n}") for n in attempts)

    def set_aside(self, key: str) -> None:
        """Keep a file's bytes, if it exists, so that it can be replaced. Repeating this changes nothing."""
        with contextlib.suppress(errors.ObjectNotFound):
            data = self.store.get(key)
            name = key.removeprefix(f"{self.prefix}/").removeprefix(f"{RECORD_ROOT}/").replace("/", "-")
            self.store.put(f"{self.aside}/{name}.{xxhash.xxh3_64_hexdigest(data)}", data)

    def replace(self, key: str, data: bytes) -> None:
        self.set_aside(key)
        self.store.put(key, data)

    def restore(self, number: int) -> None:
        """Replace an entry by its copy. A failure is no error, because readers use the copy meanwhile."""
        with contextlib.suppress(errors.StorageError):
            self.replace(self.entry(number), self.store.get(self.copy(number)))
            logger.warning(
                "Repaired %s/%s from its copy. Nothing is lost.", self.store.url, self.entry(number)
            )
