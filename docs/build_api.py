"""Writes docs/api.md from the docstrings: python docs/build_api.py"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import pathlib
import re
import textwrap

from determined_lite.record import _runs

PAGE = pathlib.Path(__file__).with_name("api.md")

MODULES = [
    "determined_lite",
    "determined_lite.core",
    "determined_lite.data",
    "determined_lite.hooks",
    "determined_lite.launch",
    "determined_lite.integrations.lightning",
    "determined_lite.integrations.transformers",
    "determined_lite.storage",
    "determined_lite.tensorboard",
    "determined_lite.exec.gc_checkpoints",
    "determined_lite.testing",
    "determined_lite.errors",
]


def public_names(module):
    own = [
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    ]
    return [name for name in getattr(module, "__all__", own) if not name.startswith("_")]


def public_values(module):
    """By name, with the classes that users are handed and cannot import."""
    for name in public_names(module):
        yield name, (value := getattr(module, name))
        if value is _runs.Run:
            yield from (("Run.attempts[i]", _runs.Attempt), ("Run.checkpoints()[i]", _runs.Checkpoint))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("determined_lite")


def members(cls):
    """The public methods and properties that `cls` defines, or inherits from a private class of ours."""
    found = {}
    for owner in cls.__mro__:
        if owner is cls or (is_ours(owner) and owner.__name__.startswith("_")):
            for name, value in vars(owner).items():
                kinds = (property, functools.cached_property, classmethod, staticmethod)
                if not name.startswith("_") and (inspect.isfunction(value) or isinstance(value, kinds)):
                    found.setdefault(name, getattr(cls, name))
    return found


def parameters(function):
    """Those that users may pass, without annotations. None if the signature is not ours."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [p.replace(annotation=p.empty) for p in listed if p.name != "self" and not p.name.startswith("_")]


def signature(function):
    return plain(str(inspect.Signature(parameters(function) or [])))


def plain(text):
    """With defaults as users would write them, and the same in every process."""
    text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", text)  # enum members
    return re.sub(r"<(factory|function [^>]*>?[^>]*|[^<>]* at 0x\w+)>", "...", text)


def is_made_by_users(cls):
    """The others are handed out by the SDK, so their constructors are private."""
    handed_out = ("Context", "SearcherOperation", "SaveHandle", "Run", "HookedRun", "ClusterInfo", "SlurmJob")
    if cls.__name__ in ("DistributedContext", "EnvContext", "ScratchRun") or cls.__name__.startswith("Dummy"):
        return True
    is_handed_out = cls.__name__.endswith(handed_out) or cls.__module__ == _runs.__name__
    return not (is_handed_out or issubclass(cls, enum.Enum | BaseException))


def fields(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    names = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = dict.fromkeys([*getattr(cls, "_fields", names), *assigned_attributes(cls)])
    return [name for name in names if not name.startswith("_")]


def assigned_attributes(cls):
    """What its methods set on `self`."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def prose(value):
    """A docstring as Markdown: the entries under Args and Attributes become a list."""
    text = value.__doc__ or ""
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):  # made by dataclass or NamedTuple
        return ""
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(text), flags=re.MULTILINE)
    text = re.sub(r"^    ([*\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def describe_class(name, cls):
    yield f"### `{name}{signature(cls) if is_made_by_users(cls) else ''}`"
    yield prose(cls)
    if fields(cls) and not is_made_by_users(cls) and "- `" not in prose(cls):
        yield "Has " + ", ".join(f"`{field}`" for field in fields(cls)) + "."
    for member, value in members(cls).items():
        if value.__doc__ or not name.startswith("Dummy"):
            yield f"**`.{member}{signature(value) if callable(value) else ''}`** {prose(value)}".strip()


def describe_module(module):
    yield f"## `{module.__name__}`"
    yield prose(module)
    for name, value in public_values(module):
        if inspect.isclass(value) and is_ours(value):
            yield from describe_class(name, value)
        elif inspect.isfunction(value):
            yield f"### `{name}{signature(value)}`"
            yield prose(value)


def render():
    parts = [
        "# API reference",
        "Built from the docstrings by `python docs/build_api.py`. These names, and "
        "[Determined's other paths](migration.md) to them, are public. All else is private.",
    ]
    for name in MODULES:
        parts += describe_module(importlib.import_module(name))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
