"""YAML as people save it, read into plain data that remembers its lines."""

import codecs
import logging
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from determined_lite._internal.search.errors import BadExperiment

logger = logging.getLogger(__name__)

Path = tuple[str | int, ...]

LARGEST_FILE = 256 * 1024
MOST_VALUES = 100_000
MOST_CHARACTERS = 4 * 1024 * 1024
DEEPEST = 40

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# YAML's own rule leaves out forms such as .5e3.
_EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", re.ASCII)
# Text from a web page has no-break spaces where YAML needs plain ones: up to the start of a line's value.
_LINE_STRUCTURE = re.compile(r"^[ \xa0-]*([\w.-]+\xa0*:[ \xa0]*)?", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"


class Document:
    """A file's mapping with any overrides applied. Values at paths that pass `is_text` stay as typed."""

    def __init__(self, file: str | os.PathLike[str], is_text: Callable[[Path], bool]) -> None:
        self._file = os.fspath(file)
        self._is_text = is_text
        self._places: dict[Path, str] = {(): self._file}
        self._values = self._characters = 0
        self.anchored: set[str] = set()  # top-level keys that hold an anchor
        self._place: Callable[[int], str] = lambda line: f"{self._file}, line {line + 1}"
        data = self._parse(_read_text(self._file), ())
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
        parent[path[-1]] = self._parse(text, path)

    def place_of(self, path: Path) -> str:
        """Where `path` was written, or else the nearest thing around it."""
        return self._places.get(path) or self.place_of(path[:-1])

    def _parse(self, text: str, path: Path) -> Any:
        self._yaml = YAML(typ="safe", pure=True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about reused anchors, which YAML allows
                self._refuse_deep_nesting(text)
                nodes = [node for node in self._yaml.compose_all(text) if node.tag != f"{_TAG}null"]
        except (YAMLError, AssertionError) as error:
            raise self._syntax_error(error, text) from None
        if len(nodes) > 1:
            raise self._error(nodes[1], "a second document begins. Keep one experiment in a file")
        return self._build(nodes[0], path) if nodes else None

    def _refuse_deep_nesting(self, text: str) -> None:
        # The scanner takes quadratic time in the number of open brackets.
        if re.search(rf"([\[{{]\s*){{{DEEPEST}}}", text):
            raise BadExperiment(f"{self._file} is nested more than {DEEPEST} levels deep.")
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            kind = type(event).__name__
            depth += kind.endswith("StartEvent") - kind.endswith("EndEvent")
            if depth > DEEPEST:
                raise self._error(event, f"this is nested more than {DEEPEST} levels deep")

    def _syntax_error(self, error: Exception, text: str) -> BadExperiment:
        """The library's own message quotes the line, which may hold a secret."""
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or getattr(error, "reason", "it cannot be read")
        if begun := getattr(error, "context_mark", None):
            problem += f" ({getattr(error, 'context', '')} from line {begun.line + 1})"
        source = "".join(text.split("\n")[line : line + 1]).lstrip(" ")
        if source.startswith("\t"):
            problem = "indent with plain spaces, not tabs"
        elif source.startswith("```"):
            problem = "remove Markdown's ``` lines"
        return BadExperiment(f"{self._place(line)}: this is not valid YAML: {problem}.")

    def _error(self, node: Any, problem: str) -> BadExperiment:
        return BadExperiment(f"{self._place(node.start_mark.line)}: {problem}.")

    def _count(self, node: Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value)
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            limits = f"{MOST_VALUES:,} values or {MOST_CHARACTERS >> 20} MiB"
            raise self._error(node, f"with its aliases written out, the file has over {limits}")
        if depth > DEEPEST:
            raise self._error(node, f"an alias contains itself, or nests more than {DEEPEST} levels deep")

    def _build(self, node: Node, path: Path) -> Any:
        self._count(node, len(path))
        if not str(node.tag).startswith(_TAG) or "python" in str(node.tag):
            raise self._error(node, f"the tag {node.tag} means nothing here. Remove it, or quote the value")
        if isinstance(node, ScalarNode):
            return self._scalar(node, path)
        if isinstance(node, SequenceNode):
            return self._sequence(node, path)
        mapping = {}
        for name, (key, value) in self._pairs(node, len(path)).items():
            self._places[(*path, name)] = self._place(key.start_mark.line)
            mapping[name] = self._build(value, (*path, name))
            if not path and value.anchor:
                self.anchored.add(name)
        return mapping

    def _sequence(self, node: SequenceNode, path: Path) -> list[Any]:
        items = []
        for index, item in enumerate(node.value):
            self._places[(*path, index)] = self._place(item.start_mark.line)
            items.append(self._build(item, (*path, index)))
        if any(isinstance(item, str) for item in items):
            # Among other words, as in [no, fp16, bf16], these are words too.
            for index, item in enumerate(node.value):
                if isinstance(items[index], bool) and item.tag != f"{_TAG}bool":
                    items[index] = item.value
        return items

    def _pairs(self, node: Node, depth: int) -> dict[str, tuple[Node, Node]]:
        if not isinstance(node, MappingNode):
            raise self._error(node, "`<<` takes an alias of a mapping, or a list of those")
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    self._count(source, depth)
                    merged = {**self._pairs(source, depth + 1), **merged}
            elif not isinstance(key, ScalarNode):
                raise self._error(key, "a key must be a word. If this is a template, fill it in first")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._error(key, f"{key.value!r} is already set on line {first}. Remove one")
            else:
                own[key.value] = (key, value)
        return {**merged, **own}

    def _scalar(self, node: ScalarNode, path: Path) -> Any:
        kind, text = str(node.tag).removeprefix(_TAG), node.value
        if kind == "null":
            return None
        if self._is_text(path):
            return text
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


def _read_text(file: str) -> str:
    try:
        with open(file, "rb") as source:
            data = source.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadExperiment(f"Cannot read the experiment file {file}: {error.strerror}.") from None
    if len(data) > LARGEST_FILE:
        raise BadExperiment(
            f"{file} is larger than {LARGEST_FILE >> 10} KiB. Keep bulky data in a file of its own, "
            "and name that under `data`."
        )
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise BadExperiment(f"{file} is not a text file. Save it as UTF-8.") from None
        logger.warning("%s is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 to be sure.", file)
        text = data.decode("cp1252", errors="replace")
    text = re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    return _LINE_STRUCTURE.sub(lambda found: found[0].replace("\xa0", " "), text)
