"""Recognizes the entrypoints that name a Trial class, or one of Determined's launchers."""

import ast
import contextlib
import modulefinder
import pathlib
import re
import shlex

from determined_lite._internal.util.as_determined import ADVICE_BY_CLASS, ADVICE_BY_MODULE

PYTHON_MODULE = r"\s*\S*python[\d.]*\s+-m\s+"
LAUNCHER = re.compile(r"\bdetermined(?:_lite)?\.launch\.(?P<name>\w+)")

_CLASS = r"(?P<trial>[\w.]+:[\w.]+)"
_OPTION = rf"--trial(?:=|\s+)(?P<quote>['\"]?){_CLASS}(?P=quote)"
_ONLY_A_CLASS = (
    re.compile(rf"\s*{_CLASS}\s*"),
    re.compile(rf"{PYTHON_MODULE}{LAUNCHER.pattern}(\s+--autohorovod|\s+--)*\s+{_OPTION}\s*"),
)


def as_text(entrypoint: str | list[str]) -> str:
    return entrypoint if isinstance(entrypoint, str) else shlex.join(entrypoint)


def only_trial_class(entrypoint: str | list[str]) -> str | None:
    """`module:Class`, if the entrypoint does nothing but run that."""
    found = (pattern.fullmatch(as_text(entrypoint)) for pattern in _ONLY_A_CLASS)
    return next((match["trial"] for match in found if match), None)


def trial_class(entrypoint: str | list[str]) -> str | None:
    """`module:Class`, also where the launcher has options or other commands around it."""
    found = re.search(rf"{LAUNCHER.pattern}\s(?:.*\s)?{_OPTION}", as_text(entrypoint), re.DOTALL)
    return found["trial"] if found else only_trial_class(entrypoint)


def launcher(entrypoint: str | list[str]) -> str | None:
    found = LAUNCHER.search(as_text(entrypoint))
    return found["name"] if found else None


def why_unsupported(entrypoint: str | list[str], folder: pathlib.Path) -> str | None:
    """Read the class's source without running it. What this misses is reported when it is imported."""
    if advice := ADVICE_BY_MODULE.get(f"determined.launch.{launcher(entrypoint)}"):
        return advice
    if not (named := trial_class(entrypoint)):
        return None
    module, _, name = named.partition(":")
    try:
        tree = ast.parse(folder.joinpath(f"{module.replace('.', '/')}.py".lstrip("/")).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    bases = {node.name: node.bases for node in tree.body if isinstance(node, ast.ClassDef)}
    ancestors = [name]
    for ancestor in ancestors:
        if ancestor in ADVICE_BY_CLASS and ancestor not in bases:
            return ADVICE_BY_CLASS[ancestor]
        named_bases = (ast.unparse(base).rpartition(".")[2] for base in bases.get(ancestor, ()))
        ancestors += [base for base in named_bases if base not in ancestors]
    return None


def imports_both_packages(entrypoint: str | list[str], folder: pathlib.Path) -> bool:
    """Whether its code in this folder imports `determined` as well as `determined_lite`. None of it runs."""
    packages, text = ["determined", "determined_lite"], as_text(entrypoint)
    finder = modulefinder.ModuleFinder([str(folder)], excludes=packages)
    unreadable = (ImportError, OSError, SyntaxError, ValueError, AttributeError)
    for script in re.findall(r"[\w./-]+\.py\b", text):
        finder.path = [str((folder / script).parent), str(folder)]
        with contextlib.suppress(*unreadable):
            finder.run_script(str(folder / script))
    for module in re.findall(r"-m\s+([\w.]+)", text):
        for name in (module, f"{module}.__main__") if module.partition(".")[0] not in packages else ():
            with contextlib.suppress(*unreadable):
                finder.import_hook(name)
    return set(packages) <= {name.partition(".")[0] for name in finder.badmodules}
