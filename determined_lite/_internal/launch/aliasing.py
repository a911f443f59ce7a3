"""Makes `determined` and its submodules other names for our modules, in this process."""

import functools
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType, TracebackType
from typing import Any

from determined_lite._internal.util.as_determined import ADVICE_BY_MODULE

_THEIRS, _OURS = "determined", "determined_lite"


class MissingModule(ModuleNotFoundError):
    """Determined may have this module, but we do not."""


def install() -> None:
    sys.modules[_THEIRS] = sys.modules[_OURS]
    sys.meta_path.insert(0, _AliasFinder())
    sys.meta_path.append(_LastFinder())
    sys.excepthook = functools.partial(_report, sys.excepthook)


class _AliasFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{_THEIRS}."):
            return None
        real = importlib.util.find_spec(_OURS + name.removeprefix(_THEIRS))
        assert real is not None  # _LastFinder raises instead.
        loader: Any = _AliasLoader(real)
        spec = ModuleSpec(name, loader, origin=real.origin)
        spec.submodule_search_locations, spec.has_location = real.submodule_search_locations, True
        return spec


class _AliasLoader:
    def __init__(self, real: ModuleSpec) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, so it overwrites none of the real one's attributes."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real.name)

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`."""
        loader: Any = self._real.loader
        return loader.get_code(self._real.name)  # type: ignore[no-any-return]


class _LastFinder:
    """Asked only after all others. `from determined import x` looks for `x` under our own name."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name.startswith(f"{_OURS}."):
            raise MissingModule(_describe(name), name=_their_name(name))


def _their_name(name: str) -> str:
    return _THEIRS + name.removeprefix(_OURS)


def _describe(name: str) -> str:
    theirs = _their_name(name)
    return ADVICE_BY_MODULE.get(theirs) or (
        f'In this job `determined` is determined_lite, which has no {theirs}. See "Determined '
        'compatibility" in its manual, or pass --no-as-determined to import the installed package.'
    )


def _explanation(error: BaseException) -> str | None:
    """None unless the error is about a name that one of our modules lacks."""
    match error:
        case MissingModule():
            return str(error)
        case AttributeError(obj=ModuleType(__name__=module), name=str(name)):
            pass
        case ImportError(name=str(module)) if found := re.match(r"cannot import name '(\w+)'", str(error)):
            name = found[1]
        case _:
            return None
    return _describe(f"{module}.{name}") if module.partition(".")[0] == _OURS else None


def _report(
    usual: Callable[..., object], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """End with one sentence and the line that asked for the name, and tell the supervisor not to restart."""
    if not (explanation := _explanation(error)):
        usual(kind, error, trace)
        return
    from determined_lite._internal.backends.supervision import LaunchConfig

    places = [
        f"{frame.f_code.co_filename}, line {line}: "
        for frame, line in traceback.walk_tb(trace)
        if not str(frame.f_globals.get("__name__")).startswith((_OURS, "importlib"))
    ]
    message = "".join([*places[-1:], explanation])
    print(message, file=sys.stderr)
    if launch_config := LaunchConfig.received():
        launch_config.report("permanent error", error=message)
        if not launch_config.read_reports().attempts:  # No trial is at fault, so a search waits for the fix.
            launch_config.report("refused", error=message)
