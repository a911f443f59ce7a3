"""A model's log, with one method for each change. No other module writes to it.

A version is an entry here, and a pin in the log of its checkpoint's run, where deletions are decided. The pin
is written first and removed last, so a crash can leave a pin without a version, but never the reverse. No
number is used twice, so a pin whose number is spent on something else can always be removed.
"""

import contextlib
import logging
import re
from collections.abc import Callable
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.log.append_log import Entry, Log
from determined_lite._internal.record.log.run_state import MODEL_PIN
from determined_lite._internal.record.models.state import FORMATS, ModelState, Version
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.store import ObjectStore, check_name
from determined_lite._internal.util.spelling import did_you_mean

logger = logging.getLogger(__name__)

_VERSION_NAME = re.compile(r"([^@]+):([0-9]+|latest)")


def split_version(typed: str) -> tuple[str, int | None] | None:
    """The model and the number in `NAME:VERSION`, with None for `latest`. None for any other text."""
    found = _VERSION_NAME.fullmatch(typed)
    return found and (found[1], None if found[2] == "latest" else int(found[2]))


def model_names(store: ObjectStore) -> list[str]:
    """Removed models are included, since their logs stay."""
    return sorted(name for name in store.list_names(layout.MODELS) if lookup.is_name(name))


class ModelLog(Log[ModelState]):
    """It reads before each append, so it works on every store without probing it first."""

    def __init__(self, store: ObjectStore, name: str) -> None:
        self.name = check_name(name, "model name")
        prefix = layout.model(name)
        super().__init__(store, prefix, ModelState, exclusive=False, check=ModelState.check, formats=FORMATS)

    def check_exists(self) -> None:
        if not self.state.exists:
            others = [name for name in model_names(self.store) if name != self.name]
            hint = did_you_mean(self.name, others) or "`det-lite models` lists them."
            raise errors.CheckpointNotFound(f"There is no model {self.name!r} in {self.store.url}. {hint}")

    def version(self, number: int | None) -> Version:
        """None stands for the latest."""
        self.check_exists()
        versions = self.state.versions
        if found := versions.get(max(versions, default=0) if number is None else number):
            return found
        if not versions:
            raise errors.CheckpointNotFound(f"Model {self.name!r} has no version. Register a checkpoint.")
        newest = ", ".join(map(str, sorted(versions)[-5:]))
        raise errors.CheckpointNotFound(f"Model {self.name!r} has no version {number}. The newest: {newest}.")

    def create(self, about: dict[str, Any]) -> bool:
        """False if the model exists."""
        return self._change(lambda state: None if state.exists else {"type": "create", "about": about})

    def update_about(self, number: int | None, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Change a version's fields or, with None, the model's. `change` is given the present ones."""

        def propose(state: ModelState) -> Entry | None:
            self.check_exists()
            before = state.about if number is None else self.version(number)["about"]
            about = {key: value for key, value in change(before).items() if value != before.get(key)}
            if about.keys() - {"archived"}:
                self._check_changeable()
            return {"type": "about", "version": number, "about": about} if about else None

        self._change(propose)

    def register(self, run: str, uuid: str, about: dict[str, Any]) -> int:
        """Make a checkpoint the next version, and return its number."""
        pinned: list[int] = []

        def propose(state: ModelState) -> Entry:
            self._check_changeable()
            self.pin(number := state.last + 1, run, uuid)
            pinned.append(number)
            return {"type": "version", "version": number, "uuid": uuid, "run": run, "about": about}

        try:
            self._change(propose)
        finally:
            for number in pinned:  # Other writers may have taken these numbers first.
                if number <= self.state.last and not self.holds(number, uuid):
                    self._unpin(number, run, uuid)
        return pinned[-1]

    def holds(self, number: int, uuid: str) -> bool:
        return number in self.state.versions and self.state.versions[number]["uuid"] == uuid

    def pin(self, number: int, run: str, uuid: str) -> None:
        pin = self._pin_text(number)
        log = lookup.open_for_writing(self.store, run)
        log.change_pins(uuid, lambda pins: pins if pin in pins else [*pins, pin])

    def remove_version(self, number: int) -> None:
        """Repeating this finishes an interrupted call."""

        def propose(state: ModelState) -> Entry | None:
            if number in state.releasing:
                return None
            self.version(number)
            self._check_changeable()
            return {"type": "drop", "version": number}

        self._change(propose)

    def remove(self) -> None:
        """Remove the model with its versions. Repeating this finishes an interrupted call."""

        def propose(state: ModelState) -> Entry | None:
            if not state.releasing:
                self.check_exists()
            return {"type": "remove"} if state.exists else None

        self._change(propose)

    def release_stray_pin(self, number: int, run: str, uuid: str) -> None:
        """Remove the pin of a number, unless it is a version of this checkpoint."""
        if self.length:  # Spend the number first, since a registration may still be on its way.
            self._change(lambda state: {"type": "drop", "version": number} if number > state.last else None)
        if not self.holds(number, uuid):
            self._unpin(number, run, uuid)

    def _change(self, propose: Callable[[ModelState], Entry | None]) -> bool:
        self.check_complete()
        is_stored = self.append(propose)
        released = [
            n for n, it in self.state.releasing.copy().items() if self._unpin(n, it["run"], it["uuid"])
        ]
        if released:
            self.append(lambda _: {"type": "released", "versions": released})
        return is_stored

    def _check_changeable(self) -> None:
        self.check_exists()
        if self.state.about.get("archived"):
            raise errors.Error(f"Model {self.name!r} is archived, so it cannot change. Unarchive it first.")

    def _pin_text(self, number: int) -> str:
        return f"{MODEL_PIN}{self.name}:{number}"

    def _unpin(self, number: int, run: str, uuid: str) -> bool:
        """One damaged or read-only run must not stop every change to the model."""
        pin = self._pin_text(number)
        try:
            with contextlib.suppress(errors.CheckpointNotFound):
                log = lookup.open_for_writing(self.store, run)
                log.change_pins(uuid, lambda pins: [other for other in pins if other != pin])
        except (*lookup.UNREADABLE, errors.StorageError) as error:
            logger.warning("Checkpoint %s is still pinned as %s: %s", uuid, pin, error)
            return False
        return True
