"""The rules of the source tree that import-linter cannot check."""

import ast
import collections
import pathlib

import determined_lite
from determined_lite._internal.record.log import entries

ROOT = pathlib.Path(determined_lite.__file__).parent
SOURCES = {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in sorted(ROOT.rglob("*.py"))}


def nodes(kind):
    return [
        (path, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, kind)
    ]


def package(parts):
    return parts[: 2 if parts[:1] == ("_internal",) else 1]


def test_no_package_imports_the_underscored_modules_or_names_of_another():
    found = []
    for path, node in nodes(ast.ImportFrom | ast.Import):
        for alias in node.names:
            top, *parts = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
            is_private = any(
                part.startswith("_") and part != "_internal" and part[:2] != "__" for part in parts
            )
            is_own = package(tuple(parts)) == package(path.parts) or path.parts == ("__init__.py",)
            if top == ROOT.name and is_private and not is_own:
                found.append(f"{path}: {'.'.join(parts)}")
    assert found == []


def test_only_the_run_log_makes_entries():
    types = {
        name.lower()
        for name, value in vars(entries).items()
        if "type" in getattr(value, "__annotations__", ())
    }
    writers = {
        str(path)
        for path, node in nodes(ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if getattr(key, "value", None) == "type" and getattr(value, "value", None) in types
    }
    writers |= {
        str(path)
        for path, node in nodes(ast.Call)
        if any(word.arg == "type" and getattr(word.value, "value", None) in types for word in node.keywords)
    }
    # A search has a log of its own, with some entries of the same name.
    assert {path for path in writers if not path.startswith("_internal/search/")} == {
        "_internal/record/run_log.py"
    }


def test_every_folder_has_fewer_than_25_files():
    sizes = collections.Counter(path.parent for path in SOURCES)
    assert {str(folder): size for folder, size in sizes.items() if size >= 25} == {}
