"""Typing slips that are valid YAML, but would run another search than the one that was meant.

Messages quote no value, because it may be a secret.
"""

import itertools
import re
from collections.abc import Iterator

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

Slip = tuple[Node, str]

_COLON = re.compile(r"\s*:")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9_]+")
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_IS_TEXT = "Quote it if it is text"
# Unquoted values of a hyperparameter that YAML reads as text.
_MISREAD = {
    r"(type|vals?|minval|maxval|base|count):\S.*": "put a space after each colon, as in `type: log`",
    r"[-+]?\d{1,3},0\d+(,\d{3})*": f"write numbers without commas, as in 10000 or 0.001. {_IS_TEXT}",
    r"[\d.]*[eE]?[\u2212\u2013\u2014][\d.]+(e.?\d+)?": f"write a minus sign as a plain hyphen. {_IS_TEXT}",
}


def in_structure(node: Node, text: str) -> Iterator[Slip]:
    """Check any node. `text` is what it was parsed from."""
    if isinstance(node, MappingNode) and node.flow_style:
        for key, _ in node.value:
            if _is_bare(key) and not _COLON.match(text, key.end_mark.index):
                yield (
                    key,
                    "a key between { and } has no value. Write `key: value` with a space after the colon, "
                    "numbers without commas, and lists between [ and ]",
                )


def in_number(node: ScalarNode) -> Iterator[Slip]:
    """Check a value that would be read as a whole number."""
    if _LEADING_ZERO.fullmatch(node.value):
        yield (
            node,
            "a whole number begins with 0, which YAML's versions read differently. Write numbers without "
            f"commas or leading zeros, as in 1000 or 0.001. {_IS_TEXT}",
        )


def in_hyperparameter(node: Node) -> Iterator[Slip]:
    if _is_bare(node):
        yield from ((node, advice) for form, advice in _MISREAD.items() if re.fullmatch(form, node.value))
    elif isinstance(node, SequenceNode):
        yield from _in_list(node.value)


def _in_list(items: list[Node]) -> Iterator[Slip]:
    bare = [item for item in items if _is_bare(item)]
    numbers = {item for item in bare if re.fullmatch(_NUMBER, item.value) or _tag(item) in ("int", "float")}
    for item in bare:
        if re.fullmatch(rf"{_NUMBER}([ ;]+{_NUMBER})+;?", item.value):
            yield item, f"put a comma between the numbers of a list, as in [16, 32]. {_IS_TEXT}"
        elif numbers and item.value == "None":
            yield item, f"YAML writes None as null. {_IS_TEXT}"
        elif numbers and item not in numbers and _tag(item) == "str" and re.match(r"[-+]?\.?\d", item.value):
            yield item, f"an item among numbers is not a number. Write it as in 1000 or 1e-3. {_IS_TEXT}"

    gaps = {
        after: after.start_mark.index - before.end_mark.index for before, after in itertools.pairwise(items)
    }
    tight = [item for item, gap in gaps.items() if gap == 1 and item in numbers and item.value[0].isdigit()]
    if tight and max(gaps.values()) > 1:
        yield (
            tight[0],
            "only some commas of this list have a space after them, so others may be parts of numbers. Write "
            "numbers without commas, as in [1500, 0.5], and put a space after each comma",
        )


def _is_bare(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style and not node.anchor


def _tag(node: Node) -> str:
    return str(node.tag).rpartition(":")[2]
