"""The `--config KEY=VALUE` options of `det-lite continue`, and where a command line has the same keys."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from determined_lite._internal.util.spelling import did_you_mean

_LENGTH = re.compile(r"(?:searcher\.)?max_length(?:\.(batches|epochs|records))?")


class Value(NamedTuple):
    text: str
    parsed: Any


class Overrides(NamedTuple):
    hparams: dict[str, Value]  # by dotted name
    length: tuple[str | None, int] | None
    max_time: int | None


def parse(assignments: Sequence[str], stored: dict[str, Any]) -> Overrides:
    """`stored` are the run's hparams. Any other key is refused, since nothing would read it."""
    known = dict(_dotted(stored))
    hparams, length, max_time = {}, None, None
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise ValueError(f"--config takes KEY=VALUE, such as lr=0.001, not {key!r}.")
        key = key if key in known else key.removeprefix("hyperparameters.")
        if key in known:
            hparams[key] = Value(text, _converted(key, text, known[key]))
        elif found := _LENGTH.fullmatch(key):
            length = (found[1], _count(key, text))
        elif key.removeprefix("searcher.") == "max_time":
            max_time = _count(key, text)
        else:
            choices = [*known, "searcher.max_length"]
            hint = did_you_mean(key, choices) or f"Use one of {', '.join(choices[-30:])}."
            raise ValueError(f"--config {key}: the run has no such hparam. {hint}")
    return Overrides(hparams, length, max_time)


def _count(key: str, text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ValueError(f"--config {key} takes a whole number of 1 or more.")
    return int(text)


def _converted(key: str, text: str, old: Any) -> Any:
    """The value is YAML, in the type of the value that it replaces."""
    if isinstance(old, str):
        return text
    try:
        value = YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        raise ValueError(f"--config {key}: the value is not valid YAML.") from None
    is_number = type(value) in (int, float)
    if type(old) is float and is_number:
        return float(value)
    if type(old) is int and is_number:
        return int(value) if float(value).is_integer() else value
    if None not in (old, value) and type(value) is not type(old):
        raise ValueError(f"--config {key}: the run has {old!r:.60} there, and this is another kind of value.")
    return value


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _place(values: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a dotted key, and its name there. A name may have dots of its own."""
    for name, value in values.items():
        if isinstance(value, dict) and key.startswith(f"{name}."):
            return _place(value, key.removeprefix(f"{name}."))
    return values, key


def nested(hparams: Mapping[str, Value], stored: dict[str, Any]) -> dict[str, Any]:
    """The overrides, nested as `stored` is."""

    def folders(values: dict[str, Any]) -> dict[str, Any]:
        return {name: folders(value) for name, value in values.items() if isinstance(value, dict)}

    result = folders(stored)
    for key, value in hparams.items():
        holder, name = _place(result, key)
        holder[name] = value.parsed
    return _without_empty(result)


def _without_empty(values: dict[str, Any]) -> dict[str, Any]:
    pruned = {name: _without_empty(it) if isinstance(it, dict) else it for name, it in values.items()}
    return {name: value for name, value in pruned.items() if value != {}}


def _values_in(command: Sequence[str], key: str) -> Iterator[tuple[int, str, str]]:
    """Yield each word that gives `key` a value, as its index, the part before the value, and the value."""
    for index, word in enumerate(command):
        name, equals, value = word.partition("=")
        if name.lstrip("-+").replace("-", "_") != key.replace("-", "_"):
            continue
        following = command[index + 1 : index + 2]
        if equals:
            yield index, f"{name}=", value
        elif word.startswith("--") and following and not following[0].startswith("--"):
            yield index + 1, "", following[0]


def rewritten(command: Sequence[str], hparams: Mapping[str, Value]) -> tuple[list[str], set[str]]:
    """Put new values into `--lr X`, `--lr=X` and `lr=X`. Return the command, and the keys that it has."""
    words, found = list(command), set()
    for key, value in hparams.items():
        for index, start, _ in _values_in(command, key):
            if start or not isinstance(value.parsed, list | dict):  # Such an option takes several words.
                words[index] = start + value.text
                found.add(key)
    return words, found


def without_retyped(stored: dict[str, Any], old: Sequence[str], new: Sequence[str]) -> dict[str, Any]:
    """Leave out the hparams for which the `new` command has another option than the `old` one."""

    def given(command: Sequence[str], key: str) -> list[str]:
        flags = [word for word in command if re.sub("^--(no-)?", "", word).replace("-", "_") == key]
        return flags + [value for _, _, value in _values_in(command, key)]

    kept = copy.deepcopy(stored)
    for key, _ in _dotted(stored):
        if given(old, key) != given(new, key):
            holder, name = _place(kept, key)
            del holder[name]
    return kept
