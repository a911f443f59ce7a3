"""Finding the manual's pages, and the examples in them."""

import pathlib
import re
from typing import NamedTuple

PROJECT = pathlib.Path(__file__).parents[2]
README = PROJECT / "README.md"
DOCS = PROJECT / "docs"
TUTORIAL = DOCS / "get-started/tutorial.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


class Block(NamedTuple):
    id: str
    code: str
    is_run: bool


def blocks(page, language):
    """A block is not run if the line before it is `<!-- not run: REASON -->`."""
    found = re.findall(
        rf"^(<!-- not run: [^\n]+ -->\n)?```(?:{language})\n(.*?)^```", page.read_text(), re.S | re.M
    )
    name = page.relative_to(PROJECT).with_suffix("").as_posix().removeprefix("docs/")
    return [Block(f"{name}-{number}", code, not mark) for number, (mark, code) in enumerate(found, 1)]


def localized(code, replacements):
    for theirs, ours in replacements.items():
        code = code.replace(theirs, ours)
    return code
