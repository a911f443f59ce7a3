"""Checks on the arguments of the built-in hooks."""

import importlib.util
from collections.abc import Sequence

from determined_lite._internal.util.extras import missing_extra


def check_types(hook: object, kind: type, **arguments: object) -> None:
    """Raise unless each argument is a `kind` or None."""
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, kind) or (kind is int and isinstance(value, bool))):
            raise TypeError(
                f"{name} of the {type(hook).__name__} hook must be of type {kind.__name__}, "
                f"not {type(value).__name__}."
            )


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_installed(hook: object, module: str, extra: str) -> None:
    """Check without the slow import. A plain folder of that name, as W&B leaves, does not count."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise missing_extra(f"The {type(hook).__name__} hook", extra)
