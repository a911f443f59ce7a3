"""Keeping credentials out of logs, records and messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

MASK = "********"

# "token" alone is too common in machine learning (eos_token, max_tokens) to match anywhere in a name.
_SECRET_NAME = re.compile(
    r"passw(or)?d|secret|credential|connection.?string|webhook|(api|access|account|private).?key"
    r"|(wandb|comet|openai).?(key|token)$"
    r"|(^[-+]*|\.|(hf|hub|auth|access|api|session|bearer|beaker|slack|github|gh|sas|user).?)token$",
    re.IGNORECASE,
)
_SECRET_SECTION = re.compile(r"secrets|credentials|api.?keys", re.IGNORECASE)
_JSON_FIELD = re.compile(r'("([\w.-]+)"\s*:\s*")(?:[^"\\]|\\.)+')
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?:@[^/@\s?#,'\"]+)*(?=@)")
_URL_SIGNATURE = re.compile(r"([?&][\w-]*(?:sig|signature|token|credential|key)=)[^&\s]+", re.IGNORECASE)
_SHELL_WORDS = re.compile(r"""((?:"[^"]*"|'[^']*'|\S)+)""")
_WEBHOOK_PATH = re.compile(r"(?<=://hooks\.slack\.com/)[^\s'\"]+")


def mask_text(text: str) -> str:
    """Hide the credentials of any URL in `text`."""
    return _URL_SIGNATURE.sub(rf"\1{MASK}", _URL_PASSWORD.sub(MASK, _WEBHOOK_PATH.sub(MASK, text)))


def mask(value: Any, name: str = "") -> Any:
    """A copy of plain data with the strings under secret-looking keys hidden."""
    if isinstance(value, Mapping):
        section = name if _SECRET_SECTION.fullmatch(name) else ""
        return {key: mask(item, section or str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask(item, name) for item in value]
    if isinstance(value, str) and value:
        return MASK if _SECRET_NAME.search(name) else mask_text(value)
    return value


def _mask_json_fields(text: str) -> str:
    return _JSON_FIELD.sub(lambda field: field[1] + MASK if _SECRET_NAME.search(field[2]) else field[0], text)


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line with the values of `--api-key X` and `password=X` hidden, also inside `sh -c "..."`."""
    masked = []
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        words = _SHELL_WORDS.split(argument)
        if _SECRET_NAME.search(flag) and not argument.startswith("-"):
            shown = MASK
        elif equals and value and " " not in name and _SECRET_NAME.search(name):
            shown = f"{name}={MASK}"
        elif len(words) > 3:
            words[1::2] = mask_arguments(words[1::2])
            shown = "".join(words)
        else:
            shown = mask_text(argument)
        masked.append(_mask_json_fields(shown))
        flag = argument if argument.startswith("-") and not equals else ""
    return masked
