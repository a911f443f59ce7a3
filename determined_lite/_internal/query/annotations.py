"""Tags, notes, display names and pins. Each change is one log entry, and starts no attempt."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from determined_lite._internal.record.log.run_state import MODEL_PIN, RunState
from determined_lite._internal.record.models.model_log import ModelLog, split_version
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.util import secrets

_BY_HAND = "by hand"
_LONGEST_NAME = 200
_LONGEST_NOTE = 20_000


def writable(log: RunLog) -> RunLog:
    """Bring a reader's log up to date, so that a write is safe even where writes are not create-only."""
    log.check_complete()
    log.refresh()
    return log


class Change(NamedTuple):
    """A checked change to a run's annotations."""

    added: list[str]
    removed: list[str]
    texts: dict[str, str | None]

    @classmethod
    def of(
        cls,
        add_tags: Iterable[str] | str = (),
        remove_tags: Iterable[str] | str = (),
        note: str | None = None,
        display_name: str | None = None,
    ) -> "Change":
        """None leaves a text as it is, and "" removes it."""
        added, removed = _tags(add_tags), _tags(remove_tags)
        if both := [tag for tag in added if tag in removed]:
            raise ValueError(f"The tag {both[0]!r} cannot be both added and removed.")
        texts = {}
        if note is not None:
            texts["note"] = long_text(note, "A note") or None
        if display_name is not None:
            texts["display_name"] = line(display_name, "A display name") or None
        return cls(added, removed, texts)

    def apply(self, log: RunLog) -> None:
        def change(state: RunState) -> dict[str, Any]:
            before = state.about.get("tags", [])
            after = [tag for tag in dict.fromkeys([*before, *self.added]) if tag not in self.removed]
            return self.texts if after == before else {**self.texts, "tags": after}

        writable(log).change_run(change)


def _text(text: object, what: str, longest: int) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    if len(text) > longest:
        raise ValueError(f"{what} may have {longest:,} characters, and this one has {len(text):,}.")
    secrets.remember_process()
    return secrets.mask_text(text).strip()


def long_text(text: object, what: str) -> str:
    return _text(text, what, _LONGEST_NOTE)


def line(text: object, what: str) -> str:
    if not (checked := _text(text, what, _LONGEST_NAME)).isprintable():
        raise ValueError(f"{what} must be one line of printable characters, not {checked!r}.")
    return checked


def _tags(given: Iterable[str] | str) -> list[str]:
    tags = [line(tag, "A tag") for tag in ([given] if isinstance(given, str) else given)]
    if wrong := [tag for tag in tags if not tag or "," in tag]:
        raise ValueError(
            f"A tag may not be empty or have a comma, as {wrong[0]!r} does. Give each tag apart."
        )
    return tags


def pin(log: RunLog, uuid: str, reason: str | None) -> None:
    text = f"{_BY_HAND}: {_text(reason, 'A reason', _LONGEST_NOTE)}" if reason else _BY_HAND
    writable(log).change_pins(uuid, lambda pins: pins if text in pins else [*pins, text])


def unpin(log: RunLog, uuid: str, *, every_pin: bool = False) -> None:
    """A model's pin goes only with `every_pin`, and only if it belongs to no version."""

    def stays(pin: str) -> bool:
        return pin.startswith(MODEL_PIN) if every_pin else not is_by_hand(pin)

    writable(log).change_pins(uuid, lambda pins: list(filter(stays, pins)))
    if every_pin:
        for model, number in filter(None, map(split_version, log.state.checkpoints[uuid].model_versions)):
            ModelLog(log.store, model).release_stray_pin(number or 0, log.name, uuid)
        log.refresh()


def is_by_hand(pin: str) -> bool:
    return pin.partition(":")[0] == _BY_HAND
