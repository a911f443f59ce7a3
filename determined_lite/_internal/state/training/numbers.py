"""The floats in a module's attributes that training has changed, such as a dropout rate or a temperature.

Whole numbers and flags are left alone, since they often say that this process has filled a cache.
"""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import kinds

Numbers = dict[str, dict[str, float]]  # by the prefix of a module, and then by attribute


def read(modules: Mapping[str, Any]) -> Numbers:
    found = {
        prefix: {name: float(value) for name, value in vars(module).items() if _is_number(value)}
        for prefix, module in modules.items()
    }
    return {prefix: values for prefix, values in found.items() if values}


def changes(modules: Mapping[str, Any], built: Numbers) -> dict[str, list[str]]:
    """The first and the present value by name. They are text, because JSON has no infinity."""
    found = {}
    for prefix in built.keys() & modules.keys():
        attributes = vars(modules[prefix])
        for name, first in built[prefix].items():
            now = attributes.get(name)
            # A tensor beside the number may be a cache that was computed from it.
            if isinstance(now, float) and now != first and not any(map(kinds.is_tensor, attributes.values())):
                found[prefix + name] = [repr(first), repr(float(now))]
    return dict(sorted(found.items()))


def restore(modules: Mapping[str, Any], saved: Mapping[str, list[str]]) -> None:
    """A number that the script now builds differently is the user's change, and stays."""
    for key, (first, now) in saved.items():
        prefix = key[: key.rfind(".") + 1]
        attributes = vars(modules[prefix]) if prefix in modules else {}
        name = key[len(prefix) :]
        if _is_number(attributes.get(name)) and repr(float(attributes[name])) == first:
            attributes[name] = float(now)


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**53)
