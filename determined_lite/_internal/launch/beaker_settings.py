"""The settings of a Beaker launch: the site's file, with the command line over it."""

import dataclasses
import os
import pathlib
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from determined_lite._internal.search.errors import suggestion
from determined_lite._internal.search.yaml_file import Document, Path
from determined_lite._internal.util import secrets

CONFIG_VARIABLE = "DET_LITE_BEAKER_CONFIG"

_PRIORITIES = ("low", "normal", "high", "urgent", "immediate")
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_BEAKER_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_RANGES = {"gpus": (0, 1024), "nodes": (1, 10_000), "retries": (0, 10)}
_SWITCHES = ("preemptible", "pure_docker_mode", "supervise")
_LISTS = ("cluster", "beaker_datasets", "mount", "hook")
_TABLES = ("env", "secret")
_FORMS = {
    "min_runtime": (r"\d+(\.\d+)?[smh]", "a number with s, m or h, such as 8h"),
    "shared_memory": (r"(?i)\d+(\.\d+)? ?[kmgt]i?b?", "a size such as 10GiB"),
    "task_name": (_BEAKER_NAME.pattern, "letters, digits and . _ -"),
    **dict.fromkeys(
        ("budget", "cluster", "image", "workspace"), (r"[^\s,;]+", "a name without spaces or commas")
    ),
}


class Mount(NamedTuple):
    target: str
    kind: str  # Beaker's name for the source: host_path, weka or beaker
    source: str
    sub_path: str | None = None

    @classmethod
    def of_folder(cls, text: str) -> "Mount":
        if found := re.fullmatch(r"weka://([\w.-]+)(?:/([^:]*))?:(/[^:]*)", text):
            return cls(_normal(found[3]), "weka", found[1], (found[2] or "").strip("/") or None)
        if found := re.fullmatch(r"(/[^:]*)(?::(/[^:]*))?", text):
            return cls(_normal(found[2] or found[1]), "host_path", _normal(found[1]))
        raise ValueError(f"{text!r} is not a mount. Write /PATH, /HOST_PATH:/PATH or weka://BUCKET:/PATH")

    @classmethod
    def of_dataset(cls, text: str) -> "Mount":
        if found := re.fullmatch(r"(/[^:]*):(\w[\w./-]*)", text):
            return cls(_normal(found[1]), "beaker", found[2])
        raise ValueError(f"{text!r} is not a dataset mount. Write /PATH:DATASET_ID, such as /models:01HQXG")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is an option of `det-lite launch beaker`, and a key of the site's file."""

    cluster: tuple[str, ...] = ()
    budget: str | None = None
    image: str | None = None
    workspace: str | None = None
    description: str | None = None
    task_name: str = "task"
    priority: str = "normal"
    preemptible: bool = False
    min_runtime: str | None = None
    gpus: int = 0
    shared_memory: str | None = None
    nodes: int = 1
    retries: int = 0
    pure_docker_mode: bool = False
    shared_folder: str | None = None
    beaker_datasets: tuple[str, ...] = ()
    mount: tuple[str, ...] = ()
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    secret: Mapping[str, str] = dataclasses.field(default_factory=dict)
    hook: tuple[str, ...] = ()
    storage: str | None = None
    supervise: bool = True

    def mounts(self) -> list[Mount]:
        shared = [] if self.pure_docker_mode or self.shared_folder is None else [self.shared_folder]
        found = [*map(Mount.of_folder, (*shared, *self.mount)), *map(Mount.of_dataset, self.beaker_datasets)]
        by_target: dict[str, Mount] = {}
        for mount in found:
            if (other := by_target.setdefault(mount.target, mount)) != mount:
                raise ValueError(f"{other.source} and {mount.source} are both mounted at {mount.target}.")
        return list(by_target.values())


def load_settings(config: str | None, options: Mapping[str, Any]) -> Settings:
    """`options` are the command line's, with None or an empty list for those not given."""
    values = _read_site_file(config)
    for key, value in options.items():
        if value is None or value == []:
            continue
        try:
            value = _checked(key, value)
        except ValueError as error:
            raise ValueError(f"--{key}: {error}.") from None
        if key in _TABLES:
            for name in value:
                values.get("secret" if key == "env" else "env", {}).pop(name, None)
            value = {**values.get(key, {}), **value}
        elif key in _LISTS and key != "cluster":
            value = (*values.get(key, ()), *value)
        values[key] = value
    if options.get("preemptible") and not options.get("min_runtime"):
        values.pop("min_runtime", None)
    settings = Settings(**values)
    for key in ("cluster", "image"):
        if not getattr(settings, key):
            raise ValueError(f"Give --{key}, or set `{key}` in {config or default_site_file()}.")
    if both := sorted(settings.env.keys() & settings.secret.keys()):
        raise ValueError(f"{both[0]} is given both a value and a secret. Keep one.")
    return settings


def default_site_file() -> pathlib.Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return pathlib.Path(os.environ.get(CONFIG_VARIABLE) or pathlib.Path(folder, "det-lite", "beaker.yaml"))


def reveals_secret(value: str, masked: str) -> bool:
    """A path, a number or a shell's variable under a secret-looking name gives nothing away."""
    return value != masked and not re.search(r"(^|=)(/[^=]*|[\d.]+)$|\$", value)


class _SiteFile(Document):
    def _parse(self, text: str, path: Path) -> Any:
        data = super()._parse(text, path)
        if not isinstance(data, dict | None):
            raise ValueError(f"{self.place_of(())} holds no `key: value` lines, such as `budget: ai2/lab`.")
        return data or {}


def _read_site_file(config: str | None) -> dict[str, Any]:
    path = pathlib.Path(config).expanduser() if config else default_site_file()
    if not path.is_file():
        if config or os.environ.get(CONFIG_VARIABLE):
            raise ValueError(f"The Beaker settings file {path} does not exist.")
        return {}
    document = _SiteFile(
        path, lambda at: not at or str(at[0]).replace("-", "_") not in (*_RANGES, *_SWITCHES)
    )
    known = [field.name for field in dataclasses.fields(Settings)]
    values = {}
    for written, value in document.data.items():
        key, place = written.replace("-", "_"), document.place_of((written,))
        if key not in known:
            raise ValueError(f"{place}: there is no setting {written!r}. {suggestion(key, known)}")
        if key in values:
            raise ValueError(f"{place}: {key} is set twice. Remove one.")
        try:
            if value is not None:
                values[key] = _checked(key, value)
        except ValueError as error:
            raise ValueError(f"{place}: {written}: {error}.") from None
    return values


def _checked(key: str, value: Any) -> Any:
    if key in _RANGES:
        least, most = _RANGES[key]
        number = int(value) if re.fullmatch(r"\d+", str(value), re.ASCII) else value
        if type(number) not in (int, float) or not least <= number <= most or number % 1:
            raise ValueError(f"give a whole number from {least} to {most}, not {value!r}")
        return int(number)
    if key in _SWITCHES:
        if str(value).lower() not in ("true", "false"):
            raise ValueError(f"give true or false, not {value!r}")
        return str(value).lower() == "true"
    if key in _TABLES:
        return _variables(key, value)
    if key in _LISTS:
        return tuple(_text(key, item) for item in (value if isinstance(value, list) else [value]))
    return _text(key, value)


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or (not value.strip() and key != "description"):
        raise ValueError("give one word or line of text")
    text = value if key == "description" else value.strip()
    if key in ("mount", "shared_folder"):
        Mount.of_folder(text)
    elif key == "beaker_datasets":
        Mount.of_dataset(text)
    elif key == "priority" and (text := text.lower()) not in _PRIORITIES:
        raise ValueError(f"{value!r} is not one of {', '.join(_PRIORITIES)}")
    elif key in _FORMS and not re.fullmatch(_FORMS[key][0], text, re.ASCII):
        raise ValueError(f"give {_FORMS[key][1]}, not {value!r}")
    return text


def _variables(key: str, given: object) -> dict[str, str]:
    variables = {}
    for name, value in given.items() if isinstance(given, dict) else _pairs(key, given):
        if not _VARIABLE_NAME.fullmatch(name):
            raise ValueError("write NAME=VALUE, with letters, digits and _ in the name")
        if not isinstance(value, str):
            raise ValueError(f"{name} has no value")
        if key == "secret" and not _BEAKER_NAME.fullmatch(value):
            raise ValueError(f"give {name} the name of a secret in the workspace, not the secret itself")
        if key == "env" and reveals_secret(value, secrets.mask(value, name)):
            raise ValueError(
                f"{name} looks like a secret, and all who see the experiment could read it. "
                f"Store it with `beaker secret write`, and pass --secret {name}=SECRET_NAME"
            )
        variables[name] = value
    return variables


def _pairs(key: str, given: object) -> Iterable[tuple[str, str | None]]:
    """A bare name stands for the secret of that name, or for the caller's variable."""
    for item in given if isinstance(given, list) else [given]:
        name, equals, value = str(item).partition("=")
        yield name, value if equals else name if key == "secret" else os.environ.get(name)


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
