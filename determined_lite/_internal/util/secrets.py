"""Keeping secrets out of all that is stored or sent as text.

Settings (hparams, arguments, variables and storage configs) show by their names which values are secret.
The process remembers those values, and hides them wherever else they turn up.
"""

import contextlib
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from determined_lite._internal.util.secret_rules import (
    MASK as MASK,
    SHORTEST_SECRET,
    is_path,
    is_secret,
    is_secret_name,
    mask_credentials,
)

_SECRET_SECTION = re.compile(r"secrets|credentials|api.?keys", re.IGNORECASE)
# A field with a quoted value, in JSON or in an object's repr.
_FIELD = re.compile(r"""((?<![\w.-])([\w.-]+)(?:["']\s*:\s*|=)(["']))((?:(?!\3)[^\\]|\\.)+)""")
_SHELL_WORDS = re.compile(r"""((?:"[^"]*"|'[^']*'|\S)+)""")
_MASKED_OPTION = re.compile(rf"([\w.+-]+=)?{re.escape(MASK)}")
# A password such as "postgres" is an ordinary word elsewhere.
_ORDINARY_WORD = re.compile(r"[a-z]{1,11}")
_NOT_TEXT = frozenset({float, int, bool, type(None)})


class _Known:
    """The secrets that this process has met, longest first, since one can contain another."""

    values: tuple[str, ...] = ()


def known() -> tuple[str, ...]:
    return _Known.values


def is_distinctive(value: str) -> bool:
    """Whether this secret can be hidden wherever it turns up, without garbling other text."""
    return not (is_path(value) or _ORDINARY_WORD.fullmatch(value))


def remember(values: Iterable[str]) -> None:
    """Hide these values from now on."""
    new = set(filter(is_distinctive, values))
    _Known.values = tuple(spellings(new.difference(_Known.values), _Known.values))


def remember_process(storage: object = None) -> None:
    """Remember the secrets in this process's arguments, variables and storage."""
    remember(given(sys.orig_argv + sys.argv, os.environ, storage))


def spellings(values: Iterable[str], besides: Iterable[str] = ()) -> list[str]:
    """How secrets can be printed: as they are, or escaped for Python, JSON or a URL. Longest first."""
    found = set(besides)
    for value in values:
        if len(value) >= SHORTEST_SECRET and MASK not in value:
            quoted = urllib.parse.quote(value, safe="", errors="replace")
            found |= {value, repr(value)[1:-1], json.dumps(value)[1:-1], quoted}
    return sorted(found, key=lambda value: (-len(value), value))


def given(command: Sequence[str], environment: Mapping[str, str], storage: object) -> set[str]:
    """The secrets that a command is given."""
    found = {part for pair in zip(command, mask_arguments(command), strict=True) for part in hidden(*pair)}
    settings = [environment, storage]
    for location in (storage, environment.get("DET_LITE_STORAGE")):
        with contextlib.suppress(ValueError):
            settings.append(json.loads(location) if isinstance(location, str) else None)
    return {part.strip("'\"") for part in found} | set(found_in(settings))


def found_in(value: Any, name: str = "") -> Iterator[str]:
    """The secrets that `mask()` hides in these settings."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from found_in(item, _inner_name(name, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from found_in(item, name)
    elif isinstance(value, str):
        yield from hidden(value, mask(value, name))


def hidden(text: str, masked: str) -> Sequence[str]:
    """The parts of `text` that `masked` hides."""
    if text == masked:
        return ()
    found = re.fullmatch("(.*?)".join(map(re.escape, masked.split(MASK))), text, re.DOTALL)
    return found.groups() if found else (text,)


def mask_text(text: str) -> str:
    """Hide known secrets, tokens and the credentials of URLs in free text."""
    text = mask_credentials(text)
    for value in _Known.values:
        text = text.replace(value, MASK)
    return text


def mask(value: Any, name: str = "") -> Any:
    """A copy of settings, which are plain data, with their secrets hidden."""
    if isinstance(value, Mapping):
        return {_mask_key(key): mask(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask(item, name) for item in value]
    if isinstance(value, str) and value:
        return MASK if is_secret(name, value) else _mask_fields(mask_text(value))
    return value


def mask_report(value: Any, name: str = "") -> Any:
    """Metrics or metadata with their secrets hidden. Data that holds no text is returned uncopied.

    Scripts read metadata back, so a name that only may be a secret's, such as `page_token`, hides nothing.
    """
    if isinstance(value, str):
        return MASK if len(value) >= SHORTEST_SECRET and is_secret_name(name) else mask_text(value)
    if isinstance(value, dict) and _Known.values and _holds_known("\0".join(map(str, value))):
        return {_mask_key(key): mask_report(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, dict) and not _NOT_TEXT.issuperset(map(type, value.values())):
        return {key: mask_report(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, list) and not _NOT_TEXT.issuperset(map(type, value)):
        return [mask_report(item, name) for item in value]
    return value


def _holds_known(text: str) -> bool:
    return any(map(text.__contains__, _Known.values))


def _mask_key(key: Any) -> Any:
    return mask_text(key) if isinstance(key, str) and _holds_known(key) else key


def _inner_name(name: str, key: object) -> str:
    return name if _SECRET_SECTION.fullmatch(name) else str(key)


def _mask_fields(text: str) -> str:
    if "'" not in text and '"' not in text:
        return text
    return _FIELD.sub(lambda field: field[1] + MASK if is_secret(field[2], field[4]) else field[0], text)


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line with the values of `--api-key X` and `password=X` hidden, also inside `sh -c "..."`."""
    masked = []
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        words = _SHELL_WORDS.split(argument)
        if not argument.startswith("-") and is_secret(flag, argument.strip("'\"")):
            shown = MASK
        elif equals and value and " " not in name and is_secret(name, value.strip("'\"")):
            shown = f"{name}={MASK}"
        elif len(words) > 3:
            words[1::2] = mask_arguments(words[1::2])
            shown = mask_text("".join(words))
        else:
            shown = mask_text(argument)
        masked.append(_mask_fields(shown))
        flag = argument if argument.startswith("-") and not equals else ""
    return masked


def alike(first: str, second: str) -> bool:
    """Whether two texts agree wherever neither is masked.

    A secret may change, and another release or process may have masked more or less of the same text.
    """
    return first == second or _covers(first, second) or _covers(second, first)


def _covers(masked: str, text: str) -> bool:
    if MASK not in masked:
        return False
    anything = ".+" if _MASKED_OPTION.fullmatch(masked) else r"[^\s&]+"
    return re.fullmatch(anything.join(map(re.escape, masked.split(MASK))), text, re.DOTALL) is not None
