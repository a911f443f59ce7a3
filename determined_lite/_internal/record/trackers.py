"""Which W&B run or Comet experiment belongs to which run, and the links that hooks have published."""

import contextlib
import re
from typing import Any

from determined_lite import errors
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.constants import RECORD_ROOT

# One document for each attempt that `det-lite sync` has yet to upload.
UNSYNCED = f"{RECORD_ROOT}/trackers/unsynced"

TITLES = {"wandb": "W&B", "comet": "Comet"}

_ID_RULES = {
    "wandb": (r"(?!\.|.*\.\.)[\w.=+@-]{1,128}", "letters, digits and . _ - = + @, at most 128"),
    "comet": (r"[A-Za-z0-9]{32,50}", "32 to 50 letters and digits"),
}


def place(tracker: str, tracker_id: str) -> str:
    """Return the folder of a tracker run's local files. `<folder>.json` names the run that owns it."""
    return f"{RECORD_ROOT}/trackers/{tracker}/{check_id(tracker, tracker_id)}"


def check_id(tracker: str, tracker_id: object) -> str:
    pattern, rule = _ID_RULES[tracker]
    if not isinstance(tracker_id, str) or not re.fullmatch(pattern, tracker_id, re.ASCII):
        raise ValueError(f"{tracker_id!r} is not a {TITLES[tracker]} id, which consists of {rule}.")
    return tracker_id


def remember(log: RunLog, section: str, values: dict[str, Any]) -> None:
    """Merge `values` into one section of `RunState.about`."""

    log.update_about(lambda about: {section: {**about.get(section, {}), **values}} if values else {})


def recorded(log: RunLog, tracker: str) -> dict[str, str]:
    """Return the `id`, `project` and `owner` that are recorded for the run's tracker run, or {}."""
    return dict(log.state.about.get("trackers", {}).get(tracker, {}))


def check_adoption(log: RunLog, run: str, tracker: str, wanted: dict[str, str]) -> None:
    """Raise if `wanted` would split the run over two tracker runs, or mix two runs in one."""
    title, known = TITLES[tracker], recorded(log, tracker)
    for field, value in wanted.items():
        if known.get(field, value) != value:
            raise ValueError(
                f"Run {run!r} logs to the {title} {field} {known[field]!r}, and cannot change to {value!r}. "
                "Leave that setting out to continue there, or choose another run name."
            )
    if (
        "id" in wanted
        and not known
        and (other := _owner(log.store, tracker, wanted["id"])) not in (None, run)
    ):
        raise ValueError(
            f"The {title} id {wanted['id']!r} belongs to run {other!r}. Continue that, or leave the id out."
        )


def adopt(log: RunLog, run: str, tracker: str, tracker_id: str, **where: str) -> None:
    """Tie the run to a tracker's run, for all of its attempts."""
    wanted = {"id": check_id(tracker, tracker_id), **where}
    check_adoption(log, run, tracker, wanted)
    if not (known := recorded(log, tracker)):
        log.store.put(place(tracker, tracker_id) + ".json", codec.encode({"run": run}))
    remember(log, "trackers", {tracker: {**known, **wanted}})


def resolve_run(store: ObjectStore, name: str) -> str:
    """Translate a W&B id to its run's name. Return `name` itself if it is a run's name or unknown."""
    try:
        owner = _owner(store, "wandb", check_id("wandb", name))
    except ValueError:
        return name
    return name if owner is None or RunLog(store, name).state.attempts else owner


def _owner(store: ObjectStore, tracker: str, tracker_id: str) -> str | None:
    """Look the id up in the index and confirm it in the run's log, so a removed run owns nothing."""
    try:
        pointer = codec.read(store, place(tracker, tracker_id) + ".json")
    except errors.RecordCorrupt:
        return None
    if not pointer:
        return None
    with contextlib.suppress(errors.RecordCorrupt):  # A damaged log cannot deny it.
        if recorded(RunLog(store, pointer["run"]), tracker).get("id") != tracker_id:
            return None
    return str(pointer["run"])
