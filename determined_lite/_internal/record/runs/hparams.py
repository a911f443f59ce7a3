"""Hyperparameters: the forms that users give, the form that is stored, and differences."""

import dataclasses
import enum
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.record.runs import hydra
from determined_lite._internal.util import secrets, values


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT = _Absent()

Changes = dict[str, tuple[Any, Any]]


def to_dict(hparams: object) -> dict[str, Any]:
    """Nested dicts of the user's own values, from a mapping, dataclass, namespace or Hydra config."""
    converted = _nested({} if hparams is None else hparams)
    if not isinstance(converted, dict):
        raise TypeError(
            "hparams must be a mapping, a dataclass instance, an argparse namespace or a Hydra config, "
            f"not {type(hparams).__name__}"
        )
    return converted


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
    """Convert hparams to plain data without secrets. The result is the same in every process."""
    return dict(secrets.mask(_stable(hparams)))


def _stable(value: Any) -> Any:
    value = _nested(value)
    if type(value) is str or isinstance(value, os.PathLike):
        return hydra.stable_form(str(value))
    if isinstance(value, dict):
        return {str(key): _stable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_stable, value), key=repr)
    if isinstance(value, enum.Enum):
        return _stable(value.value)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    try:
        return values.plain(value, "hparams")
    except (TypeError, ValueError):
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Changes:
    """Map the dotted name of each changed hparam to its old and new values."""
    changes: Changes = {}
    for key in {**old, **new}:
        before, after = old.get(key, ABSENT), new.get(key, ABSENT)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            changes.update(differences(before, after, f"{prefix}{key}."))
        elif before != after and repr(before) != repr(after):  # repr() makes NaN equal to NaN.
            changes[f"{prefix}{key}"] = (before, after)
    return changes


def describe(changes: Changes) -> str:
    return "; ".join(f"{name}: {old!r} -> {new!r}" for name, (old, new) in changes.items())
