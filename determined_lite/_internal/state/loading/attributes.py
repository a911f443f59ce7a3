"""What a dataset or a function refers to."""

import collections
import ctypes
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

# These limits keep the check before each batch short. Larger containers hold samples, not settings.
_MOST_OBJECTS = 200
_MOST_ITEMS = 32

PLAIN = (type(None), bool, int, float, complex, str, bytes, numpy.generic)
ABSENT = object()

Members = Callable[[], Mapping[Any, Any]]


class Found(NamedTuple):
    path: str
    value: Any
    members: Members | None


def reachable(*roots: object) -> Iterator[Found]:
    """The objects that `roots` refer to, nearest first."""
    waiting = collections.deque((getattr(root, "__name__", type(root).__name__), root) for root in roots)
    seen: dict[int, object] = {}
    count = 0
    while waiting and count < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen or issubclass(type(value), PLAIN):
            continue
        seen[id(value)], members = value, _members(value)
        yield Found(path, value, members)
        if members is not None and (held := dict(members())):
            waiting.extend((f"{path}.{name}", member) for name, member in held.items())
            count += 1


def _members(value: Any) -> Members | None:
    """A function that gives what `value` holds at the time of the call. It runs none of the user's code."""
    kind = type(value)
    if kind in (list, tuple):
        return lambda: dict(enumerate(value)) if len(value) <= _MOST_ITEMS else {}
    if kind in (dict, collections.OrderedDict):
        return lambda: value if len(value) <= _MOST_ITEMS else {}
    if kind is set:
        return lambda: dict.fromkeys(value) if len(value) <= _MOST_ITEMS else {}
    if kind is numpy.ndarray:
        return (lambda: {"values": value.tobytes()}) if value.size <= _MOST_ITEMS else None
    if kind is torch.Tensor:
        # Other tensors are weights or samples. Workers see a shared one change, but after their prefetching.
        is_setting = value.numel() <= _MOST_ITEMS and value.is_cpu and value.layout == torch.strided
        return (lambda: {"values": repr(value.tolist())}) if is_setting else None
    if issubclass(kind, ctypes._SimpleCData):
        return lambda: {"value": value.value}
    if kind is functools.partial:
        return lambda: {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is types.MethodType:
        # The method's object may be a whole trainer, so only what the method names counts.
        names = getattr(getattr(value.__func__, "__code__", None), "co_names", ())
        owner = _vars(value.__self__)
        return lambda: {"__func__": value.__func__} | {name: owner[name] for name in names if name in owner}
    if kind is types.FunctionType:
        return _variables(value)
    if issubclass(kind, type):
        return (
            (lambda: {**vars(value), "__bases__": value.__bases__}) if _is_users(value.__module__) else None
        )
    if issubclass(kind, types.ModuleType) or _is_infrastructure(kind):
        return None
    attributes = _vars(value)
    slots = {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }
    if slots:
        return lambda: {name: _or_absent(slot.__get__, value) for name, slot in slots.items()} | attributes
    return (lambda: {**attributes, "__class__": kind}) if _is_users(kind.__module__) else lambda: attributes


def _variables(function: types.FunctionType) -> Members | None:
    """The function's closure, and the global variables that it names."""
    if not _is_users(function.__module__):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    scope = function.__globals__
    names = _global_names(function.__code__)
    contents = operator.attrgetter("cell_contents")
    return lambda: (
        {name: scope.get(name) for name in names}
        | {name: _or_absent(contents, cell) for name, cell in cells.items()}
    )


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += _global_names(inner)
    return tuple(dict.fromkeys(names))


def _vars(value: object) -> dict[str, Any]:
    found = _or_absent(lambda each: object.__getattribute__(each, "__dict__"), value)
    return found if isinstance(found, dict) else {}


def _or_absent(get: Callable[[Any], Any], value: object) -> Any:
    try:
        return get(value)
    except (AttributeError, ValueError):
        return ABSENT


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return (module or "").partition(".")[0] not in sys.stdlib_module_names and "site-packages" not in file


def _is_infrastructure(kind: type) -> bool:
    """These change by themselves, and decide no sample."""
    return str(kind.__module__).partition(".")[0] in {
        "_io",
        "botocore",
        "determined_lite",
        "logging",
        "pathlib",
        "threading",
        "tqdm",
    }
