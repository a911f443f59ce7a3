"""Importing a checkpoint's copy of modules whose newer versions are already loaded."""

import contextlib
import importlib
import os
import pathlib
import sys
import threading
from collections.abc import Container, Iterator
from types import ModuleType

_in_use = threading.Lock()


@contextlib.contextmanager
def import_from_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Within this block, `import` finds the modules in `path` in place of your own of the same names.

    Afterwards your own are back, and what the block imported keeps working. No bytecode is written.

    Raises:
        NotADirectoryError: `path` is no folder.
        RuntimeError: Another such block is open.
    """
    if not (folder := pathlib.Path(path).resolve()).is_dir():
        raise NotADirectoryError(f"import_from_path() takes a folder of modules, and {folder} is none.")
    if not _in_use.acquire(blocking=False):
        raise RuntimeError("import_from_path() cannot be nested, or used by two threads at once.")
    search_path, writes_no_bytecode = list(sys.path), sys.dont_write_bytecode
    hidden = _take_modules({folder, pathlib.Path.cwd(), pathlib.Path(*sys.path[:1]).resolve()})
    try:
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()  # The folder may have just been downloaded.
        yield
    finally:
        _take_modules({folder})
        sys.modules.update(hidden)
        sys.path[:], sys.dont_write_bytecode = search_path, writes_no_bytecode
        _in_use.release()


def _take_modules(folders: Container[pathlib.Path]) -> dict[str, ModuleType]:
    """Remove the modules and packages that lie directly in these folders from `sys.modules`."""
    loaded = dict(sys.modules)
    tops = {name for name, module in loaded.items() if "." not in name and _lies_in(module, folders)}
    tops -= {"__main__", __name__.partition(".")[0]}
    return {name: sys.modules.pop(name) for name in loaded if name.partition(".")[0] in tops}


def _lies_in(module: object, folders: Container[pathlib.Path]) -> bool:
    fields = getattr(module, "__dict__", {})  # A lazy module would load on any other access.
    places = fields.get("__path__") or [fields.get("__file__")]
    return any(isinstance(it, str) and pathlib.Path(it).parent.resolve() in folders for it in places)
