"""Finds in a script's source which hparams it reads.

The hparams are a plain dict, so that any library can save them, and a dict cannot note its reads. Wherever
the source leaves a doubt, this module counts the hparams as read.
"""

import ast
import collections
import contextlib
import linecache
import pathlib
import re
from collections.abc import Sequence
from types import FrameType

# The keys that lead to an hparam or to a section. The empty path stands for all hparams.
Path = tuple[str, ...]

_READ_ANY_VARIABLE = {"eval", "exec", "globals", "locals", "vars"}
_DEEPEST = 8


def read_by(frame: FrameType) -> set[Path]:
    """Return what is read in the file of a frame that is getting the `hparams` attribute."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return {()}
    source = _Source(tree)
    is_found = any(node.lineno <= frame.f_lineno <= (node.end_lineno or 0) for node in source.roots)
    # Other files can import a module's variables, and call its functions.
    is_script = frame.f_globals.get("__name__") == "__main__"
    is_shared = not is_script and (frame.f_locals is frame.f_globals or source.has_globals)
    if not is_found or is_shared or source.names.keys() & _READ_ANY_VARIABLE:
        return {()}
    return {path for root in source.roots for path in source.uses(root, ())}


def is_read(path: Path, reads: Sequence[Path]) -> bool:
    return any(path[: len(read)] == read[: len(path)] for read in reads)


def is_named_beside(script: str, name: str) -> bool:
    """Whether another file near the script may read the hparam, as an evaluation that runs later would."""
    read = re.compile(rf"""(\[|get\()\s*["']{re.escape(name)}["']""")
    own = pathlib.Path(script)
    for other in (*own.parent.glob("*.py"), *own.parent.glob("*/*.py")):
        with contextlib.suppress(OSError):
            if (
                other != own
                and "hparams" in (text := other.read_text(errors="replace"))
                and read.search(text)
            ):
                return True
    return False


class _Source:
    """Follows the hparams through variables and the file's own functions. It ignores scopes."""

    def __init__(self, tree: ast.AST) -> None:
        self.roots: list[ast.Attribute] = []
        self.names: dict[str, list[ast.Name]] = collections.defaultdict(list)
        self.has_globals = False
        self._functions: dict[str, list[ast.FunctionDef]] = collections.defaultdict(list)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._followed: set[tuple[str, Path]] = set()
        for node in (waiting := [tree]):
            for child in ast.iter_child_nodes(node):
                self._parents[child] = node
                waiting.append(child)
            match node:
                case ast.Attribute(attr="hparams"):
                    self.roots.append(node)
                case ast.Name(ctx=ast.Load()):
                    self.names[node.id].append(node)
                case ast.FunctionDef(decorator_list=[]) if self._parents[node] is tree:
                    self._functions[node.name].append(node)
                case ast.Global():
                    self.has_globals = True

    def uses(self, node: ast.AST, path: Path) -> set[Path]:
        """Return what the code reads through `node`, whose value is the hparam or section at `path`."""
        parent = self._parents[node]
        match parent, self._parents.get(parent):
            case _ if len(path) > _DEEPEST:
                return {path}
            case ast.Subscript(slice=ast.Constant(value=str(key))), _:
                return self.uses(parent, (*path, key)) or {(*path, key)}
            case ast.Attribute(attr="get"), ast.Call(args=[ast.Constant(value=str(key)), *_]) as call if (
                call.func is parent
            ):
                return self.uses(call, (*path, key)) or {(*path, key)}
            case ast.Call(func=ast.Name(id="print")), _:
                return set()
        if not (variables := self._receivers(node)):
            return {path}
        new = {(name, path) for name in variables} - self._followed
        self._followed |= new
        return {read for name, _ in new for use in self.names.get(name, ()) for read in self.uses(use, path)}

    def _receivers(self, node: ast.AST) -> list[str]:
        """Return the variables that the node's value goes to, or none if it may go elsewhere."""
        parent = self._parents[node]
        match parent, self._parents.get(parent):
            case ast.Assign(targets=[ast.Name(id=name)]), outer if not isinstance(outer, ast.ClassDef):
                return [name]
            case ast.Tuple(elts=given), ast.Assign(targets=[ast.Tuple(elts=targets)]):
                return _paired(node, given, [getattr(target, "id", None) for target in targets])
            case ast.Call(func=ast.Name(id=name), args=given), _ if len(self._functions[name]) == 1:
                taken = self._functions[name][0].args
                return _paired(node, given, [it.arg for it in (*taken.posonlyargs, *taken.args)])
        return []


def _paired(node: ast.AST, given: Sequence[ast.expr], names: Sequence[str | None]) -> list[str]:
    if None in names or any(isinstance(value, ast.Starred) for value in given):
        return []
    return [name for value, name in zip(given, names, strict=False) if value is node and name]
