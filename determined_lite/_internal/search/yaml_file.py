"""Reading an experiment file into plain data, with the line of each value for error messages."""

import difflib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError, RoundTripConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from determined_lite._internal.search import slips
from determined_lite._internal.search.errors import BadExperiment

Path = tuple[str | int, ...]

MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * 1024 * 1024
MAX_DEPTH = 40

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# YAML's own rule leaves out forms such as .5e3.
_EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", re.ASCII)
# Text pasted from a web page may have these before a value. YAML would read them as part of a key or value.
_NO_BREAK_SPACE = re.compile(r"[ -]*(\xa0|\w[\w.-]*(\xa0+:|: *\xa0))")
_TAG = "tag:yaml.org,2002:"


class _Scalar(str):
    """A key or value as typed. Its type is decided later, because that depends on where it is used."""

    node: ScalarNode


class _Constructor(RoundTripConstructor):
    """Resolves merges, rejects duplicate keys and records the lines of list items."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if not isinstance(node, ScalarNode):
            return super().construct_object(node, deep=True)
        scalar = _Scalar(node.value)
        scalar.node = node
        return scalar


class Document:
    """A file's mapping with any overrides applied. Values at paths that pass `is_text` stay as typed."""

    def __init__(self, file: str | os.PathLike[str], is_text: Callable[[Path], bool]) -> None:
        self._file = os.fspath(file)
        self._is_text = is_text
        self._places: dict[Path, str] = {(): self._file}
        self._values = self._characters = 0
        self.anchored: set[str] = set()  # top-level keys that hold an anchor
        self._place: Callable[[int], str] = lambda line: f"{self._file}, line {line + 1}"
        data = self._parse(read_text(self._file), ())
        if not isinstance(data, dict):
            found = "is empty" if data is None else "holds no `key: value` lines"
            raise BadExperiment(f"{self._file} {found}. An experiment needs an entrypoint and a searcher.")
        self.data: dict[str, Any] = data

    def override(self, assignment: str) -> None:
        """Apply `key.path=value`, where the value is YAML."""
        name, equals, text = assignment.partition("=")
        path = tuple(name.strip().split("."))
        if not equals or not all(path):
            raise BadExperiment(
                f"--config takes key.path=value, such as searcher.max_trials=8, not {name!r}."
            )
        place = f"--config {name}"
        self._place = lambda line: place
        self._places = {at: known for at, known in self._places.items() if at[: len(path)] != path}
        self._places[path] = place
        parent = self.data
        for depth, key in enumerate(path[:-1], 1):
            if parent.get(key) is None:
                parent[key] = {}
                self._places[path[:depth]] = place
            if not isinstance(parent := parent[key], dict):
                raise BadExperiment(f"{place}: {'.'.join(path[:depth])} has no keys. Set it as a whole.")
        if path[0] == "hyperparameters" and path[-1] not in parent and (near := _meant(path[-1], parent)):
            raise BadExperiment(
                f"{place}: the file has no such key. Did you mean {near!r}? If not, add it to the file."
            )
        parent[path[-1]] = self._parse(text, path)

    def place_of(self, path: Path) -> str:
        """Where `path` was written, or else where its nearest parent was."""
        return self._places.get(path) or self.place_of(path[:-1])

    def _parse(self, text: str, path: Path) -> Any:
        for number, line in enumerate(text.splitlines()):
            if _NO_BREAK_SPACE.match(line):
                raise BadExperiment(f"{self._place(number)}: replace the no-break spaces with plain ones.")
        self._yaml = YAML(typ="safe", pure=True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # ruamel warns of reused anchors, which YAML allows.
                self._refuse_deep_nesting(text)
                nodes = [node for node in self._yaml.compose_all(text) if node.tag != f"{_TAG}null"]
            if not nodes:
                return None
            root, *others = nodes
            if others:
                raise self._error(others[0], "a second document begins. Keep only one in a file")
            self._check(root, path, text)
            if not path and isinstance(root, MappingNode):
                self.anchored = {key.value for key, value in root.value if value.anchor}
            loaded = _Constructor(loader=self._yaml).construct_document(root)
        except (YAMLError, AssertionError) as error:
            raise self._syntax_error(error, text) from None
        return self._to_plain(loaded, path)

    def _refuse_deep_nesting(self, text: str) -> None:
        # The scanner takes quadratic time in the number of open brackets.
        if re.search(rf"([\[{{]\s*){{{MAX_DEPTH}}}", text):
            raise BadExperiment(f"{self._file} is nested more than {MAX_DEPTH} levels deep.")
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            kind = type(event).__name__
            depth += kind.endswith("StartEvent") - kind.endswith("EndEvent")
            if depth > MAX_DEPTH:
                raise self._error(event, f"this is nested more than {MAX_DEPTH} levels deep")

    def _syntax_error(self, error: Exception, text: str) -> BadExperiment:
        """ruamel's own message is not shown, because it quotes the line, which may hold a secret."""
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or getattr(error, "reason", "it cannot be read")
        if isinstance(error, DuplicateKeyError):
            key = problem.split('"')[1]  # The rest of the message holds the values.
            return BadExperiment(f"{self._place(line)}: {key!r} is set twice. Remove one.")
        if begun := getattr(error, "context_mark", None):
            problem += f" ({getattr(error, 'context', '')} from line {begun.line + 1})"
        source = "".join(text.splitlines()[line : line + 1]).lstrip(" ")
        if source.startswith("\t"):
            problem = "indent with plain spaces, not tabs"
        elif source.startswith("```"):
            problem = "remove Markdown's ``` lines"
        return BadExperiment(f"{self._place(line)}: this is not valid YAML: {problem}.")

    def _error(self, node: Any, problem: str) -> BadExperiment:
        return BadExperiment(f"{self._place(node.start_mark.line)}: {problem}.")

    def _refuse(self, found: Iterable[slips.Slip]) -> None:
        for node, problem in found:
            raise self._error(node, problem)

    def _check(self, node: Node, path: Path, text: str) -> None:
        """Enforce the limits before ruamel resolves merges, which can take quadratic time."""
        self._values += 1
        self._characters += len(node.value)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB"
            raise self._error(node, f"with its aliases written out, the file has over {limits}")
        if len(path) > MAX_DEPTH:
            raise self._error(node, f"an alias contains itself, or nests more than {MAX_DEPTH} levels deep")
        tag, is_scalar = str(node.tag), isinstance(node, ScalarNode)
        known = _TAG if is_scalar else (f"{_TAG}map", f"{_TAG}seq")
        if not tag.startswith(known) or "python" in tag:
            raise self._error(node, f"the tag {tag} means nothing here. Remove it, or quote the value")
        if isinstance(node, MappingNode):
            for key, value in node.value:
                if not isinstance(key, ScalarNode):
                    raise self._error(key, "a key must be a word. If this is a template, fill it in first")
                self._check(key, (), text)
                self._check(value, (*path, key.value), text)
        elif not is_scalar:
            for index, item in enumerate(node.value):
                self._check(item, (*path, index), text)
        self._refuse(slips.in_structure(node, text))
        if path[:1] == ("hyperparameters",):
            self._refuse(slips.in_hyperparameter(node))

    def _to_plain(self, loaded: Any, path: Path) -> Any:
        """Copy each use of an alias, so that an override changes only one of them."""
        if isinstance(loaded, _Scalar):
            return self._scalar(loaded.node, path)
        if isinstance(loaded, dict):
            for key in loaded:
                self._places[(*path, str(key))] = self._place(key.node.start_mark.line)
            return {str(key): self._to_plain(value, (*path, str(key))) for key, value in loaded.items()}
        items = []
        for index, item in enumerate(loaded):
            self._places[(*path, index)] = self._place(loaded.lc.item(index)[0])
            items.append(self._to_plain(item, (*path, index)))
        if any(isinstance(item, str) for item in items):
            # In a list with other words, such as [no, fp16, bf16], `no` is a word and not a boolean.
            for index, item in enumerate(loaded):
                if isinstance(items[index], bool) and item.node.tag != f"{_TAG}bool":
                    items[index] = str(item)
        return items

    def _scalar(self, node: ScalarNode, path: Path) -> Any:
        kind, text = str(node.tag).removeprefix(_TAG), node.value
        if kind == "null":
            return None
        if self._is_text(path):
            return text
        if kind == "int":
            self._refuse(slips.in_number(node))
        try:
            if kind in ("int", "float"):
                return getattr(self._yaml.constructor, f"construct_yaml_{kind}")(node)
        except (ValueError, IndexError):
            raise self._error(node, "this cannot be read as a number. Quote it if it is text") from None
        # A node that is longer than its text has quotes or a tag.
        bare = node.end_mark.index - node.start_mark.index == len(text) or (node.anchor and not node.style)
        if kind == "bool" or bare:
            return float(text) if _EXPONENT_FORM.fullmatch(text) else _BOOLEANS.get(text.lower(), text)
        return text


def _meant(key: str, known: Iterable[str]) -> str | None:
    """The key of which `key` seems a misspelling. Names such as beta1 and beta2 differ on purpose."""
    digits = str.maketrans("", "", "0123456789")
    others = {it.lower(): it for it in known if it.translate(digits) != key.translate(digits)}
    return next((others[it] for it in difflib.get_close_matches(key.lower(), others, n=1, cutoff=0.8)), None)


def read_text(file: str) -> str:
    try:
        with open(file, "rb") as source:
            data = source.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadExperiment(f"Cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadExperiment(
            f"{file} is larger than {MAX_BYTES >> 10} KiB. Keep bulky data in a file of its own, "
            "and name that under `data`."
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise BadExperiment(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
