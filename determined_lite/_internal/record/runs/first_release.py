"""The name prefix that the first release gave a command's runs, so that they are still found.

A prefix is made from the masked arguments, and that release masked other things. These rules must not change.
"""

import re
from collections.abc import Sequence

from determined_lite._internal.record.runs.identity import Identity

_MASK = "********"
_SECRET_NAME = re.compile(
    r"passw(or)?d|secret|credential|connection.?string|webhook|(api|access|account|private).?key"
    r"|(wandb|comet|openai).?(key|token)$"
    r"|(^[-+]*|\.|(hf|hub|auth|access|api|session|bearer|beaker|slack|github|gh|sas|user).?)token$",
    re.IGNORECASE,
)
_JSON_FIELD = re.compile(r'("([\w.-]+)"\s*:\s*")(?:[^"\\]|\\.)+')
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?:@[^/@\s?#,'\"]+)*(?=@)")
_URL_SIGNATURE = re.compile(r"([?&][\w-]*(?:sig|signature|token|credential|key)=)[^&\s]+", re.IGNORECASE)
_SHELL_WORDS = re.compile(r"""((?:"[^"]*"|'[^']*'|\S)+)""")
_WEBHOOK_PATH = re.compile(r"(?<=://hooks\.slack\.com/)[^\s'\"]+")


def command_prefix(identity: Identity, command: Sequence[str]) -> str:
    """`command` ends with the identity's arguments, unmasked."""
    arguments = command[len(command) - len(identity.arguments) :]
    return identity._replace(arguments=_masked(arguments)).name_prefixes({})[1]


def _masked(arguments: Sequence[str]) -> list[str]:
    masked = []
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        words = _SHELL_WORDS.split(argument)
        if _SECRET_NAME.search(flag) and not argument.startswith("-"):
            shown = _MASK
        elif equals and value and " " not in name and _SECRET_NAME.search(name):
            shown = f"{name}={_MASK}"
        elif len(words) > 3:
            words[1::2] = _masked(words[1::2])
            shown = "".join(words)
        else:
            shown = _URL_PASSWORD.sub(_MASK, _WEBHOOK_PATH.sub(_MASK, argument))
            shown = _URL_SIGNATURE.sub(rf"\1{_MASK}", shown)
        masked.append(_JSON_FIELD.sub(_masked_field, shown))
        flag = argument if argument.startswith("-") and not equals else ""
    return masked


def _masked_field(field: re.Match[str]) -> str:
    return field[1] + _MASK if _SECRET_NAME.search(field[2]) else field[0]
