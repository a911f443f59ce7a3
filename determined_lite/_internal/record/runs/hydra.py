"""Keeping Hydra's timestamps from making every start a new run."""

import copy
import re
from typing import Any

_TIMESTAMP = re.compile(r"\$\{(now:[^${}]*|hydra:(?:runtime\.output_dir|run\.dir|sweep\.dir))\}")

# This maps each timestamped string to its stable form. It is global because hparams are plain data, with no
# link to their config, by the time they are stored.
_stable_forms: dict[str, str] = {}


def resolve(config: Any) -> Any:
    """Convert an OmegaConf config to plain data, and register its timestamped strings for `stable_form`."""
    from omegaconf import OmegaConf

    values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True, enum_to_str=True)
    root = config._get_root()  # Interpolations may reach outside the part that was passed.
    if _TIMESTAMP.search(repr(OmegaConf.to_container(root))):
        frozen = copy.deepcopy(root)
        _freeze_timestamps(frozen)
        part = frozen if config is root else OmegaConf.select(frozen, config._get_full_key(None))
        _note_differences(values, OmegaConf.to_container(part, resolve=True, enum_to_str=True))
    return values


def stable_form(text: str) -> str:
    """`text`, with any timestamp in it replaced by the name of its interpolation."""
    return _stable_forms.get(text, text)


def _freeze_timestamps(node: Any) -> None:
    from omegaconf import OmegaConf

    raw: Any = OmegaConf.to_container(node)
    OmegaConf.set_readonly(node, False)
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            _freeze_timestamps(node[key])
        elif isinstance(value, str) and _TIMESTAMP.search(value):
            node[key] = _TIMESTAMP.sub(lambda found: "@" + found[1].partition(":")[0], value)


def _note_differences(value: Any, frozen: Any) -> None:
    if isinstance(value, dict) and isinstance(frozen, dict):
        for key in value.keys() & frozen.keys():
            _note_differences(value[key], frozen[key])
    elif isinstance(value, list) and isinstance(frozen, list):
        for pair in zip(value, frozen, strict=False):
            _note_differences(*pair)
    elif value != frozen and re.search("@(now|hydra)", str(frozen)):
        _stable_forms[str(value)] = str(frozen)
