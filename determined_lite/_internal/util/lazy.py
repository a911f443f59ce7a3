"""Packages whose names are imported on first use."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package that lists its names in its module `_api`."""

    def public_names() -> dict[str, Any]:
        api = importlib.import_module(f"{package}._api")
        return {name: value for name, value in vars(api).items() if not name.startswith("_")}

    def get(name: str) -> Any:
        if name == "__all__":
            return list(public_names())
        if name.isidentifier() and not name.startswith("_"):
            from importlib.machinery import PathFinder

            if PathFinder.find_spec(f"{package}.{name}", sys.modules[package].__path__):
                return importlib.import_module(f"{package}.{name}")
            vars(sys.modules[package]).update(names := public_names())
            if name in names:
                return names[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted({*vars(sys.modules[package]), *public_names()})
