"""From an experiment file to a checked config, with errors that say where and what."""

import difflib
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pydantic
from pydantic_core import ErrorDetails

from determined_lite._internal.search.config import ExperimentConfig
from determined_lite._internal.search.errors import BadExperiment, suggestion
from determined_lite._internal.search.legacy import entrypoints
from determined_lite._internal.search.searchers.space import MAX_GRID_POINTS, Space
from determined_lite._internal.search.yaml_file import Document, Path
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore

_PROBLEMS_SHOWN = 10
_TEXT_KEYS = {
    ("name",),
    ("searcher", "metric"),
    ("searcher", "time_metric"),
    ("searcher", "source_checkpoint_uuid"),
}
_UNION_TAG = re.compile(r"<(const|int|double|log|categorical|nested|scalar|list|mapping)>")


class ExperimentFile(NamedTuple):
    config: ExperimentConfig
    name: str
    folder: pathlib.Path
    space: Space
    ignored: list[str]  # keys that have no effect here
    as_typed: dict[str, Any]

    def open_store(self, override: str | None = None) -> ObjectStore:
        """`override`, else the file's storage, else the default."""
        location = self.config.checkpoint_storage.location
        if override is not None or not location:
            return open_store(override)
        if location.get("type") == "directory" and location.get("container_path"):
            location["container_path"] = str(self.folder / os.path.expanduser(location["container_path"]))
        return open_store(location)


def load_experiment(file: str | os.PathLike[str], overrides: Sequence[str] = ()) -> ExperimentFile:
    """Raises `BadExperiment`. Each of `overrides` is `key.path=value`."""
    document = Document(file, _is_text)
    for assignment in overrides:
        document.override(assignment)
    given = {key: value for key, value in document.data.items() if not _is_users_own(key, document)}
    ignored: list[str] = []
    try:
        config = ExperimentConfig.model_validate(given, context=ignored)
    except pydantic.ValidationError as error:
        raise _refusal(document, [_explain(details) for details in error.errors()]) from None
    space = Space(config.model_dump(include={"hyperparameters"})["hyperparameters"])
    if config.searcher.name == "grid" and (problems := _grid_problems(space, given.get("hyperparameters"))):
        raise _refusal(document, problems)
    path = pathlib.Path(os.path.abspath(file))
    if advice := entrypoints.why_unsupported(config.entrypoint, path.parent):
        raise _refusal(document, [(("entrypoint",), f"cannot run here. {advice}")])
    name = config.name or f"{path.parent.name}-{path.stem}"
    return ExperimentFile(config, name, path.parent, space, ignored, given)


def _is_users_own(key: str, document: Document) -> bool:
    """Whether a top-level key only holds an anchor. One that resembles a missing key counts as a typo."""
    if key not in document.anchored or key in (*ExperimentConfig.model_fields, *ExperimentConfig.ignored):
        return False
    lacking = ExperimentConfig.model_fields.keys() - document.data.keys()
    return key.startswith(("_", ".", "x-")) or not difflib.get_close_matches(key, lacking, cutoff=0.85)


def _is_text(path: Path) -> bool:
    if path[:1] == ("checkpoint_storage",):
        return not str(path[-1]).startswith("save_")
    return path in _TEXT_KEYS or path[:1] == ("entrypoint",)


def _grid_problems(space: Space, as_typed: dict[str, Any] | None) -> list[tuple[Path, str]]:
    problems: list[tuple[Path, str]] = [
        (("hyperparameters", *dimension.path, "count"), "is missing, and a grid search needs it.")
        for dimension in space.dimensions
        if dimension.points is None
    ]
    if not space.dimensions:
        advice = "To try each item, write {type: categorical, vals: [...]}. For one trial, use single."
        problems += [
            (("hyperparameters", name), f"is a constant, which leaves the grid nothing to vary. {advice}")
            for name, value in (as_typed or {}).items()
            if isinstance(value, list) and len(value) > 1
        ]
    if space.grid_size() > MAX_GRID_POINTS:
        advice = "Lower the counts, or use the random searcher."
        problems.append((("hyperparameters",), f"make a grid of over {MAX_GRID_POINTS:,} points. {advice}"))
    return problems


def _explain(details: ErrorDetails) -> tuple[Path, str]:
    """Values are left out where they could be secrets."""
    context: dict[str, Any] = details.get("ctx", {})
    path = tuple(part for part in details["loc"] if not _UNION_TAG.fullmatch(str(part)))
    given = details["input"]
    match details["type"]:
        case "explained":
            return (*path, *context["path"]), context["message"]
        case "missing":
            return path, "is missing."
        case "literal_error":
            choices = re.findall(r"'(\w+)'", context["expected"])
            shown = repr(given) if isinstance(given, str) else "that"
            return path, f"cannot be {shown}. {suggestion(str(given), choices)}"
        case "model_type" | "dict_type":
            return path, "should hold `key: value` lines, indented below it."
        case "string_too_short" | "too_short":
            return path, "is empty."
        case "string_pattern_mismatch":
            return path, "contains a NUL character."
        case "int_parsing" | "int_from_float" | "float_parsing" | "bool_parsing" as kind:
            wanted = {"i": "a whole number", "f": "a number", "b": "true or false"}[kind[0]]
            return path, f"should be {wanted}, not {given!r:.40}."
    return path, details["msg"].removeprefix("Input ") + "."


def _refusal(document: Document, problems: Sequence[tuple[Path, str]]) -> BadExperiment:
    lines = [f"{document.place_of(path)}: {_dotted(path)} {message}" for path, message in problems]
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"There are {len(lines) - _PROBLEMS_SHOWN} more problems."]
    return BadExperiment("\n".join(lines))


def _dotted(path: Path) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    text = "".join(parts).removeprefix(".")
    return text if text.isprintable() else repr(text)
