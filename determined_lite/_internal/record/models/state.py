"""The entries of a model's log, and their replay."""

from typing import Any

from determined_lite._internal.record.log import checks
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.manifest import is_uuid


def _is_id(value: Any) -> bool:
    return checks.is_text(value) and is_uuid(value)


_is_text, _is_count = checks.is_text, checks.is_count
_about = checks.having(
    checks.all_optional(
        description=_is_text,
        metadata=checks.is_mapping,
        labels=checks.list_of(_is_text),
        archived=checks.is_flag,
        username=_is_text,
        name=_is_text,
        notes=_is_text,
    )
)
_VERSION: checks.Shape = {"version": _is_count, "uuid": _is_id, "run": _is_text, "about": _about}
_SHAPES: dict[str, checks.Shape] = {
    "create": {"about": _about},
    "about": {"version": checks.or_none(_is_count), "about": _about},
    "version": _VERSION,
    "drop": {"version": _is_count},
    "remove": {},
    "released": {"versions": checks.list_of(_is_count)},
}
_is_versions = checks.list_of(checks.having({**_VERSION, "time": checks.is_time}))
_SNAPSHOT: checks.Shape = {
    "about": _about,
    "created": checks.or_none(checks.is_time),
    "updated": checks.is_time,
    "last": _is_count,
    "versions": _is_versions,
    "releasing": _is_versions,
}

FORMATS = dict.fromkeys(_SHAPES, 2)

# A version's number, the `uuid` and `run` of its checkpoint, its `time`, and its name and notes in `about`.
Version = dict[str, Any]


class ModelState:
    def __init__(self) -> None:
        self.about: dict[str, Any] = {}
        self.created: float | None = None  # None unless the model exists
        self.updated = 0.0
        self.last = 0  # The numbers up to this are spent, even if the model is removed and created again.
        self.versions: dict[int, Version] = {}
        self.releasing: dict[int, Version] = {}  # removed versions whose checkpoints may still be pinned

    @property
    def exists(self) -> bool:
        return self.created is not None

    def check(self, entry: Entry) -> None:
        checks.check(entry, {"type": checks.one_of(*_SHAPES), "time": checks.is_time})
        checks.check(entry, _SHAPES[entry["type"]])
        if entry["type"] == "version" and entry["version"] <= self.last:
            raise ValueError(f"the number {entry['version']} is already spent")

    def apply(self, entry: Entry) -> None:
        number = entry.get("version")
        match entry["type"]:
            case "create":
                self.about, self.created = dict(entry["about"]), entry["time"]
            case "about" if number is None:
                self.about = {**self.about, **entry["about"]}
            case "about" if number in self.versions:
                version = self.versions[number]
                self.versions[number] = {**version, "about": {**version["about"], **entry["about"]}}
            case "version":
                self.last = entry["version"]
                self.versions[self.last] = {name: entry[name] for name in (*_VERSION, "time")}
            case "drop":
                self.last = max(self.last, entry["version"])
                if number in self.versions:
                    self.releasing[number] = self.versions.pop(number)
            case "remove":
                self.releasing |= self.versions
                self.about, self.created, self.versions = {}, None, {}
            case "released":
                for released in entry["versions"]:
                    self.releasing.pop(released, None)
                return
        self.updated = entry["time"]

    def to_snapshot(self) -> dict[str, Any]:
        lists = {"versions": list(self.versions.values()), "releasing": list(self.releasing.values())}
        return {**vars(self), **lists}

    def load_snapshot(self, snapshot: dict[str, Any]) -> None:
        checks.check(snapshot, _SNAPSHOT)
        self.about, self.created = snapshot["about"], snapshot["created"]
        self.updated, self.last = snapshot["updated"], snapshot["last"]
        self.versions = {it["version"]: it for it in snapshot["versions"]}
        self.releasing = {it["version"]: it for it in snapshot["releasing"]}
