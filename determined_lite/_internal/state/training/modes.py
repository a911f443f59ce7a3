"""Saves what training has changed of `requires_grad`, of train and eval mode, and of modules' numbers.

Only differences from how the script built a model are stored. A model that a later start freezes in another
way therefore stays as that script wants it.
"""

from collections.abc import Mapping
from typing import Any

from determined_lite._internal.state import kinds
from determined_lite._internal.state.training import first_seen, numbers, wrappers

Flags = dict[str, dict[str, bool]]  # for each attribute, its value by the name of a module or parameter


class Modes:
    """The modes of one entry of the state."""

    def __init__(self, target: Any, parameters: Mapping[str, Any], *, is_untrained: bool) -> None:
        self.target = target
        self._modules = _modules(target)
        self._at_last_step: list[bool] = []
        self._built = _read(self._modules, parameters) if is_untrained else None
        self._numbers: numbers.Numbers = {}
        if self._built and self._modules:
            self._numbers = first_seen.remember(target, numbers.read(self._modules), "numbers")
            self._built = first_seen.remember(target, self._built)
            self.note_step()  # The script may save before a step, or keep its optimizer out of the state.

    def note_step(self) -> None:
        self._at_last_step = [module.training for module in self._modules.values()]

    def describe(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        flags = _read(self._modules, parameters)
        # A script that validates, saves and then calls train() does not repeat that call when it resumes.
        if self._at_last_step and not any(flags["training"].values()):
            flags["training"] = dict(zip(self._modules, self._at_last_step, strict=True))
        if self._built is None:
            return {"others": True} | {
                attribute: {name: False for name, value in values.items() if not value}
                for attribute, values in flags.items()
            }
        changes = {attribute: _changes(self._built[attribute], values) for attribute, values in flags.items()}
        found = changes if any(changes.values()) else {}
        changed = numbers.changes(self._modules, self._numbers)
        return {**found, "numbers": changed} if changed else found

    def restore(self, parameters: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        for attribute, owners in (("training", self._modules), ("requires_grad", parameters)):
            built = self._built[attribute] if self._built else {}
            for name, owner in owners.items():
                value = saved.get(attribute, {}).get(name, saved.get("others", built.get(name)))
                if value is not None and value != getattr(owner, attribute) and _can_change(owner):
                    setattr(owner, attribute, bool(value))
        numbers.restore(self._modules, saved.get("numbers", {}))
        self.note_step()


def _modules(target: Any) -> dict[str, Any]:
    found = wrappers.submodules(target) if kinds.is_module(target) else []
    return {prefix: module for module, prefix, _ in found if hasattr(module, "training")}


def _read(modules: Mapping[str, Any], parameters: Mapping[str, Any]) -> Flags:
    kind = kinds.import_torch().nn.Parameter if parameters else ()
    return {
        "training": {name: bool(module.training) for name, module in modules.items()},
        "requires_grad": {
            name: each.requires_grad for name, each in parameters.items() if isinstance(each, kind)
        },
    }


def _changes(built: Mapping[str, bool], now: Mapping[str, bool]) -> dict[str, bool]:
    return {} if now == built else {name: value for name, value in now.items() if value != built.get(name)}


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, kinds.import_torch().nn.Parameter)


def _can_change(owner: Any) -> bool:
    return kinds.is_module(owner) or (
        _is_parameter(owner) and (owner.is_floating_point() or owner.is_complex())
    )
