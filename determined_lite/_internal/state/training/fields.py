"""Checks the fields that a checkpoint has beside an entry's value, before anything is loaded."""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import tree


def check(content: Mapping[str, Any]) -> None:
    """Call this inside `file_format.parsing`."""
    for part in content.get("parts", {}).values():
        check(part)
    for record in filter(None, [content.get("built"), *content.get("members", {}).values()]):
        tree.decode(record["values"], lambda *_: None)
    modes = content.get("modes", {})
    flags = [flag for name in ("training", "requires_grad") for flag in modes.get(name, {}).values()]
    for first, now in modes.get("numbers", {}).values():
        float(first), float(now)
    places = [
        *content.get("zero_gradients", ()),
        *(n for order in content.get("ddp", {}).values() for n in order),
    ]
    words = [name for group in content.get("names", ()) for name in group if name is not None]
    for path, hparam, _ in content.get("hparams", ()):
        words += [hparam, *(key for key in path if type(key) is not int)]  # Optax chains states in a tuple.
    for values, kind in ((flags, bool), (places, int), (words, str)):
        if not all(type(value) is kind for value in values):
            raise ValueError(f"a field about training holds something that is no {kind.__name__}")
