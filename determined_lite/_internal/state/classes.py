"""Finding the classes of saved dataclasses, named tuples and enums among those that the script has.

Nothing that a file names is imported, and no other kind of class is built.
"""

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from determined_lite import errors
from determined_lite._internal.state import instances, tree
from determined_lite._internal.state.tree import Instance, Path


class Classes:
    """Builds the instances of one entry. `live(name)` gives an entry's present value."""

    def __init__(self, live: Callable[[str], Any], names: list[str], entry: str, checkpoint: str) -> None:
        self._live, self._names, self._entry, self._checkpoint = live, names, entry, checkpoint
        self._found: dict[tuple[str, str, str], type] = {}

    def build(self, saved: Instance, path: Path) -> Any:
        like = tree.find(self._live(self._entry), path)
        kind: Any = type(like) if _fits(type(like), saved) else self._find(saved, path)
        if saved.tag == "enum":
            with contextlib.suppress(KeyError, ValueError):
                return kind(saved.content) if issubclass(kind, enum.Flag) else kind[saved.content]
            raise self._mismatch(saved, path, f"the script's class has no member {saved.content!r}")
        if set(fields := instances.field_names(kind)) != set(saved.fields):
            cause = f"it was saved with the fields {saved.fields}, and the script's class has {fields}"
            raise self._mismatch(saved, path, cause)
        functions = instances.static_functions(like)
        if missing := [name for name in saved.static if name not in functions]:
            raise self._mismatch(saved, path, f"the state has none there to supply the functions {missing}")
        return instances.build(kind, {name: functions[name] for name in saved.static} | saved.content)

    def _find(self, saved: Instance, path: Path) -> type:
        if (key := (saved.tag, saved.module, saved.name)) not in self._found:
            in_state = [kind for kind in self._in_state if _fits(kind, saved)]
            same_module = [kind for kind in in_state if kind.__module__ == saved.module]
            # A class may have moved to another module, so the name alone decides last.
            for candidates in (same_module, _defined(saved), in_state):
                if len(candidates) == 1:
                    self._found[key] = candidates[0]
                    break
            else:
                raise errors.StateMismatch(
                    f"Checkpoint {self._checkpoint} holds a {saved.module}.{saved.name} at "
                    f"{tree.show((self._entry, *path))}, and resume() finds no such class. Import or define "
                    "it at the top of its module, or put an instance of it at that place before resume()."
                )
        return self._found[key]

    @functools.cached_property
    def _in_state(self) -> set[type]:
        return {kind for name in self._names for kind in _types_in(self._live(name), set())}

    def _mismatch(self, saved: Instance, path: Path, cause: str) -> errors.StateMismatch:
        return errors.StateMismatch(
            f"Checkpoint {self._checkpoint} holds a {saved.name} at {tree.show((self._entry, *path))}, but "
            f"{cause}. Build it as the saving script did."
        )


def _fits(kind: object, saved: Instance) -> bool:
    name = saved.name.rpartition(".")[2]
    return isinstance(kind, type) and kind.__name__ == name and instances.tag_of(kind) == saved.tag


def _defined(saved: Instance) -> list[type]:
    """Look in the class's module, if the script has imported it. `getattr` could start a lazy import."""
    # A process that multiprocessing spawned runs the script under another name.
    owner = sys.modules.get("__main__" if saved.module == "__mp_main__" else saved.module)
    for name in saved.name.rpartition("<locals>.")[2].split(".")[:-1]:
        owner = _members(owner).get(name)
    return list({kind for kind in _members(owner).values() if _fits(kind, saved)})


def _members(owner: object) -> dict[str, Any]:
    return dict(getattr(owner, "__dict__", {}))


def _types_in(value: Any, seen: set[int]) -> Iterator[type]:
    yield type(value)
    if id(value) not in seen:
        seen.add(id(value))
        for part in (*tree.children(value).values(), *(value if isinstance(value, dict | set) else ())):
            yield from _types_in(part, seen)
