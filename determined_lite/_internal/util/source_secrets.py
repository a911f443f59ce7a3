"""Hiding the secrets that are written into source and config files, and leaving the code around them."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from determined_lite._internal.util import secrets
from determined_lite._internal.util.secret_rules import (
    MASK,
    SHORTEST_SECRET,
    is_path,
    is_secret,
    is_secret_name,
    mask_credentials,
)

_QUOTED = r"""[bfr]{0,2}(?P<quote>"{3}|'{3}|["'])(?P<value>(?:(?!(?P=quote))[^\\]|\\.){1,4000})(?P=quote)"""
# Only names with these words can be a secret's, and few lines have one.
_TELLING = re.compile(r"pass|pwd|secret|credential|connection|webhook|auth|key|token|pat", re.IGNORECASE)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
_DEFAULT = rf"(?:default=)?{_QUOTED}"
# These match name = "x", name: str = "x", "name": "x" and environ["NAME"] = "x", and then
# getenv("NAME", "x"), getenv("NAME") or "x", and add_argument("--name", default="x"). A lookahead lets
# matches overlap.
_IN_CODE = [
    re.compile(rf"""{_NAME}(?=(?:["']\]?)? *(?:(?::[\w .|\[\]]+)?=|:) *(?:\(\s*)?{_QUOTED})"""),
    re.compile(rf"""(?:(?:get|put)env|environ\.\w+)\(\s*["']{_NAME}(?=["'](?:,|\)\s*or)\s*{_DEFAULT})"""),
    re.compile(rf"""["'](?P<name>--[\w-]+)(?=["'],[^()]{{0,300}}?default={_QUOTED})"""),
    re.compile(rf"""["'](?P<name>--[\w-]+)(?=["'],\s*{_QUOTED})"""),
    re.compile(rf"""(?P<name>--[\w-]+)(?= +{_QUOTED})"""),
    re.compile(r"""(?P<name>--[\w-]+)(?=[= ](?P<value>[^-\s"'][^\s"']{7,}))"""),
]
_LOGIN = re.compile(rf"""\blogin\((?:key=|token=)?{_QUOTED}""")
_LOGIN_COMMAND = re.compile(r"""\bwandb +login +(?:--\S+ +)*["']?(?P<value>[\w-]{40,})""")
_LIST = re.compile(rf"""{_NAME}["']? *(?:(?::[\w .|\[\]]+)?=|:) *[\[(](?P<items>\s*["'][^\[\]()]*)[\])]""")
_ITEM = re.compile(_QUOTED)
_UNQUOTED = re.compile(rf"""{_NAME}(?=[ \t]*(?:=|:[ \t])[ \t]*(?P<value>[^\s"'#][^\s,]*))""")
# These stand for a secret that is kept elsewhere, or for none.
_REFERENCE = re.compile(r".*(\{.*\}|%\(?\w*\)?s$).*|[$`<&*|>\[{!-].*|[A-Z]+(_[A-Z]+)+|\?\?\?|~", re.DOTALL)
_NO_VALUE = re.compile(r"null|none|true|false|yes|no|[\d.]{1,7}", re.IGNORECASE)
_LITERAL = re.compile(r"""[^"'\n]{12,}""")
_YAML = (".yaml", ".yml")
_VARIABLES = "environment_variables"
_ASSIGNED = re.compile(r"=(?P<value>.*\S)", re.DOTALL)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY")


def holds_private_key(text: str) -> bool:
    return _PRIVATE_KEY.search(text) is not None


def mask_files(texts: Mapping[str, str]) -> dict[str, str]:
    """The texts, by path, with secrets hidden. One that a file names as such is hidden in all of them."""
    found: set[str] = set()
    masked = {path: _mask(path, text, found) for path, text in texts.items()}
    for value in secrets.spellings(filter(secrets.is_distinctive, found), secrets.known()):
        masked = {path: text.replace(value, MASK) for path, text in masked.items()}
    return masked


def _mask(path: str, text: str, found: set[str]) -> str:
    logins = (*_LOGIN.finditer(text), *_LOGIN_COMMAND.finditer(text)) if "login" in text else ()
    spans = {it.span("value") for it in logins if not _REFERENCE.fullmatch(it["value"])}
    if _TELLING.search(text):
        for pattern in _IN_CODE if path.endswith(".py") else [*_IN_CODE, _UNQUOTED]:
            spans |= {
                it.span("value") for it in pattern.finditer(text) if _is_secret(it["name"], it["value"])
            }
        spans.update(_in_lists(text))
        values = [value for value in _in_settings(path, text) if not _REFERENCE.fullmatch(value)]
        found.update(values)
        # An unquoted value may go on after a space or a comma.
        spans |= {(at, at + len(value)) for at, _ in spans for value in values if text.startswith(value, at)}
    found.update(text[start:end] for start, end in spans)
    pieces, done = [], 0
    for start, end in sorted({*spans, *_variable_values(path, text)}, key=lambda span: (span[0], -span[1])):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return _LITERAL.sub(_mask_literal, "".join([*pieces, text[done:]]))


def _in_lists(text: str) -> Iterator[tuple[int, int]]:
    """Such a list may also hold the names of settings, so each item must look like a credential."""
    for listed in _LIST.finditer(text):
        if is_secret_name(listed["name"]) or listed["name"] == "auth":
            for item in _ITEM.finditer(text, *listed.span("items")):
                if _is_secret("key", item["value"]):
                    yield item.span("value")


def _is_secret(name: str, value: str) -> bool:
    if not _TELLING.search(name) or not is_secret(name, value):
        return False
    if _REFERENCE.fullmatch(value) or _NO_VALUE.fullmatch(value) or is_path(value):
        return False
    return is_secret_name(name) or len(value) >= SHORTEST_SECRET


def _mask_literal(literal: re.Match[str]) -> str:
    masked = mask_credentials(text := literal[0])
    return text if all(map(_REFERENCE.fullmatch, secrets.hidden(text, masked))) else masked


def _in_settings(path: str, text: str) -> Iterator[str]:
    """Parsing also finds the values in a list, in a block of text, and in a section of secrets."""
    if path.endswith(".json"):
        with contextlib.suppress(ValueError, RecursionError):
            yield from secrets.found_in(json.loads(text))
    elif path.endswith(_YAML) and any(map(is_secret_name, re.findall(r"([\w.-]+):", text))):
        for names, scalar in _yaml_scalars(text):
            if any(map(is_secret_name, names)):
                yield from scalar.value.split("\n")


def _variable_values(path: str, text: str) -> Iterator[tuple[int, int]]:
    """An experiment's record holds no value of its `environment_variables`, so its source holds none."""
    if path.endswith((*_YAML, ".json")) and _VARIABLES in text:
        for names, scalar in _yaml_scalars(text):
            start, end = scalar.start_mark.index, scalar.end_mark.index - (scalar.style in ("'", '"'))
            if _VARIABLES in names and (found := _ASSIGNED.search(text, start, end)):
                yield found.span("value")


def _yaml_scalars(text: str) -> Iterator[tuple[list[str], Any]]:
    """The event of each value, with the keys that lead to it."""
    from ruamel.yaml import YAML, events
    from ruamel.yaml.error import YAMLError

    # Events, unlike values, need no tags to be known and do not multiply with aliases.
    names: list[str | None] = []  # the key at each depth; None where a key comes next, "" in a list
    with contextlib.suppress(YAMLError):
        for event in YAML(typ="safe", pure=True).parse(text):
            if isinstance(event, events.CollectionStartEvent):
                names.append(None if isinstance(event, events.MappingStartEvent) else "")
                continue
            if isinstance(event, events.CollectionEndEvent):
                names.pop()
            elif isinstance(event, events.ScalarEvent) and names and names[-1] is None:
                names[-1] = event.value or "~"
                continue
            elif isinstance(event, events.ScalarEvent):
                yield list(filter(None, names)), event
            if names and names[-1]:
                names[-1] = None
