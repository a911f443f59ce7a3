"""Hyperparameters: the forms that users give, the form that is stored, and differences."""

import contextlib
import dataclasses
import enum
import itertools
import marshal
import math
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from determined_lite._internal.record.runs import hydra
from determined_lite._internal.util import secrets, values

_CLASS = "__class__"  # the key that names the class of an object recorded by its attributes
_DEEPEST_OBJECT = 3
_DIGEST = " with digest "
_ELEMENTS_AT_ONCE = 100_000
_LONGEST_SHOWN = 120
_MOST_CHANGES_SHOWN = 20


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT = _Absent()

Changes = dict[str, tuple[Any, Any]]


def to_dict(hparams: object) -> dict[str, Any]:
    """Nested dicts of the user's own values, from a mapping, dataclass, namespace or Hydra config."""
    with _refusing_endless_nesting():
        converted = _nested({} if hparams is None else hparams)
    if not isinstance(converted, dict):
        raise TypeError(
            "hparams must be a mapping, a dataclass instance, an argparse namespace or a Hydra config, "
            f"not {type(hparams).__name__}"
        )
    return converted


@contextlib.contextmanager
def _refusing_endless_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError(
            "The hparams contain themselves, or nest too deeply to be recorded. "
            "Remove the value that refers back to them, or flatten them."
        ) from None


def _nested(value: Any) -> Any:
    # A caller who passes one of these types has imported its package, so we need not import it.
    omegaconf, argparse = sys.modules.get("omegaconf"), sys.modules.get("argparse")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return hydra.resolve(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, types.SimpleNamespace) or (argparse and isinstance(value, argparse.Namespace)):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _nested(item) for key, item in value.items()}
    return [_nested(item) for item in value] if type(value) is list else value


def merge(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in overrides.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def for_record(hparams: dict[str, Any]) -> dict[str, Any]:
    """Convert hparams to plain data without secrets, and remember those secrets, to hide them elsewhere."""
    with _refusing_endless_nesting():
        stable = _stable(hparams, ())
        if (masked := secrets.mask(stable)) != stable:
            secrets.remember(secrets.found_in(stable))
            masked = secrets.mask(stable)  # One hparam may repeat the secret of another.
        return dict(masked)


def _stable(value: Any, owners: tuple[int, ...]) -> Any:
    """A form that is the same in every process. `owners` are the ids of the objects that hold `value`."""
    if type(value) is str or isinstance(value, os.PathLike):
        return hydra.stable_form(str(value))
    value = _nested(value)
    if isinstance(value, dict):
        return {str(key): _stable(item, owners) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(item, owners) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_stable(item, owners) for item in value), key=repr)
    if isinstance(value, enum.Enum):
        return _stable(value.value, owners)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    try:
        return values.plain(value, "hparams")
    except (TypeError, ValueError):
        return _described(value, owners)


def _described(value: Any, owners: tuple[int, ...]) -> Any:
    """An object's repr. Where that says nothing or is cut short, its attributes or a digest complete it."""
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    if repr(value) == object.__repr__(value) and id(value) not in owners and len(owners) < _DEEPEST_OBJECT:
        # A script that ran with such an object must not be refused for what the object holds.
        with contextlib.suppress(Exception):
            if attributes := _stable(_public_attributes(value), (*owners, id(value))):
                return {_CLASS: text, **attributes}
    elif "..." in text and hasattr(value, "shape"):
        with contextlib.suppress(Exception):  # Sparse and meta tensors have no elements to list.
            return text + _DIGEST + _digest(value.to_numpy() if hasattr(value, "to_numpy") else value)
    return text


def _public_attributes(value: Any) -> dict[str, Any]:
    """Those of the object and its classes. Properties are left out, because reading one runs code."""
    found = {}
    for owner in reversed(type(value).__mro__):
        for name, item in vars(owner).items():
            if isinstance(item, types.MemberDescriptorType):
                found[name] = getattr(value, name, None)
            elif not hasattr(item, "__get__"):
                found[name] = item
    found |= getattr(value, "__dict__", {})
    return {name: item for name, item in found.items() if not name.startswith("_")}


def _digest(array: Any) -> str:
    digest, flat = xxhash.xxh3_64(repr(tuple(array.shape)).encode()), array.reshape(-1)
    for start in range(0, math.prod(array.shape), _ELEMENTS_AT_ONCE):
        elements = flat[start : start + _ELEMENTS_AT_ONCE].tolist()
        try:
            digest.update(marshal.dumps(elements, 2))  # Later versions depend on which objects are shared.
        except ValueError:
            digest.update(ascii(_stable(elements, ())).encode())
    return digest.hexdigest()


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Changes:
    """Map the dotted name of each changed hparam to its old and new values."""
    changes: Changes = {}
    for key in {**old, **new}:
        before, after = old.get(key, ABSENT), new.get(key, ABSENT)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            changes.update(differences(before, after, f"{prefix}{key}."))
        elif not _is_same(before, after):
            changes[f"{prefix}{key}"] = (before, after)
    return changes


def _is_same(old: Any, new: Any) -> bool:
    if old == new or repr(old) == repr(new):  # repr() makes NaN equal to NaN.
        return True
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return not differences(old, new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if not isinstance(old, str):
        return False
    # The first release recorded only the repr of an object or a large array.
    if isinstance(new, Mapping):
        return old == new.get(_CLASS)
    return isinstance(new, str) and (secrets.alike(old, new) or new.startswith(old + _DIGEST))


def describe(changes: Changes) -> str:
    shown = [_change(name, *pair) for name, pair in itertools.islice(changes.items(), _MOST_CHANGES_SHOWN)]
    more = len(changes) - len(shown)
    return "; ".join(shown) + (f"; and {more:,} more" if more else "")


def _change(name: str, old: Any, new: Any) -> str:
    """Of two long lists, show only the first items that differ."""
    if isinstance(old, list) and isinstance(new, list) and len(repr(old) + repr(new)) > _LONGEST_SHOWN:
        pairs = enumerate(itertools.zip_longest(old, new, fillvalue=ABSENT))
        index, pair = next((index, pair) for index, pair in pairs if not _is_same(*pair))
        lengths = "" if len(old) == len(new) else f" ({len(old):,} -> {len(new):,} items)"
        return _change(f"{name}[{index}]", *pair) + lengths
    old = secrets.mask(old, name)  # The first release masked less.
    return f"{name}: {shortened(repr(old))} -> {shortened(repr(new))}"


def shortened(text: str) -> str:
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]} ... {text[-half:]}"
