"""The settings of a Beaker launch: the site's file, overridden by the command line."""

import os
import pathlib
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, WrapValidator

from determined_lite._internal.launch.container_command import reveals_secret
from determined_lite._internal.search.errors import suggestion
from determined_lite._internal.search.yaml_file import Document, Path
from determined_lite._internal.util import secrets

CONFIG_VARIABLE = "DET_LITE_BEAKER_CONFIG"

_BEAKER_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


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


def _expecting(advice: str) -> WrapValidator:
    """Replace pydantic's message with one that says what to write."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except pydantic.ValidationError:
            # A mapping or a list is not quoted, because it may hold a secret.
            raise ValueError(advice + (f", not {value!r}" if isinstance(value, str | int) else "")) from None

    return WrapValidator(validate)


def _matching(pattern: str) -> StringConstraints:
    return StringConstraints(strip_whitespace=True, pattern=f"^(?:{pattern})$")


def _parsed_by(parse: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(validate)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _as_variables(given: object, info: pydantic.ValidationInfo) -> dict[str, str]:
    """Accept a mapping or NAME=VALUE items. A bare NAME means the secret, or our variable, of that name."""
    variables: dict[str, Any] = {}
    if isinstance(given, dict):
        variables = given
    else:
        for name, equals, value in (str(item).partition("=") for item in _as_list(given)):
            default = name if info.field_name == "secret" else os.environ.get(name)
            variables[name] = value if equals else default
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError("write NAME=VALUE, with letters, digits and _ in the name")
        if not isinstance(value, str):
            raise ValueError(f"{name} has no value")
        if info.field_name == "secret" and not re.fullmatch(_BEAKER_NAME, value):
            raise ValueError(f"give {name} the name of a secret in the workspace, not the secret itself")
        if info.field_name == "env" and reveals_secret(value, secrets.mask(value, name)):
            raise ValueError(
                f"{name} looks like a secret, and all who see the experiment could read it. "
                f"Store it with `beaker secret write`, and pass --secret {name}=SECRET_NAME"
            )
    return variables


_ONE_OR_MORE = BeforeValidator(_as_list)
_EXPECTING_TEXT = _expecting("give one word or line of text")

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), _EXPECTING_TEXT]
_Name = Annotated[str, _matching(r"[^\s,;]+"), _expecting("give a name without spaces or commas")]
_TaskName = Annotated[str, _matching(_BEAKER_NAME), _expecting("give letters, digits and . _ -")]
_Duration = Annotated[
    str, _matching(r"[0-9]+(\.[0-9]+)?[smh]"), _expecting("give a number with s, m or h, such as 8h")
]
_Size = Annotated[
    str, _matching(r"(?i)[0-9]+(\.[0-9]+)? ?[kmgt]i?b?"), _expecting("give a size such as 10GiB")
]
_Priority = Annotated[
    Literal["low", "normal", "high", "urgent", "immediate"],
    BeforeValidator(lambda value: str(value).strip().lower()),
    _expecting("give low, normal, high, urgent or immediate"),
]
_Switch = Annotated[bool, _expecting("give true or false")]
_Folder = Annotated[_Text, _parsed_by(Mount.of_folder)]
_Dataset = Annotated[_Text, _parsed_by(Mount.of_dataset)]
_Variables = Annotated[dict[str, str], BeforeValidator(_as_variables)]


class Settings(pydantic.BaseModel, frozen=True, hide_input_in_errors=True):
    """Each field is an option of `det-lite launch beaker`, and a key of the site's file."""

    cluster: Annotated[tuple[_Name, ...], _ONE_OR_MORE] = ()
    budget: _Name | None = None
    image: _Name | None = None
    workspace: _Name | None = None
    description: Annotated[str, _EXPECTING_TEXT] | None = None
    task_name: _TaskName = "task"
    priority: _Priority = "normal"
    preemptible: _Switch = False
    min_runtime: _Duration | None = None
    gpus: Annotated[int, Field(ge=0, le=1024), _expecting("give a whole number from 0 to 1024")] = 0
    shared_memory: _Size | None = None
    nodes: Annotated[int, Field(ge=1, le=10_000), _expecting("give a whole number from 1 to 10000")] = 1
    retries: Annotated[int, Field(ge=0, le=10), _expecting("give a whole number from 0 to 10")] = 0
    pure_docker_mode: _Switch = False
    shared_folder: _Folder | None = None
    beaker_datasets: Annotated[tuple[_Dataset, ...], _ONE_OR_MORE] = ()
    mount: Annotated[tuple[_Folder, ...], _ONE_OR_MORE] = ()
    env: _Variables = {}
    secret: _Variables = {}
    hook: Annotated[tuple[_Text, ...], _ONE_OR_MORE] = ()
    storage: _Text | None = None
    supervise: _Switch = True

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
        value = _validated(key, value, f"--{key}")
        if isinstance(value, dict):
            for name in value:
                values.get("secret" if key == "env" else "env", {}).pop(name, None)
            value = {**values.get(key, {}), **value}
        elif isinstance(value, tuple) and key != "cluster":
            value = (*values.get(key, ()), *value)
        values[key] = value
    if options.get("preemptible") and not options.get("min_runtime"):
        values.pop("min_runtime", None)
    settings = Settings.model_construct(**values)
    for key in ("cluster", "image"):
        if not getattr(settings, key):
            raise ValueError(f"Give --{key}, or set `{key}` in {config or default_site_file()}.")
    if both := sorted(settings.env.keys() & settings.secret.keys()):
        raise ValueError(f"{both[0]} is given both a value and a secret. Keep one.")
    return settings


def default_site_file() -> pathlib.Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return pathlib.Path(os.environ.get(CONFIG_VARIABLE) or pathlib.Path(folder, "det-lite", "beaker.yaml"))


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
    document = _SiteFile(path, is_text=lambda _: True)
    known = list(Settings.model_fields)
    values = {}
    for written, value in document.data.items():
        key, place = written.replace("-", "_"), document.place_of((written,))
        if key not in known:
            raise ValueError(f"{place}: there is no setting {written!r}. {suggestion(key, known)}")
        if key in values:
            raise ValueError(f"{place}: {key} is set twice. Remove one.")
        if value is not None:
            values[key] = _validated(key, value, f"{place}: {written}")
    return values


def _validated(key: str, value: object, source: str) -> Any:
    """Validate one setting alone, so that an error can name the option or the line that it came from."""
    try:
        return getattr(Settings.model_validate({key: value}), key)
    except pydantic.ValidationError as error:
        raise ValueError(f"{source}: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None


def _normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
