"""The hooks of an attempt: the script's own, and the built-in ones that a launcher asks for by name."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from determined_lite._internal.hooks.base import Hook
from determined_lite._internal.record.run_log import RunLog

VARIABLE = "DET_LITE_HOOKS"
OFFLINE_VARIABLE = "DET_LITE_OFFLINE"

# Each is imported only when a launcher asks for it.
_CLASSES = {
    "slack": "slack:Slack",
    "beaker": "beaker:Beaker",
    "wandb": "trackers.wandb:WandB",
    "comet": "trackers.comet:Comet",
}
_NO_HOOKS = "none"  # switches off the script's own, too
_NOT_TEXT = ("enabled", "update_interval")

Settings = Mapping[str, Mapping[str, Any] | None]


def checked_types(hooks: object) -> tuple[Hook, ...]:
    if not isinstance(hooks, Iterable) or isinstance(hooks, str):
        raise TypeError(f"hooks must be a list, such as [hooks.Slack()], not {type(hooks).__name__}")
    given = tuple(hooks)
    for hook in given:
        if not isinstance(hook, Hook):
            found = f"the class {hook.__name__}" if isinstance(hook, type) else f"a {type(hook).__name__}"
            raise TypeError(f"Each hook must be an instance of determined_lite.hooks.Hook, not {found}.")
    return tuple({id(hook): hook for hook in given}.values())


def prepare(own: Sequence[Hook]) -> tuple[Hook, ...]:
    """Add the launcher's hooks, unless the script has one of that kind, and check them all."""
    if os.environ.get(VARIABLE) == _NO_HOOKS:
        return ()
    added = [hook for hook in requested(os.environ) if not any(isinstance(h, type(hook)) for h in own)]
    hooks = (*own, *added)
    for hook in hooks:
        hook.check()
    return hooks


def check_run(hooks: Sequence[Hook], name: str, log: RunLog) -> None:
    for hook in hooks:
        hook._check_run(name, log)


def requested(variables: Mapping[str, str]) -> list[Hook]:
    """The variable holds JSON as in an experiment file, or `--hook` values with spaces between them."""
    text = variables.get(VARIABLE, "").strip()
    if text == _NO_HOOKS:
        return []
    try:
        settings = json.loads(text) if text.startswith("{") else _parse(text.split())
        return [build(name, arguments) for name, arguments in settings.items()]
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None


def environment(hooks: Settings | Sequence[str] | None, *, offline: bool = False) -> dict[str, str]:
    """Check the hooks of an experiment file or of `--hook`, and return variables that request them."""
    settings = hooks if isinstance(hooks, Mapping) else _parse(hooks or ())
    for name, arguments in settings.items():
        if isinstance(arguments, Mapping) and "webhook_url" in arguments:
            raise ValueError("A webhook URL is a secret, and would be stored. Set SLACK_WEBHOOK_URL instead.")
        build(name, arguments)
    variables = {VARIABLE: json.dumps(settings, default=str)} if settings else {}
    if offline:
        # The last two also apply to a script that uses W&B or Comet directly.
        variables |= {OFFLINE_VARIABLE: "1", "WANDB_MODE": "offline", "COMET_START_ONLINE": "0"}
        if os.environ.get("WANDB_MODE") == "disabled":
            variables["WANDB_MODE"] = "disabled"
    return variables


def build(name: str, arguments: object) -> Hook:
    import inspect
    import pkgutil

    if name not in _CLASSES:
        raise ValueError(f"There is no hook {name!r}. {_choices(name, _CLASSES)}")
    if not isinstance(arguments, Mapping | None):
        raise ValueError(
            f"The settings of the {name} hook must be a mapping, not {type(arguments).__name__}."
        )
    kind: type[Hook] = pkgutil.resolve_name(f"{__package__}.{_CLASSES[name]}")
    known = inspect.signature(kind).parameters
    for key in arguments or ():
        if key not in known:
            raise ValueError(f"The {name} hook has no setting {key!r}. {_choices(key, known)}")
    try:
        return kind(**(arguments or {}))
    except TypeError as error:
        raise ValueError(str(error)) from None


def _parse(values: Iterable[str]) -> Settings:
    settings: dict[str, dict[str, Any]] = {}
    for value in values:
        name, _, pairs = value.partition(":")
        arguments = settings.setdefault(name.lower(), {})
        for pair in filter(None, pairs.split(",")):
            key, equals, text = pair.partition("=")
            if not equals:
                raise ValueError("Write a hook as NAME or NAME:key=value,key=value, like wandb:project=lm.")
            literal = key in _NOT_TEXT and (text.isdecimal() or text.lower() in ("true", "false"))
            arguments[key] = json.loads(text.lower()) if literal else text
    return settings


def _choices(word: object, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."
